"""The source of a line, and of the whole statement that it belongs to."""

import contextlib
import linecache
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

_NO_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


class SourceFile:
    """A file's lines. A script's name is relative to `folder`; a notebook's cell has only its name."""

    def __init__(self, file: str, folder: Path) -> None:
        name = file if file.startswith("<") else str(folder / file)
        linecache.checkcache(name)
        self._lines = linecache.getlines(name)
        self._comments: dict[int, int] = {}  # the column, by line
        self._statements = {number: span for span in self._spans() for number in span}

    def _spans(self) -> Iterator[range]:
        first = None
        with contextlib.suppress(tokenize.TokenError, SyntaxError):  # it has been edited since it ran
            for token in tokenize.generate_tokens(iter(self._lines).__next__):
                if token.type == tokenize.COMMENT:
                    self._comments[token.start[0]] = token.start[1]
                elif token.type == tokenize.NEWLINE and first:
                    yield range(first, token.end[0] + 1)
                    first = None
                elif token.type not in _NO_CODE:
                    first = first or token.start[0]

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
