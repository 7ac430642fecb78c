"""The source of a line, and of the whole statement that it belongs to."""

import contextlib
import functools
import linecache
import re
import tokenize
from pathlib import Path

_NO_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@functools.lru_cache(maxsize=32)  # the optimizers of one run often share their files
def _scan(lines: tuple[str, ...]) -> tuple[dict[int, range], dict[int, int]]:
    """Return, by line, the lines of its statement and the column of its comment."""
    statements: dict[int, range] = {}
    comments = {}
    first = None
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # it has been edited since it ran
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                comments[token.start[0]] = token.start[1]
            elif token.type == tokenize.NEWLINE and first:
                span = range(first, token.end[0] + 1)
                statements |= dict.fromkeys(span, span)
                first = None
            elif token.type not in _NO_CODE:
                first = first or token.start[0]
    return statements, comments


class SourceFile:
    """A file's lines. A script's name is relative to `folder`; a notebook's cell has only its name."""

    def __init__(self, file: str, folder: Path) -> None:
        name = file if file.startswith("<") else str(folder / file)
        linecache.checkcache(name)
        self._lines = linecache.getlines(name)
        self._statements, self._comments = _scan(tuple(self._lines))

    def line(self, number: int) -> str:
        return self._lines[number - 1].rstrip() if 0 < number <= len(self._lines) else ""

    def span(self, number: int) -> range:
        """Return the lines of the statement at a line. Of a loop or a condition, that is its head."""
        return self._statements.get(number, range(number, number + 1))

    def statement(self, number: int) -> str:
        """Return the statement at a line, written on one line."""
        *earlier, last = self.span(number)
        pieces = [self.line(n)[: self._comments.get(n)].removesuffix("\\") for n in earlier] + [self.line(last)]
        joined = "\n".join(filter(None, map(str.strip, pieces)))
        return re.sub(r"(?<=[(\[{])\n|\n(?=[)\]}.])", "", joined).replace("\n", " ")
