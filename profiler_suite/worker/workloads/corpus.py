"""Text for the transformer to learn, a byte at a time. Every tenth piece of it is held out."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from profiler_suite.config.schema import PYTHON_PROSE
from profiler_suite.errors import ConfigError
from profiler_suite.results.race import TextFacts

MAX_CHARACTERS = 32_000_000
PIECE_BYTES = 2048
HELD_OUT_EVERY = 10
HELD_OUT_BATCHES = 16
MIN_READABLE_SHARE = 0.8
NOT_TEXT = (
    "The file in `workload.text` is not UTF-8 text, so the model learns its bytes as they are. If it is compressed, "
    "or is UTF-16, unpack or convert it."
)


class Corpus:
    """A text as windows of tokens, divided into training and held-out ones."""

    def __init__(self, source: str, sizes: Mapping[str, int], device: torch.device) -> None:
        text = _python_prose() if source == PYTHON_PROSE else _read(Path(source).expanduser())
        self._is_cut = len(text) > MAX_CHARACTERS
        self._raw = text[:MAX_CHARACTERS].encode(errors="surrogateescape")
        self._batch = sizes["batch"]
        self._window = sizes["context"] + 1
        piece = min(max(PIECE_BYTES, self._window), len(self._raw) // HELD_OUT_EVERY)
        if piece < self._window:
            raise ConfigError(
                f"workload.text: {source} has {len(self._raw):,} bytes, and needs {HELD_OUT_EVERY * self._window:,} "
                "to hold some out; give a longer text, or a shorter context"
            )
        # Numbering only the bytes that occur lets a small vocabulary do.
        used = np.flatnonzero(np.bincount(np.frombuffer(self._raw, np.uint8))).astype(np.uint8).tobytes()
        self.sizes = {**sizes, "vocab": max(sizes["vocab"], len(used))}
        numbered = bytearray(self._raw.translate(bytes.maketrans(used, bytes(range(len(used))))))
        pieces = torch.frombuffer(numbered, dtype=torch.uint8).unfold(0, piece, piece).to(device)
        is_held_out = torch.arange(len(pieces), device=device) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
        self._training = pieces[~is_held_out].flatten().unfold(0, self._window, 1)
        self._held_out = pieces[is_held_out].unfold(1, self._window, self._window).flatten(0, 1)

    def facts(self) -> TextFacts:
        return TextFacts(sha256=hashlib.sha256(self._raw).hexdigest(), bytes=len(self._raw), is_cut=self._is_cut)

    def notes(self) -> list[str]:
        """Return a note if the file is not text, since a race on an archive's bytes would mislead."""
        readable = self._raw.decode(errors="ignore").replace("\0", "").encode()
        return [NOT_TEXT] if len(readable) < MIN_READABLE_SHARE * len(self._raw) else []

    def batch(self, generator: torch.Generator) -> Tensor:
        """Draw a batch of training windows."""
        starts = torch.randint(len(self._training), (self._batch,), generator=generator, device=generator.device)
        return self._training[starts].long()

    def held_out(self) -> tuple[Tensor, ...]:
        """Return the same batches every time, spread over the whole text."""
        windows = len(self._held_out)
        count = min(windows, HELD_OUT_BATCHES * self._batch)
        return tuple(self._held_out[torch.arange(count) * windows // count].long().split(self._batch))


def _python_prose() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python came without its pydoc_data; name a file in workload.text") from None
    return "\n".join(topics.values())


def _read(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"workload.text: {path} is not a plain file; every trial reads it, so name one")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read(MAX_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"workload.text: cannot read {path}: {cause}; check the path") from None
