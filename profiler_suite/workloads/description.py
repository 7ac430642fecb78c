"""A workload's parameters, before any is allocated."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from profiler_suite.results.analysis import Parameter, RolesFrom
from profiler_suite.results.race import TextFacts


@dataclass
class Description:
    parameters: list[Parameter]
    roles_from: RolesFrom
    notes: list[str] = field(default_factory=list)
    text: TextFacts | None = None

    def use_dtype(self, dtype: str, own: Iterable[str]) -> None:
        """`own` are the dtypes that the model's source gives."""
        for parameter in self.parameters:
            parameter.dtype = dtype
        if (own := sorted(set(own))) and own != [dtype]:
            self.notes.append(
                f"The model's own dtype is {' and '.join(own)}, but every figure is for {dtype}; `dtype` sets that."
            )
