"""The result of `run` is shown as that of `inspect` is."""

from profiler_suite.commands.inspect.presentation import InspectionPresentation

PRESENTATION = InspectionPresentation
