"""Numbers and names as they appear in messages and reports."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

UNKNOWN = "unknown"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ufffe\uffff]")
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the surrogates that stand for no byte


def number(value: float) -> str:
    """Format with three significant digits, without an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{min(6, max(0, 2 - math.floor(math.log10(abs(value) * 1.0005))))}f}"


def count(value: float) -> str:
    """Format a count, which may be a mean, without trailing zeros."""
    digits = f"{round(value):,}" if abs(value - round(value)) < 1e-6 else number(value)
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def plural(value: float, noun: str) -> str:
    return f"{count(value)} {noun}{'' if value == 1 else 's'}"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if abs(ms) >= 1000:
        return f"{number(ms / 1000)} s"
    return f"{number(ms * 1000)} µs" if 0 < abs(ms) < 0.1 else f"{number(ms)} ms"


def duration_us(microseconds: float) -> str:
    return duration(microseconds / 1000)


def rough_duration(seconds: float) -> str:
    """Format a time that someone has to wait, in steps of 5 s or coarser."""
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def duration_range(low_ms: float, high_ms: float) -> str:
    """Format as "1.00 to 2.00 ms", with the unit once if both ends have the same."""
    low, high = duration(low_ms), duration(high_ms)
    return f"{low.removesuffix(' ' + high.split()[-1])} to {high}"


def size(n_bytes: float | None) -> str:
    if n_bytes is None:
        return UNKNOWN
    for power, unit in ((5, "PB"), (4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if abs(n_bytes) >= 1000**power:
            return f"{number(n_bytes / 1000**power)} {unit}"
    return f"{round(n_bytes)} B"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:.0%}"


def times(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{number(ratio)}×"


def shape(dims: Sequence[int]) -> str:
    return "×".join(map(str, dims)) or "scalar"


def printable(text: str) -> str:
    """Return the text as one line with no control characters, which could steer a terminal or break a table."""
    return _UNPRINTABLE.sub(" ", encodable(text))


def encodable(text: str) -> str:
    """Make a file's name or an argument storable, though it may hold bytes that the locale could not read."""
    return _HALF_A_CHARACTER.sub("\ufffd", text).encode(errors="surrogateescape").decode(errors="replace")


def shorten(text: str, limit: int = 80) -> str:
    if len(text) > limit:
        # C++ kernel names start alike; what tells them apart comes after the namespaces.
        text = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def code(name: str) -> str:
    """Quote a name inside a sentence. Reports show what stands between backticks as code."""
    return "`" + shorten(printable(name)).replace("`", "ˋ") + "`"


def listed(items: Sequence[str], limit: int = 3) -> str:
    """Join items as in "a, b and c", or "a, b, c and 4 more"."""
    shown = [*items[:limit], *([f"{len(items) - limit:,} more"] if len(items) > limit else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def one_line(error: BaseException) -> str:
    return shorten(" ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":"), 500)


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return the remedy for an unknown word: the closest known one, or else all of them."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    close = difflib.get_close_matches(str(word).lower(), choices, n=1, cutoff=0.55)
    if close:
        return f"did you mean '{choices[close[0]]}'?"
    return shorten(f"use one of: {', '.join(choices.values())}", 300)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Number each name that comes again, as in "AdamW 2"."""
    taken: list[str] = []
    for name in names:
        numbered = (name if number == 1 else f"{name} {number}" for number in itertools.count(1))
        taken.append(next(candidate for candidate in numbered if candidate not in taken))
    return taken


def slug(name: str) -> str:
    """Return a file name that is safe on every system and cannot leave its folder."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60] or "unnamed"
    return f"{safe}_" if re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d", safe) else safe


def unique_slugs(names: Iterable[str]) -> list[str]:
    """Return slugs that differ even on a file system that ignores letter case."""
    taken: dict[str, str] = {}
    for name in map(slug, names):
        numbered = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
        free = next(candidate for candidate in numbered if candidate.lower() not in taken)
        taken[free.lower()] = free
    return list(taken.values())


def label(value: Any) -> str:
    """Write a varied value as reports show it."""
    return str(value) if isinstance(value, str) else json.dumps(value)
