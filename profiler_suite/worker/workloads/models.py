"""The built-in models. Each draws a new random batch for every loss."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

EMBEDDING_STD = 0.02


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


class Transformer(nn.Module):
    """A decoder in the manner of GPT-2, with the embedding tied to the output."""

    def __init__(self, width: int, layers: int, heads: int, hidden: int, vocab: int, context: int, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.tokens = nn.Parameter(EMBEDDING_STD * torch.randn(vocab, width))
        self.positions = nn.Parameter(EMBEDDING_STD * torch.randn(context, width))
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
