"""The errors that callers can catch. Each message is one line that names the cause and the remedy."""

from typing import Any

# Exit codes.
REGRESSION = 1
BAD_INPUT = 2
FAILED = 3
BUG = 70
INTERRUPTED = 130


class ProfsuiteError(Exception):
    """Base of every error that profsuite raises on purpose."""


class InputError(ProfsuiteError, ValueError):
    """A file, folder or argument cannot be used. The command line exits with 2."""


class ConfigError(InputError):
    """A config, or an optimizer's options, is wrong."""


class OptionError(ConfigError):
    """Raised for an invalid value. It carries its dotted key, so that a config can say on which line it stands."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class TooLargeError(ConfigError):
    """A workload does not fit in memory. The cause is kept apart, for the command line to add its own remedy."""

    def __init__(self, cause: str, remedy: str = "estimate, with the same config") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}; shrink the workload, or price it without allocating it: {self.remedy}"


class TraceError(InputError):
    """A file is not a readable profiler trace."""


class CutOffError(TraceError):
    """A trace ends before it holds anything to analyze."""


class NotATraceError(TraceError):
    """The file is readable, but holds something else."""


class UnwritableError(InputError):
    """A folder cannot be claimed for a run."""


class BusyError(UnwritableError):
    """Another run is writing to the folder."""


class UnwrittenError(InputError):
    """A run's folder could not be written in full. The result comes along, so that it can still be shown."""

    def __init__(self, message: str, document: Any = None) -> None:
        super().__init__(message)
        self.document = document


class ScriptInterrupt(BaseException):
    """Ctrl-C ended the script of `run`. click would turn a KeyboardInterrupt into an exit code."""


class PreconditionerValueError(ProfsuiteError, ValueError):
    """A Shampoo factor, or what a refresh made of it, holds NaN or infinity."""
