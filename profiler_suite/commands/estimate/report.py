"""How the result of `estimate` is shown: time and state on one device, a rank's memory, and whether it fits."""

from typing import Any

from profiler_suite import text
from profiler_suite.analysis.findings.guards import is_noisy
from profiler_suite.measure.iteration_memory import ALLOCATOR_SHARE, CONTEXT_BYTES
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Paragraph, Report, Row, Section, Table
from profiler_suite.report.presentation import Presentation, Record, cost_fields, fields
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.finding_list import MAX_NAMED, finding_sentence
from profiler_suite.report.sections.tables import NONE, count_cell, sentence, size_cell, time_cell
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.estimate import Estimate, OptimizerEstimate, RankMemory, Shard
from profiler_suite.results.store import Timelines

SHOWN_BLOCKS = 10

Timed = list[tuple[OptimizerEstimate, Timing, Memory]]  # the cheapest first
Untimed = list[tuple[OptimizerEstimate, Memory]]
SCHEMES: dict[Shard, str] = {"none": "DDP", "state": "ZeRO-1", "all": "FSDP"}
_TIME_IS_UNKNOWN = " The time is unknown."
_RESERVE = (
    f" The reserve is assumed: {text.size(CONTEXT_BYTES)} for the CUDA context, and {ALLOCATOR_SHARE:.0%} for the "
    "allocator. These figures have never been checked on a GPU."
)


def estimate_report(run: Estimate, _: Timelines) -> Report:
    timed = [(row, row.time, row.memory) for row in reversed(run.optimizers) if row.time and row.memory]
    untimed = [(row, row.memory) for row in run.optimizers if row.memory and not row.time and not row.error]
    parts = [(optimizer.name, optimizer.parts) for optimizer in reversed(run.optimizers)]
    sections = [
        Section("On one device", [] if run.memory_only else _on_one_device(run, timed, untimed)),
        Section("Memory", _memory_blocks(run)),
        Section("Parts", tables.parts_blocks(parts, with_times=not run.memory_only)),
        Section("Spread over ranks", [_ranks(run)]),
        *(Section(Name(optimizer.name), [_blocks(optimizer)]) for optimizer, _, _ in timed[::-1]),
        Section("Environment", [tables.environment_table(run.environment)]),
    ]
    answer = _answer(run, timed, untimed)
    points = [f"{text.code(row.name)} could not be estimated: {row.error}" for row in run.optimizers if row.error]
    tone = "bad" if points else "neutral"
    points += [
        f"{text.code(row.name)}: {finding_sentence(finding)} {finding.remedy}"
        for row in run.optimizers
        for finding in row.findings
    ]
    points += _caveats(run)
    reasons = {optimizer.error or optimizer.unknown for optimizer in run.optimizers} - {None}
    if len(reasons) == 1 and not any(optimizer.memory for optimizer in run.optimizers):
        answer = f"Nothing could be estimated: {reasons.pop()}."
        points = []
        tone = "bad"
    if any(is_noisy(time) for _, time, _ in timed):
        answer += " Some times are uncertain."
        tone = "unsure" if tone == "neutral" else tone
    if run.findings:
        points.insert(0, answer.removesuffix(_TIME_IS_UNKNOWN))
        answer = tables.busy_answer(run.findings[0], "They are withheld, and the memory does not depend on them.")
        tone = "unsure" if tone == "neutral" else tone
    points += _memory_points(run) + run.notes
    return Report(f"Estimate: {text.code(run.config.name)}", answer, points, sections, tone)


def _answer(run: Estimate, timed: Timed, untimed: Untimed) -> str:
    on_memory = _memory_answer(run)
    if timed:
        costs = [
            f"{text.duration(time.amortized_ms)} and {text.size(size.state_bytes)} of state with {text.code(row.name)}"
            for row, time, size in timed
        ]
        answer = f"For {run.parameter_count:,} parameters, an estimated step needs {_first_to_last(costs)}."
        if not on_memory:
            return answer
        # A verdict that was asked for comes first.
        return f"{sentence(on_memory)} {answer}" if run.device_memory_bytes else f"{answer} {sentence(on_memory)}"
    if on_memory:
        return sentence(on_memory) + ("" if run.memory_only else _TIME_IS_UNKNOWN)
    if states := [f"{text.size(memory.state_bytes)} with {text.code(row.name)}" for row, memory in untimed]:
        return f"For {run.parameter_count:,} parameters, the state takes {text.listed(states)}; the time is unknown."
    return "Nothing could be estimated."


def _on_one_device(run: Estimate, timed: Timed, untimed: Untimed) -> list[Block]:
    options = {spec.name: spec.built_in_options() for spec in run.config.optimizers}
    max_dims = {
        name: built_in.max_preconditioner_dim for name, built_in in options.items() if built_in and built_in.method
    }
    rows: list[Row] = [
        [
            Name(optimizer.name),
            time_cell(time.amortized_ms),
            tables.interval(time),
            time_cell(time.plain_ms),
            time_cell(time.refresh_ms),
            count_cell(optimizer.period or 1),
            count_cell(max_dims[optimizer.name]) if optimizer.name in max_dims else NONE,
            size_cell(memory.state_bytes),
        ]
        for optimizer, time, memory in timed
    ]
    rows += [[Name(row.name), text.UNKNOWN, *[NONE] * 5, size_cell(memory.state_bytes)] for row, memory in untimed]
    columns = ["Optimizer", "Amortized", "95% interval", "Plain", "Refresh", "Period", "Max dim", "State"]
    times = [Bar(row.name, [time.amortized_ms], [text.duration(time.amortized_ms)]) for row, time, _ in timed]
    sizes = [(row.name, row.memory.state_bytes) for row in reversed(run.optimizers) if row.memory and not row.error]
    states = [Bar(name, [n_bytes / 1e6], [text.size(n_bytes)]) for name, n_bytes in sizes if n_bytes]
    return [
        Table("", columns, rows, expendable=("Refresh", "Plain", "Period")),
        BarChart("times", "Estimated step time", "ms a step", times),
        BarChart("memory", "State", "MB", states),
    ]


def _caveats(run: Estimate) -> list[str]:
    caveats = []
    for optimizer in reversed(run.optimizers):
        if optimizer.unknown:
            what = "time" if optimizer.memory else "memory" if run.memory_only else "cost"
            caveats.append(f"The {what} of {text.code(optimizer.name)} is unknown: {optimizer.unknown}.")
        caveats += [f"{text.code(optimizer.name)}: {warning}." for warning in optimizer.warnings]
    return caveats


def _ranks(run: Estimate) -> Table:
    rows: list[Row] = [
        [
            Name(optimizer.name),
            count_cell(spread.ranks),
            time_cell(spread.slowest_ms),
            *map(size_cell, (spread.slowest_state_bytes, spread.largest_state_bytes, spread.gathered_bytes)),
        ]
        for optimizer in reversed(run.optimizers)
        if (spread := optimizer.ranks)
    ]
    columns = ["Optimizer", "Ranks", "Slowest rank", "Its state", "Largest state", "Gathered a step"]
    title = "If single blocks, not whole tensors, go to the least busy rank; gathering the updates is not timed"
    return Table(title, columns, rows)


def _blocks(optimizer: OptimizerEstimate) -> Table:
    rows: list[Row] = [
        [
            text.shape(block.shape) + (f", in {text.code(block.part)}" if block.part else ""),
            count_cell(block.count),
            count_cell(block.measured),
            time_cell(block.amortized_ms),
            size_cell(block.state_bytes),
        ]
        for block in optimizer.blocks
    ]
    return Table("", ["Block", "In the model", "Measured", "Amortized", "State"], rows, SHOWN_BLOCKS)


def _names(optimizers: list[OptimizerEstimate]) -> str:
    return text.listed([text.code(optimizer.name) for optimizer in optimizers], MAX_NAMED)


def _fullest_device(run: Estimate) -> str:
    if run.ranks == 1:
        return "one GPU" if run.memory_for == "cuda" else "the CPU"
    return (
        f"the fullest of {run.ranks:,} {'GPUs' if run.memory_for == 'cuda' else 'CPU ranks'} under {SCHEMES[run.shard]}"
    )


def _rank_memories(run: Estimate) -> list[tuple[OptimizerEstimate, RankMemory]]:
    """Return the optimizers whose memory is known, with that of a rank, the smallest first."""
    known = [(optimizer, optimizer.per_rank) for optimizer in run.optimizers if optimizer.per_rank]
    return sorted(known, key=lambda pair: pair[1].peak_bytes)


def _verdict(run: Estimate, optimizer: OptimizerEstimate) -> bool | None:
    """Tell whether an optimizer fits. Without the activations, nothing is known to."""
    return None if optimizer.fits and run.activations_unknown else optimizer.fits


def _memory_answer(run: Estimate) -> str | None:
    if not (memories := _rank_memories(run)):
        return None
    peaks = [f"{text.size(memory.peak_bytes)} with {text.code(optimizer.name)}" for optimizer, memory in memories]
    peak = f"on {_fullest_device(run)}, an iteration needs {_first_to_last(peaks)}{_floor_note(run)}"
    if run.device_memory_bytes is None:
        return f"{peak}."
    fitting, too_large, unknown = (
        [optimizer for optimizer, _ in memories if _verdict(run, optimizer) is fits] for fits in (True, False, None)
    )
    verdicts = []
    if fitting:
        verdicts.append(f"{_names(fitting)} {'fits' if len(fitting) == 1 else 'fit'}")
    if too_large:
        verdicts.append(f"{_names(too_large)} {'does' if len(too_large) == 1 else 'do'} not fit")
    if unknown:
        verdicts.append(f"the answer for {_names(unknown)} is unknown: {run.activations_unknown}")
    return f"in {text.size(run.device_memory_bytes)}, {'; '.join(verdicts)}. {sentence(peak)}"


def _first_to_last(phrases: list[str]) -> str:
    return f"from {phrases[0]} to {phrases[-1]}" if len(phrases) > 1 else phrases[0]


def _floor_note(run: Estimate) -> str:
    return ", before activations" if run.activations_unknown else ""


def _memory_points(run: Estimate) -> list[str]:
    known = [optimizer for optimizer in reversed(run.optimizers) if optimizer.state_divides is not None]
    if not known:
        return []
    memories = _rank_memories(run)
    points = [_what_would_fit(run, optimizer) for optimizer, _ in memories if optimizer.fits is False]
    if needs := [
        f"{text.code(optimizer.name)} would need {text.size(memory.accumulating_bytes)}"
        for optimizer, memory in memories
        if _verdict(run, optimizer) and memory.accumulating_bytes > (run.device_memory_bytes or 0)
    ]:
        points.append(f"Do not accumulate gradients over several such batches: {text.listed(needs)}.")
    is_said = run.device_memory_bytes and any(_verdict(run, optimizer) is None for optimizer, _ in memories)
    if run.activations_unknown and not is_said:
        points.append(f"Activations are unknown: {run.activations_unknown}.")
    if run.config.dtype in ("bfloat16", "float16") and not (run.config.has_master_weights or run.config.workload.lora):
        points.append(
            f"The optimizers step the {run.config.dtype} weights themselves, so most state is {run.config.dtype} too. "
            "Usual mixed precision keeps float32 copies and state: for that, set `mixed_precision: master_weights`."
        )
    if undivided := [optimizer for optimizer in known if not optimizer.state_divides]:
        points.append(
            f"The state of {_names(undivided)} does not belong to single tensors, so a rank's share is unknown."
        )
    if whole := [optimizer for optimizer in known if optimizer.whole_matrix_bytes]:
        sizes = sorted({optimizer.whole_matrix_bytes for optimizer in whole if optimizer.whole_matrix_bytes})
        gathered = " to ".join(dict.fromkeys(text.size(n_bytes) for n_bytes in (sizes[0], sizes[-1])))
        verb = "needs" if len(whole) == 1 else "need"
        points.append(
            f"{_names(whole)} {verb} whole matrices or blocks. Under FSDP a rank holds only "
            f"some rows of each, so every step must gather {gathered} of gradients, and scatter the updates."
        )
    options = [entry.built_in_options() for spec in run.config.optimizers for entry in spec.chain()]
    if any(built_in and built_in.method for built_in in options):
        points.append(
            "The built-in Shampoos store their factors whole, in 1.33 to 2 times the memory of Distributed Shampoo's "
            "packed ones. To price that optimizer, name it as a `target`."
        )
    if watched := [optimizer for optimizer in known if optimizer.watched_steps]:
        steps = min(optimizer.watched_steps or 0 for optimizer in watched)
        points.append(
            f"State that appears late was looked for in {_names(watched)} over {steps:,} steps, and then by moving "
            "any step counter ahead. If it comes later in another way, give that step as the entry's `period`."
        )
    return points


def _what_would_fit(run: Estimate, optimizer: OptimizerEstimate) -> str:
    at_least = "at least " if run.activations_unknown else ""
    over = f"{text.code(optimizer.name)} is {at_least}{text.size(-(optimizer.room_bytes or 0))} over."
    if optimizer.smallest_change:
        return f"{over} The smallest change that would fit is {_as_typed(run, optimizer.smallest_change)}."
    ways = [
        f"{ranks:,} ranks under {SCHEMES[shard]} (`--shard {shard}`)"
        for shard, ranks in optimizer.fewest_ranks.items()
        if ranks and ranks > 1
    ]
    if ways:
        return f"{over} It needs at least {', or '.join(ways)}."
    return f"{over} No number of ranks would be enough." if optimizer.state_divides else over


def _as_typed(run: Estimate, change: dict[str, Any]) -> str:
    batch_key = "workload.options.batch" if run.config.workload.model else "workload.batch"
    flags = {
        "ranks": "--ranks {}",
        "shard": "--shard {}",
        "checkpointing": "--set workload.checkpointing=true",
        "batch": f"--set {batch_key}={{}}",
    }
    return " ".join(text.code(flag.format(change[key])) for key, flag in flags.items() if key in change)


def _memory_blocks(run: Estimate) -> list[Block]:
    if not (memories := _rank_memories(run)):
        return []
    rows: list[Row] = [
        [
            Name(optimizer.name),
            *map(size_cell, (memory.master_bytes, memory.state_bytes, memory.temporary_bytes)),
            *map(size_cell, (memory.communication_bytes, memory.reserve_bytes, memory.peak_bytes)),
            {True: "yes", False: "no", None: text.UNKNOWN}[_verdict(run, optimizer)],
            count_cell(optimizer.largest_batch) if optimizer.largest_batch else Cell("none", 0),
        ]
        for optimizer, memory in memories
    ]
    columns = {
        "Optimizer": True,
        "Masters": any(memory.master_bytes for _, memory in memories),
        "State": True,
        "Temporary": any(memory.temporary_bytes for _, memory in memories),
        "Communication": any(memory.communication_bytes for _, memory in memories),
        "Reserve": any(memory.reserve_bytes for _, memory in memories),
        "Peak, at least" if run.activations_unknown else "Peak": True,
        "Fits": run.device_memory_bytes is not None,
        "Largest batch": any(optimizer.largest_batch is not None for optimizer, _ in memories),
    }
    bars = [
        Bar(optimizer.name, [memory.peak_bytes / 1e9], [text.size(memory.peak_bytes)]) for optimizer, memory in memories
    ]
    return [
        Paragraph(_model_memory(run, memories[0][1])),
        Table("", [*columns], rows, expendable=("Reserve", "Temporary", "Masters", "Communication"), only_if=columns),
        _fewest_ranks(run),
        BarChart("per-rank", f"Peak memory of {_fullest_device(run)}{_floor_note(run)}", "GB", bars),
    ]


def _model_memory(run: Estimate, memory: RankMemory) -> str:
    """Describe the memory that is the same with every optimizer."""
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
    ) + (_RESERVE if memory.reserve_bytes else "")


def _fewest_ranks(run: Estimate) -> Table:
    def cell(optimizer: OptimizerEstimate, shard: Shard) -> Cell:
        if ranks := optimizer.fewest_ranks[shard]:
            return count_cell(ranks)
        return Cell("never" if optimizer.state_divides or shard == "none" else text.UNKNOWN)

    rows: list[Row] = [
        [Name(optimizer.name), *(cell(optimizer, shard) for shard in SCHEMES)]
        for optimizer in reversed(run.optimizers)
        if any(ranks != 1 for ranks in optimizer.fewest_ranks.values())
    ]
    title = f"The fewest ranks of {text.size(run.device_memory_bytes)} " + (
        "that hold all but the activations" if run.activations_unknown else "that would fit, each with the same batch"
    )
    return Table(title, ["Optimizer", *SCHEMES.values()], rows)


def _records(run: Estimate) -> list[Record]:
    return [
        fields(optimizer, "name", "status", "period")
        | cost_fields(optimizer.time, optimizer.memory)
        | {f"rank_{name}": size for name, size in fields(optimizer.per_rank, "total_bytes", "peak_bytes").items()}
        | fields(optimizer, "fits", "room_bytes", "largest_batch", "error")
        for optimizer in run.optimizers
    ]


PRESENTATION = Presentation(estimate_report, _records)
