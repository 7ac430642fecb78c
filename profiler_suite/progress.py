"""Telling whoever waits what is happening, and how much of the work is done."""

from collections.abc import Callable
from dataclasses import dataclass, replace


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
        prefix = f"{self.heading}: " if self.heading else ""
        activity = f"{prefix}{stage} {detail}".rstrip()
        line = prefix + self.summary if self.summary else activity
        self.show(self.heading or self.summary or stage, activity, line, self.start + done * self.width)

    def logged_as(self, summary: str) -> "Progress":
        return replace(self, summary=summary)

    def part(self, index: float, parts: float, heading: str = "") -> "Progress":
        """Return the reporter for one of several equal parts of this task."""
        width = self.width / parts
        return replace(self, heading=self.heading or heading, start=self.start + index * width, width=width)


SILENT = Progress()
