"""What `estimate` says about a rank's memory, and whether it fits."""

from typing import Any

from profiler_suite import text
from profiler_suite.measure.iteration_memory import ALLOCATOR_SHARE, CONTEXT_BYTES
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Paragraph, Row, Table
from profiler_suite.report.sections.finding_list import MAX_NAMED
from profiler_suite.report.sections.tables import count_cell, size_cell
from profiler_suite.results.estimate import Estimate, OptimizerEstimate, RankMemory, Shard

SCHEMES: dict[Shard, str] = {"none": "DDP", "state": "ZeRO-1", "all": "FSDP"}
_RESERVE = (
    f" The reserve is assumed: {text.size(CONTEXT_BYTES)} for the CUDA context, and {ALLOCATOR_SHARE:.0%} for the "
    "allocator. These figures have never been checked on a GPU."
)


def _names(optimizers: list[OptimizerEstimate]) -> str:
    return text.listed([text.code(one.name) for one in optimizers], MAX_NAMED)


def _holder(run: Estimate) -> str:
    if run.ranks == 1:
        return "one GPU" if run.memory_for == "cuda" else "the CPU"
    return (
        f"the fullest of {run.ranks:,} {'GPUs' if run.memory_for == 'cuda' else 'CPU ranks'} under {SCHEMES[run.shard]}"
    )


def _held(run: Estimate) -> list[tuple[OptimizerEstimate, RankMemory]]:
    """The optimizers whose memory is known, the smallest first."""
    known = [(one, one.per_rank) for one in run.optimizers if one.per_rank]
    return sorted(known, key=lambda pair: pair[1].peak_bytes)


def _verdict(run: Estimate, optimizer: OptimizerEstimate) -> bool | None:
    """Without activations nothing is known to fit, whatever a stored run says."""
    return None if optimizer.fits and run.activations_unknown else optimizer.fits


def memory_answer(run: Estimate) -> str | None:
    if not (held := _held(run)):
        return None
    ends = [f"{text.size(memory.peak_bytes)} with {text.code(one.name)}" for one, memory in held[:1] + held[1:][-1:]]
    peak = f"on {_holder(run)}, an iteration needs {'from ' * (len(ends) > 1)}{' to '.join(ends)}"
    peak += ", before activations" * bool(run.activations_unknown)
    if run.device_memory_bytes is None:
        return f"{peak}."
    fitting, missing, unknown = ([one for one, _ in held if _verdict(run, one) is fits] for fits in (True, False, None))
    verdicts = [f"{_names(fitting)} fit{'s' * (len(fitting) == 1)}"] if fitting else []
    verdicts += [f"{_names(missing)} do{'es' * (len(missing) == 1)} not fit"] if missing else []
    verdicts += [f"the answer for {_names(unknown)} is unknown: {run.activations_unknown}"] if unknown else []
    return f"in {text.size(run.device_memory_bytes)}, {'; '.join(verdicts)}. {peak[0].upper()}{peak[1:]}."


def memory_points(run: Estimate) -> list[str]:
    known = [one for one in reversed(run.optimizers) if one.state_divides is not None]
    if not known:
        return []
    points = [_what_would_fit(run, one) for one, _ in _held(run) if one.fits is False]
    limit = run.device_memory_bytes or 0
    if tight := [(one, held) for one, held in _held(run) if _verdict(run, one) and held.accumulating_bytes > limit]:
        needs = text.listed(
            [f"{text.code(one.name)} would need {text.size(held.accumulating_bytes)}" for one, held in tight]
        )
        points.append(f"Do not accumulate gradients over several such batches: {needs}.")
    is_said = run.device_memory_bytes and any(_verdict(run, one) is None for one, _ in _held(run))
    if run.activations_unknown and not is_said:
        points.append(f"Activations are unknown: {run.activations_unknown}.")
    if run.config.dtype in ("bfloat16", "float16") and not (run.config.has_master_weights or run.config.workload.lora):
        points.append(
            f"The optimizers step the {run.config.dtype} weights themselves, so most state is {run.config.dtype} too. "
            "Usual mixed precision keeps float32 copies and state: for that, set `mixed_precision: master_weights`."
        )
    if undivided := [one for one in known if not one.state_divides]:
        points.append(
            f"The state of {_names(undivided)} does not belong to single tensors, so a rank's share is unknown."
        )
    if whole := [one for one in known if one.whole_matrix_bytes]:
        sizes = sorted({one.whole_matrix_bytes for one in whole if one.whole_matrix_bytes})
        gathered = " to ".join(dict.fromkeys(text.size(n_bytes) for n_bytes in (sizes[0], sizes[-1])))
        points.append(
            f"{_names(whole)} need{'s' * (len(whole) == 1)} whole matrices or blocks. Under FSDP a rank holds only "
            f"some rows of each, so every step must gather {gathered} of gradients, and scatter the updates."
        )
    options = [entry.built_in_options() for spec in run.config.optimizers for entry in spec.chain()]
    if any(own and own.method for own in options):
        points.append(
            "The built-in Shampoos store their factors whole, in 1.33 to 2 times the memory of Distributed Shampoo's "
            "packed ones. To price that optimizer, name it as a `target`."
        )
    if watched := [one for one in known if one.watched_steps]:
        steps = min(one.watched_steps or 0 for one in watched)
        points.append(
            f"State that appears late was looked for in {_names(watched)} over {steps:,} steps, and then by moving "
            "any step counter ahead. If it comes later in another way, give that step as the entry's `period`."
        )
    return points


def _what_would_fit(run: Estimate, optimizer: OptimizerEstimate) -> str:
    is_floor = bool(run.activations_unknown)
    over = f"{text.code(optimizer.name)} is {'at least ' * is_floor}{text.size(-(optimizer.room_bytes or 0))} over."
    if optimizer.smallest_change:
        return f"{over} The smallest change that would fit is {_as_typed(run, optimizer.smallest_change)}."
    ways = [
        f"{ranks:,} ranks under {SCHEMES[shard]} (`--shard {shard}`)"
        for shard, ranks in optimizer.fewest_ranks.items()
        if ranks and ranks > 1
    ]
    if ways:
        return f"{over} It needs at least {', or '.join(ways)}."
    return over + " No number of ranks would be enough." * bool(optimizer.state_divides)


def _as_typed(run: Estimate, change: dict[str, Any]) -> str:
    batch_key = "workload.options.batch" if run.config.workload.model else "workload.batch"
    flags = {
        "ranks": "--ranks {}",
        "shard": "--shard {}",
        "checkpointing": "--set workload.checkpointing=true",
        "batch": f"--set {batch_key}={{}}",
    }
    return " ".join(text.code(flag.format(change[key])) for key, flag in flags.items() if key in change)


def memory_blocks(run: Estimate) -> list[Block]:
    if not (held := _held(run)):
        return []
    is_floor = bool(run.activations_unknown)
    sizes: dict[str, list[int | None]] = {
        "Masters": [memory.master_bytes for _, memory in held],
        "State": [memory.state_bytes for _, memory in held],
        "Temporary": [memory.temporary_bytes for _, memory in held],
        "Communication": [memory.communication_bytes for _, memory in held],
        "Reserve": [memory.reserve_bytes for _, memory in held],
        "Peak, at least" if is_floor else "Peak": [memory.peak_bytes for _, memory in held],
    }
    columns: dict[str, Row] = {
        name: list(map(size_cell, each)) for name, each in sizes.items() if any(each) or name == "State"
    }
    if run.device_memory_bytes is not None:
        columns["Fits"] = [{True: "yes", False: "no", None: text.UNKNOWN}[_verdict(run, one)] for one, _ in held]
    if any(one.largest_batch is not None for one, _ in held):
        columns["Largest batch"] = [
            count_cell(one.largest_batch) if one.largest_batch else Cell("none", 0) for one, _ in held
        ]
    rows: list[Row] = [[Name(one.name), *cells] for (one, _), *cells in zip(held, *columns.values(), strict=True)]
    bars = [Bar(one.name, [memory.peak_bytes / 1e9], [text.size(memory.peak_bytes)]) for one, memory in held]
    return [
        Paragraph(_model_memory(run, held[0][1])),
        Table("", ["Optimizer", *columns], rows, expendable=("Reserve", "Temporary", "Masters", "Communication")),
        _fewest_ranks(run),
        BarChart("per-rank", f"Peak memory of {_holder(run)}" + ", before activations" * is_floor, "GB", bars),
    ]


def _model_memory(run: Estimate, memory: RankMemory) -> str:
    """What is the same with every optimizer."""
    batch = run.config.workload.batch_size
    sizes = {
        "trained weights": memory.parameter_bytes,
        "gradients": memory.gradient_bytes,
        "frozen weights and buffers": memory.frozen_bytes,
        "activations" + (f" at a batch of {batch:,}" if batch else ""): memory.activation_bytes,
    }
    listed = text.listed([f"{text.size(n_bytes)} of {name}" for name, n_bytes in sizes.items() if n_bytes], len(sizes))
    return (
        f"The model trains {run.parameter_count:,} parameters. With any optimizer, a device holds {listed}. The peak "
        "can be less than the sum, since activations, gradients and temporaries are not all held at once."
    ) + _RESERVE * bool(memory.reserve_bytes)


def _fewest_ranks(run: Estimate) -> Table:
    def cell(one: OptimizerEstimate, shard: Shard) -> Cell:
        if ranks := one.fewest_ranks[shard]:
            return count_cell(ranks)
        return Cell("never" if one.state_divides or shard == "none" else text.UNKNOWN)

    rows: list[Row] = [
        [Name(one.name), *(cell(one, shard) for shard in SCHEMES)]
        for one in reversed(run.optimizers)
        if any(ranks != 1 for ranks in one.fewest_ranks.values())
    ]
    title = f"The fewest ranks of {text.size(run.device_memory_bytes)} " + (
        "that hold all but the activations" if run.activations_unknown else "that would fit, each with the same batch"
    )
    return Table(title, ["Optimizer", *SCHEMES.values()], rows)
