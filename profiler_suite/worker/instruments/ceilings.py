"""What this machine can do at best: matrix products for each dtype, and memory bandwidth."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import partial

import msgspec
import platformdirs
import torch

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.errors import InputError
from profiler_suite.files import write_file
from profiler_suite.results.common import TF32, Ceilings, Environment
from profiler_suite.worker.instruments.device import SpeedProbe, queued_ms, time_ms, uses_tf32

MATMUL_SIZES = {"cpu": (128, 256, 512, 1024, 2048), "cuda": (1024, 2048, 4096, 8192)}
CACHE_PARTS = {"cpu": (4, 16, 64), "cuda": (2, 4, 16)}
BLOCKER_SIZE = 4096  # two such products outlast the launches that queue behind them
MAX_CALL_MS = 100
MS_PER_SIZE = 80
MAX_MATMUL_BYTES = 1 << 29  # of the three matrices; a training script may have left little memory
METHOD = 3  # ceilings that were stored under another are measured again
# A probe this much faster than the stored one shows that the ceilings were taken on a busy machine.
STALE_PROBE_RATIO = 1.2


class _Stored(msgspec.Struct):
    """The cached ceilings, and the probe's time when they were measured."""

    ceilings: Ceilings
    probe_ms: float


def machine_ceilings(device: torch.device, environment: Environment) -> Ceilings:
    """Return the device's ceilings, from the user's cache unless they are missing or stale there."""
    folder = platformdirs.user_cache_path("profsuite", appauthor=False)
    # A script that allows TF32 or bfloat16 inside float32 products has another ceiling.
    precision = getattr(torch.backends, "cuda" if device.type == "cuda" else "mkldnn").matmul.fp32_precision
    key = hashlib.sha256(msgspec.json.encode((environment, precision, METHOD))).hexdigest()[:16]
    path = folder / f"ceilings-{key}.json"
    probe = SpeedProbe(device)
    probe_ms = min(probe(), probe())
    earlier = Ceilings()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
        if stored.probe_ms < STALE_PROBE_RATIO * probe_ms:
            return stored.ceilings
        earlier = stored.ceilings
    cache = environment.cache_bytes
    memory_gbps = max(_bandwidth_gbps(device, min(4 * cache, 1 << 30)), earlier.memory_gbps or 0)
    in_cache = [_bandwidth_gbps(device, cache // part) for part in CACHE_PARTS[device.type]]
    ceilings = Ceilings(
        matmul_gflops={
            dtype: max(_matmul_gflops(device, dtype), earlier.matmul_gflops.get(dtype, 0)) for dtype in ITEM_BYTES
        },
        memory_gbps=memory_gbps,
        cache_gbps=max(*in_cache, memory_gbps, earlier.cache_gbps or 0),
    )
    if uses_tf32(device):
        ceilings.matmul_gflops[TF32] = ceilings.matmul_gflops["float32"]
    with contextlib.suppress(InputError):  # with nowhere to keep them, they are measured again next time
        write_file(path, msgspec.json.encode(_Stored(ceilings, probe_ms)))
    return ceilings


def _best_ms(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times) < MS_PER_SIZE and len(times) < 50):
        times.append(time_ms(work, device))
    return min(times)


def _best_pass_ms(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        return _best_ms(work, device)
    matrix = torch.ones(BLOCKER_SIZE, BLOCKER_SIZE, device=device)
    return min(queued_ms(work, lambda: matrix @ matrix @ matrix, device) for _ in range(5))


def _matmul_gflops(device: torch.device, dtype: str) -> float:
    best = 0.0
    for size in MATMUL_SIZES[device.type]:
        flops = 2 * size**3
        if (best and flops / best / 1e6 > MAX_CALL_MS) or 3 * size**2 * ITEM_BYTES[dtype] > MAX_MATMUL_BYTES:
            break
        left, right, out = torch.rand(3, size, size, device=device, dtype=getattr(torch, dtype))
        for factor in (right, right.T):  # some kernels are fast for one layout only
            best = max(best, flops / _best_ms(partial(torch.mm, left, factor, out=out), device) / 1e6)
    return best


def _bandwidth_gbps(device: torch.device, total_bytes: int) -> float:
    """Measure the passes that optimizers make: read two tensors and write one of them, or scale one in place."""
    both = torch.ones(2, max(1, total_bytes // 8), device=device)
    add_ms, scale_ms = (
        _best_pass_ms(work, device) for work in (partial(both[0].add_, both[1]), partial(both.mul_, 1.0))
    )
    return max(1.5 * both.nbytes / add_ms, 2 * both.nbytes / scale_ms) / 1e6
