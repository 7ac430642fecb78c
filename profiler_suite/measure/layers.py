"""The former home of `FrozenTensor`, until the protocol imports it from `selection`."""

from profiler_suite.measure.selection import FrozenTensor

__all__ = ["FrozenTensor"]
