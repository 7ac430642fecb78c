"""A workload's parameters, before any is allocated."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from profiler_suite.measure.selection import FrozenTensor
from profiler_suite.results.analysis import Parameter, RolesFrom
from profiler_suite.results.race import TextFacts


@dataclass
class Description:
    """The trained and the frozen tensors of a workload, with notes for the report."""

    parameters: list[Parameter]
    roles_from: RolesFrom
    notes: list[str] = field(default_factory=list)
    text: TextFacts | None = None
    frozen: list[FrozenTensor] = field(default_factory=list)

    def use_dtype(self, dtype: str) -> None:
        for parameter in self.parameters:
            parameter.dtype = dtype

    def note_own_dtypes(self, dtype: str, stored: Iterable[str]) -> None:
        """Add a note if the model's source gives other dtypes than the one in use."""
        if (stored := sorted(set(stored))) and stored != [dtype]:
            self.notes.append(
                f"The model's own dtype is {' and '.join(stored)}, but every figure is for {dtype}; `dtype` sets that."
            )
