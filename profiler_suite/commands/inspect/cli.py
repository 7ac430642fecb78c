"""The command line of `inspect`."""

import click

from profiler_suite.commands.cli_options import POSITIVE, Style, output_options, top_k_option


@click.command("inspect")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@top_k_option(10)
@click.option("--within", metavar="SCOPE", help="Only what ran in this scope or phase; part of its name will do.")
@click.option("--peak-gflops", type=POSITIVE, metavar="N", help="The recording machine's matmul ceiling.")
@click.option("--peak-gbps", type=POSITIVE, metavar="N", help="The recording machine's memory bandwidth.")
@output_options("nothing is written")
def command(
    paths: tuple[str, ...],
    top_k: int,
    within: str | None,
    peak_gflops: float | None,
    peak_gbps: float | None,
    out: str | None,
    force: bool,
    style: Style,
) -> None:
    """Rank and diagnose existing traces. A folder or an archive is read as ranks, and - is standard input.

    \b
    Examples:
      profsuite inspect trace.json.gz
      profsuite inspect trace.json.gz --within Optimizer.step --out optimizer-report
      ssh node0 tar -cz ranks | profsuite inspect -
      profsuite inspect ranks/ --peak-gflops 989000 --peak-gbps 3350 --json
    """
    from profiler_suite.analysis.ops.work import ANY_DTYPE
    from profiler_suite.analysis.trace_result import TraceOptions
    from profiler_suite.commands.inspect.api import run_inspect
    from profiler_suite.commands.output import show
    from profiler_suite.report.publish import Destination
    from profiler_suite.results.common import Ceilings

    ceilings = None
    if peak_gflops or peak_gbps:
        ceilings = Ceilings(matmul_gflops={ANY_DTYPE: peak_gflops} if peak_gflops else {}, memory_gbps=peak_gbps)
    request = TraceOptions(within, ceilings, with_timelines=out is not None)
    show(run_inspect(paths, request, top_k, Destination(out, force)), style)
