"""Whether the results stayed the same, as `gate` and `--verify` say it."""

from profiler_suite import text
from profiler_suite.report.blocks import Cell
from profiler_suite.report.sections.tables import NONE
from profiler_suite.results.common import Sameness


def _amount(error: float) -> str:
    return f"{text.number(100 * error)}%" if error >= 1e-3 else f"{error:.0e}".replace("e-0", "e-")


def results_cell(found: Sameness) -> Cell:
    if found.same_results is None:
        return Cell("cannot tell" if found.results_note else NONE)
    if found.same_results:
        closeness = f"the same, to {_amount(found.update_error)}," if found.update_error else "identical"
        return Cell(f"{closeness} over {found.steps_compared or 0:,} steps", 0)
    return Cell(f"changed by {_amount(found.update_error)}" if found.update_error else "changed", found.update_error)


def results_phrase(found: Sameness) -> str | None:
    """None where the cell says it all."""
    note = f"; {found.results_note}" if found.results_note else ""
    if found.same_results is None:
        return f"whether its results changed cannot be told: {found.results_note}" if note else None
    if found.same_results is False and not found.first_difference:
        return f"its results changed: {found.results_note}"
    if not (first := found.first_difference):
        return f"its results are the same as far as they show{note}" if note else None
    phrase = f"its results changed, first at step {first.step:,} in {text.code(first.tensor)}"
    if found.update_error:
        phrase += f". A tensor's updates differ by up to {_amount(found.update_error)}"
        phrase += f", where rounding moves them by {_amount(found.rounding_error)}" if found.rounding_error else ""
    return phrase + note
