"""The layers of a small byte-level transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES = 256


class Attention(nn.Module):
    """Causal or not. Positions enter by rotating queries and keys, so any length works."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=self.causal)
        result: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return result


def _rotated(x: Tensor) -> Tensor:
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = 1000.0 ** -(torch.arange(half, device=x.device, dtype=torch.float32) / half)
    angles = torch.arange(length, device=x.device, dtype=torch.float32)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = True, linear: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads, causal)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


def embedding(width: int) -> nn.Embedding:
    layer = nn.Embedding(BYTES, width)
    nn.init.normal_(layer.weight, std=0.05)
    return layer


def check_size(width: int, depth: int, heads: int) -> None:
    if any(type(value) is not int or value < 1 for value in (width, depth, heads)) or width % (2 * heads):
        raise ValueError(
            f"width, depth and heads must be positive integers, and width a multiple of 2 * heads, but they are "
            f"{width!r}, {depth!r} and {heads!r}."
        )
