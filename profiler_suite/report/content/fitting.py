"""What `estimate` says about a rank's memory, and whether it fits."""

from profiler_suite import text
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Row, Table
from profiler_suite.report.content.common import count_cell, size_cell
from profiler_suite.report.content.findings import MAX_NAMED
from profiler_suite.results.estimate import Estimate, OptimizerEstimate, Shard

SCHEMES: dict[Shard, str] = {"none": "DDP", "state": "ZeRO-1", "all": "FSDP"}


def _names(optimizers: list[OptimizerEstimate]) -> str:
    return text.listed([text.code(one.name) for one in optimizers], MAX_NAMED)


def _holder(run: Estimate) -> str:
    return "one device" if run.ranks == 1 else f"the fullest of {run.ranks:,} ranks under {SCHEMES[run.shard]}"


def memory_answer(run: Estimate) -> str | None:
    sizes = sorted((one.per_rank.total_bytes, one.name) for one in run.optimizers if one.per_rank)
    if not sizes:
        return None
    ends = [f"{text.size(total)} with {text.code(name)}" for total, name in sizes[:1] + sizes[1:][-1:]]
    answer = f"{_holder(run)} needs {f'from {ends[0]} to {ends[1]}' if len(ends) > 1 else ends[0]}, before activations."
    if run.device_memory_bytes is None:
        return answer
    fitting, others = ([one for one in reversed(run.optimizers) if one.fits is fits] for fits in (True, False))
    verdicts = [f"{_names(fitting)} fit{'s' * (len(fitting) == 1)}"] if fitting else []
    verdicts += [f"{_names(others)} do{'es' * (len(others) == 1)} not{' fit' * (not fitting)}"] if others else []
    return f"{answer} In {text.size(run.device_memory_bytes)}, {'; '.join(verdicts)}."


def memory_points(run: Estimate) -> list[str]:
    known = [one for one in reversed(run.optimizers) if one.state_divides is not None]
    if not known:
        return []
    points = [point for one in known if (point := _what_would_fit(one))]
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
    points.append(
        "State bytes are exact. Activations, a mixed-precision run's copies of the weights, communication buffers "
        "and the allocator's own overhead are not counted." + _about_the_scheme(run)
    )
    if run.memory_for == "cpu" and (run.device_memory_bytes or run.memory_only):
        points.append(
            "Temporaries are those of the CPU. On a GPU, torch's optimizers take all tensors at once and need more: "
            "`--memory-only --device cuda` gives those figures, with or without a GPU."
        )
    return points


def _about_the_scheme(run: Estimate) -> str:
    if run.ranks == 1:
        return ""
    if run.shard == "all":
        return " Nor are the layers that FSDP gathers for the forward and backward pass."
    return " DDP keeps a second copy of the gradients unless it is given `gradient_as_bucket_view=True`."


def _what_would_fit(one: OptimizerEstimate) -> str | None:
    if one.fits is not False or one.room_bytes is None:
        return None
    ways = [
        f"on {ranks:,} ranks under {SCHEMES[shard]} (`--shard {shard}`)"
        for shard, ranks in one.fewest_ranks.items()
        if ranks and ranks > 1
    ]
    rest = f"It would fit {', or '.join(ways)}, with little room for activations." if ways else ""
    rest = rest or "No number of ranks would make it fit." * bool(one.state_divides)
    return f"{text.code(one.name)} is {text.size(-one.room_bytes)} over. {rest}".rstrip()


def memory_blocks(run: Estimate) -> list[Block]:
    known = [(one, one.per_rank) for one in reversed(run.optimizers) if one.per_rank]
    is_asked = run.device_memory_bytes is not None
    rows: list[Row] = [
        [
            Name(one.name),
            *map(size_cell, (held.parameter_bytes, held.gradient_bytes, held.state_bytes, held.temporary_bytes)),
            size_cell(held.total_bytes),
            *(_verdict_cells(one) if is_asked else ()),
        ]
        for one, held in known
    ]
    columns = ["Optimizer", "Parameters", "Gradients", "State", "Temporary", "Total"]
    columns += ["Fits", "Room for activations"] * is_asked
    bars = [Bar(one.name, [held.total_bytes / 1e9], [text.size(held.total_bytes)]) for one, held in known]
    return [
        Table(f"What {_holder(run)} holds in a step", columns, rows, expendable=("Gradients", "Parameters")),
        _fewest_ranks(run),
        BarChart("per-rank", f"Memory of {_holder(run)}, before activations", "GB", bars),
    ]


def _verdict_cells(one: OptimizerEstimate) -> Row:
    return ["yes", size_cell(one.room_bytes)] if one.fits else ["no", Cell("none", one.room_bytes)]


def _fewest_ranks(run: Estimate) -> Table:
    def cell(one: OptimizerEstimate, shard: Shard) -> Cell:
        if ranks := one.fewest_ranks[shard]:
            return count_cell(ranks)
        return Cell("never" if one.state_divides or shard == "none" else text.UNKNOWN)

    rows: list[Row] = [
        [Name(one.name), *(cell(one, shard) for shard in SCHEMES)]
        for one in reversed(run.optimizers)
        if one.fewest_ranks
    ]
    title = f"The fewest ranks of {text.size(run.device_memory_bytes)} that would fit, before activations"
    return Table(title, ["Optimizer", *SCHEMES.values()], rows)
