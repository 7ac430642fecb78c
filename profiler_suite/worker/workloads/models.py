"""The built-in models, which draw a new random batch for every loss, and the text that the transformer can learn."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from profiler_suite.config.schema import PYTHON_PROSE
from profiler_suite.errors import ConfigError
from profiler_suite.results.race import CorpusInfo

EMBEDDING_STD = 0.02
MAX_CHARACTERS = 32_000_000
PIECE_BYTES = 2048
HELD_OUT_EVERY = 10
HELD_OUT_BATCHES = 16
MIN_READABLE_SHARE = 0.8
NOT_TEXT = (
    "The file in `workload.text` is not UTF-8 text, so the model learns its bytes as they are. If it is compressed, "
    "or is UTF-16, unpack or convert it."
)


class Block(nn.Module):
    """One layer of the transformer: causal attention and an MLP, each after a norm."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return result


def _embedding(rows: int, width: int) -> nn.Parameter:
    table = torch.empty(rows, width)
    # Arithmetic on the meta device would import torch's compiler.
    return nn.Parameter(table if table.is_meta else EMBEDDING_STD * table.normal_())


class Transformer(nn.Module):
    """A decoder in the manner of GPT-2, with the embedding tied to the output."""

    def __init__(self, width: int, layers: int, heads: int, hidden: int, vocab: int, context: int, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.tokens = _embedding(vocab, width)
        self.positions = _embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, hidden) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def scale_embeddings_to_width(self) -> None:
        """Rescale the embeddings, since in a narrow model GPT-2's scale holds AdamW back and flatters its rivals."""
        with torch.no_grad():
            for table in (self.tokens, self.positions):
                table.mul_(table.shape[1] ** -0.5 / EMBEDDING_STD)

    def forward(self, generator: torch.Generator) -> Tensor:
        size = (self.batch, len(self.positions) + 1)
        return self.loss_on(torch.randint(len(self.tokens), size, generator=generator, device=generator.device))

    def loss_on(self, text: Tensor) -> Tensor:
        """Return the loss of predicting each next token. A row is one token longer than the context."""
        states = self.norm(self.blocks(functional.embedding(text[:, :-1], self.tokens) + self.positions))
        return functional.cross_entropy(functional.linear(states, self.tokens).flatten(0, 1), text[:, 1:].flatten())


class Classifier(nn.Module):
    """A body and a linear head, whose forward pass gives the loss on random inputs and labels."""

    def __init__(self, body: Sequence[nn.Module], width: int, classes: int, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.input_shape = input_shape
        self.body = nn.Sequential(*body)
        self.head = nn.Linear(width, classes)

    def forward(self, generator: torch.Generator) -> Tensor:
        device = generator.device
        dtype = self.head.weight.dtype
        inputs = torch.randn(self.input_shape, generator=generator, device=device, dtype=dtype)
        labels = torch.randint(self.head.out_features, (len(inputs),), generator=generator, device=device)
        return functional.cross_entropy(self.head(self.body(inputs)), labels)


def mlp(width: int, layers: int, inputs: int, classes: int, batch: int) -> nn.Module:
    sizes = itertools.pairwise([inputs] + [width] * layers)
    body = [layer for before, after in sizes for layer in (nn.Linear(before, after), nn.GELU())]
    return Classifier(body, width, classes, (batch, inputs))


def convnet(width: int, layers: int, image: int, classes: int, batch: int) -> nn.Module:
    channels = [3] + [width * 2 ** min(layer, 3) for layer in range(layers)]
    body: list[nn.Module] = []
    for before, after in itertools.pairwise(channels):
        body += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.GELU()]
    return Classifier([*body, nn.AdaptiveAvgPool2d(1), nn.Flatten()], channels[-1], classes, (batch, 3, image, image))


def build_model(name: str, sizes: dict[str, int]) -> nn.Module:
    builders: dict[str, Callable[..., nn.Module]] = {"transformer": Transformer, "mlp": mlp, "convnet": convnet}
    return builders[name](**sizes)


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

    def facts(self) -> CorpusInfo:
        return CorpusInfo(sha256=hashlib.sha256(self._raw).hexdigest(), bytes=len(self._raw), is_cut=self._is_cut)

    def notes(self) -> list[str]:
        """Return a note if the file is not text, since a race on an archive's bytes would mislead."""
        readable = self._raw.decode(errors="ignore").replace("\0", "").encode()
        return [NOT_TEXT] if len(readable) < MIN_READABLE_SHARE * len(self._raw) else []

    def batch(self, generator: torch.Generator) -> Tensor:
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
