"""Whether two sides stepped the same tensors."""

from collections import Counter

from profiler_suite import text
from profiler_suite.results.analysis import Parameter


def workload_difference(base: list[Parameter], new: list[Parameter]) -> str | None:
    tensors: list[Counter[tuple[tuple[int, ...], str]]] = [Counter(), Counter()]
    for counts, parameters in zip(tensors, (base, new), strict=True):
        for parameter in parameters:
            counts[parameter.shape, parameter.dtype] += parameter.count
    dtypes = [" and ".join(sorted({dtype for _, dtype in counts})) for counts in tensors]
    if dtypes[0] != dtypes[1]:
        return f"dtype is {dtypes[0]} in the base and {dtypes[1]} in the new one"
    differing = sorted(key for key in tensors[0] | tensors[1] if tensors[0][key] != tensors[1][key])
    counted = [f"{text.shape(key[0])}: {tensors[0][key]} against {tensors[1][key]}" for key in differing[:3]]
    return f"their shapes differ (tensors of {'; '.join(counted)})" if differing else None
