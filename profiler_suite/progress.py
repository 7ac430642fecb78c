"""Telling whoever waits what is happening, and how much of the work is done."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from profiler_suite.text import listed


@dataclass(frozen=True)
class Progress:
    """Reports on a task that fills `width` of the whole work, from `start` on.

    `show` gets the stage, which changes rarely enough to log, the activity, its line in a log, and the fraction done.
    """

    show: Callable[[str, str, str, float], None] = lambda stage, activity, line, done: None
    heading: str = ""
    summary: str = ""  # one line in a log, in place of all the stages
    start: float = 0.0
    width: float = 1.0

    def __call__(self, stage: str, detail: str = "", done: float = 0.0) -> None:
        activity = (f"{self.heading}: {stage} {detail}" if self.heading else f"{stage} {detail}").rstrip()
        self.show(
            self.summary or self.heading or stage, activity, self.summary or activity, self.start + done * self.width
        )

    def logged_as(self, doing: str, names: Iterable[str] = ()) -> "Progress":
        """Return a reporter whose one line in a log has all these names, unless the task around it has a summary."""
        distinct = list(dict.fromkeys(names))
        summary = f"{self.heading}: {doing} {listed(distinct, len(distinct))}".removeprefix(": ").rstrip()
        return replace(self, summary=self.summary or summary)

    def part(self, index: float, parts: float, heading: str = "") -> "Progress":
        """Return the reporter for one of several equal parts of this task."""
        width = self.width / parts
        return replace(self, heading=self.heading or heading, start=self.start + index * width, width=width)


SILENT = Progress()
