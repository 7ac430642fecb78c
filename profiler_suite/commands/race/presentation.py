"""How the result of `race` is shown."""

from collections.abc import Iterator

from profiler_suite.commands.race.charts import drawn_trial
from profiler_suite.commands.race.report import race_report
from profiler_suite.config.overrides import label
from profiler_suite.report.blocks import Report
from profiler_suite.report.compose import File, Presentation, Rendering
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.records import Record, fields, flat, interval_fields
from profiler_suite.results.race import Race
from profiler_suite.results.store import Timelines
from profiler_suite.text import unique_slugs


class RacePresentation(Presentation[Race]):
    """A row for each optimizer, and a TensorBoard run with the loss curves of the plots."""

    def report(self, timelines: Timelines) -> Report:
        return race_report(self.document)

    def records(self) -> list[Record]:
        return [
            fields(racer, "name", "verdict", "lr", "steps_to_target", "iteration_ms", "seconds_to_target", "speedup")
            | interval_fields(racer.speedup_ci, "speedup_low", "speedup_high")
            | {key: flat(racer.values.get(key)) for key in self.document.vary}
            | {"error": racer.error}
            for racer in self.document.optimizers
        ]

    def extra_files(self, rendering: Rendering) -> Iterator[File]:
        from profiler_suite.report.tensorboard_files import events_file, summary_scalars

        run = self.document
        markdown = render_markdown(rendering.report, with_plots=False)
        racers = {racer.name: racer for racer in run.optimizers}
        names = [spec.name for spec in run.config.optimizers]
        for name, slug in zip(names, unique_slugs(names), strict=True):
            if (racer := racers.get(name)) is None or (trial := drawn_trial(run, racer)) is None:
                continue
            settings = {"optimizer": name, "config": run.config.name} | ({"lr": racer.lr} if racer.lr else {})
            settings |= {key: label(value) for key, value in racer.values.items()}
            scalars = summary_scalars(racer, "steps_to_target", "seconds_to_target", "speedup")
            scalars += [("loss/training", step, loss) for step, loss in trial.training_losses]
            scalars += [("loss/validation", step, loss) for step, loss in trial.validation_losses]
            trial_id = f"{run.config.name}/{name}/{run.created}"
            yield events_file(slug, scalars, markdown, settings, trial_id, step_s=(racer.iteration_ms or 0) / 1000)
            markdown = ""  # only the first run holds the report


PRESENTATION = RacePresentation
