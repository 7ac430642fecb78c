"""Telling whoever waits what is happening, and how much of the work is done."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Progress:
    """Reports on a task that fills `width` of the whole work, from `start` on.

    `show` gets the stage, which changes rarely enough to log, the whole activity, and the fraction that is done.
    """

    show: Callable[[str, str, float], None] = lambda stage, activity, done: None
    heading: str = ""
    start: float = 0.0
    width: float = 1.0

    def __call__(self, stage: str, detail: str = "", done: float = 0.0) -> None:
        activity = f"{self.heading}: {stage} {detail}" if self.heading else f"{stage} {detail}"
        self.show(self.heading or stage, activity.rstrip(), self.start + done * self.width)

    def part(self, index: float, parts: float, heading: str = "") -> "Progress":
        """Return the reporter for one of several equal parts of this task."""
        width = self.width / parts
        return replace(self, heading=self.heading or heading, start=self.start + index * width, width=width)


SILENT = Progress()
