"""A forgiving parser for one JSON value. Kineto prints text without a JSON library, so names can break its files."""

import json
import re
from decimal import Decimal
from typing import Any

_SPACE = re.compile(rb"\s*")
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_KEY = re.compile(rb"(" + _STRING + rb")\s*:", re.S)
_ESCAPED_STRING = re.compile(_STRING, re.S)
_BARE = re.compile(rb"[^,{}\[\]\"\n]*")
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d{1,3})?")
_WORDS = {b"true": True, b"false": False, b"null": None}
# What follows a string's real closing quote. A quote followed by anything else is part of the text.
_END_IN_OBJECT = re.compile(rb'"(?=\s*(?:,\s*' + _STRING + rb"\s*:|,?\s*\}\s*(?:[,}\]{]|\Z)))", re.S)
_END_IN_ARRAY = re.compile(rb'"(?=\s*(?:,\s*["\d\[{tfn-]|,?\s*\]\s*[,}\]]))')


class Incomplete(Exception):
    """The data ends inside the value."""


class Malformed(Exception):
    """The value is beyond repair."""


class Repairer:
    """Parses the value at the front of `data`, and notes each kind of repair that it makes."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0
        self.repairs: set[str] = set()

    def value(self, string_end: re.Pattern[bytes] = _END_IN_OBJECT) -> Any:
        """Parse the next value. `string_end` matches the closing quote, should it be a string."""
        first = self._peek()
        if first == b'"':
            return self._string(string_end)
        if first not in b"{[":
            return self._bare()
        self.position += 1
        closer = b"}" if first == b"{" else b"]"
        items = list[Any]()
        while self._peek() != closer:
            items.append((self._key(), self.value()) if first == b"{" else self.value(_END_IN_ARRAY))
            if self._peek() == b",":
                self.position += 1
                if self._peek() == closer:
                    self.repairs.add("a trailing comma")
            elif self._peek() != closer:
                raise Malformed
        self.position += 1
        return dict(items) if first == b"{" else items

    def _peek(self) -> bytes:
        self.position = _SPACE.match(self.data, self.position).end()  # type: ignore[union-attr]
        if self.position == len(self.data):
            raise Incomplete
        return self.data[self.position : self.position + 1]

    def _key(self) -> str:
        match = _KEY.match(self.data, self.position)
        if match is None:
            cut_off = self._peek() == b'"' and b":" not in self.data[self.position :]
            raise Incomplete if cut_off else Malformed
        self.position = match.end()
        return self._text(match[1][1:-1])

    def _string(self, string_end: re.Pattern[bytes]) -> str:
        start = self.position + 1
        escaped = _ESCAPED_STRING.match(self.data, self.position)
        end = escaped and string_end.match(self.data, escaped.end() - 1)
        end = end or string_end.search(self.data, start)
        if not end:
            raise Incomplete
        self.position = end.end()
        return self._text(self.data[start : end.start()])

    def _text(self, raw: bytes) -> str:
        text = raw.decode(errors="replace")
        if text.encode() != raw:
            self.repairs.add("bytes that are not UTF-8")
        if re.search(rb"[\x00-\x1f]", raw):
            self.repairs.add("control characters in a name")
        try:
            return str(json.loads(f'"{text}"', strict=False)).encode(errors="replace").decode()
        except ValueError:
            # One bad escape shows that none was meant: the \n of C:\new is a folder's name.
            self.repairs.add("unescaped backslashes" if "\\" in text else "unescaped quotes")
            return text

    def _bare(self) -> Any:
        """Parse a value without quotes or brackets. One that JSON lacks becomes None."""
        match = _BARE.match(self.data, self.position)
        assert match is not None
        if match.end() == len(self.data):
            raise Incomplete
        self.position = match.end()
        word = match[0].strip()
        if word in _WORDS:
            return _WORDS[word]
        if number := _NUMBER.fullmatch(word):
            return Decimal(word.decode()) if number[1] or number[2] else int(word)
        self.repairs.add("values that JSON lacks, such as nan or inf")
        return None
