"""Whether the results stayed the same, as `gate` and `--verify` say it."""

from profiler_suite import text
from profiler_suite.report.blocks import Cell
from profiler_suite.report.sections.tables import NONE
from profiler_suite.results.common import Sameness


def _amount(error: float) -> str:
    return f"{text.number(100 * error)}%" if error >= 1e-3 else f"{error:.0e}".replace("e-0", "e-")


def results_cell(check: Sameness) -> Cell:
    """Say in a few words whether the results stayed the same."""
    if check.same_results is None:
        return Cell("cannot tell" if check.results_note else NONE)
    if check.same_results:
        closeness = f"the same, to {_amount(check.update_error)}," if check.update_error else "identical"
        return Cell(f"{closeness} over {check.steps_compared or 0:,} steps", 0)
    return Cell(f"changed by {_amount(check.update_error)}" if check.update_error else "changed", check.update_error)


def results_phrase(check: Sameness) -> str | None:
    """Say how the results changed, or why that cannot be told. Return None where the cell says it all."""
    note = f"; {check.results_note}" if check.results_note else ""
    if check.same_results is None:
        return f"whether its results changed cannot be told: {check.results_note}" if note else None
    if check.same_results is False and not check.first_difference:
        return f"its results changed: {check.results_note}"
    if not (first := check.first_difference):
        return f"its results are the same as far as they show{note}" if note else None
    phrase = f"its results changed, first at step {first.step:,} in {text.code(first.tensor)}"
    if check.update_error:
        phrase += f". A tensor's updates differ by up to {_amount(check.update_error)}"
        phrase += f", where rounding moves them by {_amount(check.rounding_error)}" if check.rounding_error else ""
    return phrase + note
