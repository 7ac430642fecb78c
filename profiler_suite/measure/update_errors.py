"""Whether two replays differ by more than rounding explains. Arrays go by step and tensor, then by bucket."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profiler_suite.measure.protocol import Updates

# Of an update. A fused or compiled step works out 1 - beta**step in float32, which no nudge of a gradient imitates.
ALWAYS_ALLOWED = 1e-4
MARGIN = 4  # times the optimizer's own sensitivity
POOLED_STEPS = 3  # one step of a small tensor is too few numbers to tell its sensitivity
SHARED = 0.6  # two unrelated gaps that are spread over all buckets have this much of their length in common
CLOSE = 1e-3  # an error that no better input needs to confirm
# A larger error shows sameness only if it is small, and no more than nudges make, as in bfloat16.
SMALL = 0.01
COARSE = 0.1
LIKE_A_NUDGE = 1.5


def _lengths(sketches: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(sketches, axis=-1))


def _sizes(updates: Updates) -> np.ndarray:
    return _lengths(np.where(np.isfinite(updates.sketches), updates.sketches, 0))


def _gaps(first: Updates, second: Updates) -> np.ndarray:
    """Infinite where only one side is finite."""
    is_finite = np.isfinite(first.sketches), np.isfinite(second.sketches)
    gaps = np.abs(np.where(is_finite[0], first.sketches, 0) - np.where(is_finite[1], second.sketches, 0))
    return np.where(is_finite[0] == is_finite[1], gaps, np.inf)


@dataclass(frozen=True)
class Contrast:
    """Both sides on one feed. `nudged` pairs replays that differ only by rounding."""

    base: Updates
    new: Updates
    nudged: Sequence[tuple[Updates, Updates]] = ()
    repeated: Updates | None = None  # the base again, with nothing nudged

    def _sensitivity(self) -> np.ndarray:
        seen = np.max([np.zeros(self.base.last_place.shape), *(_lengths(_gaps(*one)) for one in self.nudged)], axis=0)
        if self.repeated is not None:  # randomness that no seed reaches may be small in some steps by luck
            seen = np.maximum(seen, _lengths(_gaps(self.base, self.repeated)).max(axis=0))
        return np.asarray(seen + np.nan_to_num(self.base.last_place))

    def _relative(self, lengths: np.ndarray, cells: np.ndarray | bool) -> np.ndarray:
        """For each tensor, over these steps. Where the base stood still, against the other side."""
        size, other, length = (
            np.linalg.norm(np.where(cells, each, 0), axis=0) for each in (_sizes(self.base), _sizes(self.new), lengths)
        )
        size = np.where(size > 0, size, other)
        return np.asarray(np.divide(length, size, out=np.where(length > 0, np.inf, 0.0), where=size > 0))

    def errors(self, cells: np.ndarray | bool = True) -> np.ndarray:
        return self._relative(_lengths(_gaps(self.base, self.new)), cells)

    def rounding(self, cells: np.ndarray | bool = True) -> np.ndarray:
        return self._relative(self._sensitivity(), cells)

    def excess(self) -> np.ndarray:
        """Each bucket's gap, in units of what its step and tensor are allowed in all."""
        padded = np.pad(self._sensitivity(), ((POOLED_STEPS - 1, 0), (0, 0)))
        pooled = np.lib.stride_tricks.sliding_window_view(padded, POOLED_STEPS, axis=0).max(axis=-1)
        allowed = (MARGIN * pooled + ALWAYS_ALLOWED * np.maximum.accumulate(_sizes(self.base)))[..., None]
        gaps = np.where(np.isfinite(allowed), _gaps(self.base, self.new), 0)
        return np.asarray(np.divide(gaps, allowed, out=np.where(gaps > 0, np.inf, 0.0), where=allowed > 0))

    def is_suspect(self) -> bool:
        return bool(differing([self]).any())

    def is_sound(self) -> np.ndarray:
        """For each tensor. Two sides that stand still or turn to NaN alike have shown nothing."""
        return np.asarray(np.isfinite(self.base.sketches).all(axis=(0, 2)) & (_sizes(self.base) > 0).any(axis=0))

    def agrees(self) -> np.ndarray:
        """For each tensor."""
        errors = self.errors()
        like_a_nudge = errors <= np.minimum(COARSE, LIKE_A_NUDGE * self.rounding())
        return np.asarray(self.is_sound() & ((errors <= SMALL) | like_a_nudge))

    def is_clear(self) -> bool:
        return bool((self.is_sound() & (self.errors() <= CLOSE)).all())


def differing(contrasts: Sequence[Contrast]) -> np.ndarray:
    """By step and tensor. A gap counts if every contrast has it, and largely in the same buckets.

    Rounding now and then tips one element over a threshold, as it does a sign of Lion's, but not the same one twice.
    """
    excesses = np.array([contrast.excess() for contrast in contrasts])
    return np.asarray((_lengths(excesses) > 1).all(axis=0) & (_lengths(excesses.min(axis=0)) > SHARED))
