"""A call of a torch function as checks and signals see it, and what kind of operation it is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradlight.events.text import Place
from gradlight.model._compat import inside_transform
from gradlight.model.ops import Op
from gradlight.model.source import user_place
from gradlight.stats.launch import is_dense

_CONVOLUTIONS = tuple(f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3))
_RECURRENT = tuple(f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell"))
_PRODUCTS = ("matmul", "tensordot", "inner")  # with a matrix, each is a linear layer
_NAMES = {
    "layer": ("linear", "addmm", "mm", "embedding", *_CONVOLUTIONS, *_RECURRENT),
    "product": (*_PRODUCTS, "bmm", "baddbmm", "einsum"),
    "norm": ("layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm"),
    "rectifier": ("relu", "gelu", "silu"),
    "squashing": ("tanh", "sigmoid"),
    "softmax": ("softmax",),
    "attention": ("scaled_dot_product_attention",),
    "loss": ("log_softmax", "cross_entropy", "nll_loss", "binary_cross_entropy_with_logits", "mse_loss"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}


class Layer(NamedTuple):
    name: str
    unit_dim: int  # of its output


@dataclass
class Call:
    """One call of a torch function or of a tensor's method, just after it has returned.

    Attributes:
        function, args, kwargs, result: the call's own.
        name: the function's, with no underscores around it: `relu` for `x.relu_()` too. Reading `x.data` is `data`.
        module: the innermost of the model's that is running, or None. `layer` is its name, and empty for the root.
        trained: whether an argument needs a gradient, in a pass that will have one.
    """

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    module: nn.Module | None
    layer: str
    trained: bool
    kind: str  # for the functions that several checks look at, such as `layer` or `loss`
    last_layer: Layer | None  # the last linear layer, convolution or the like before this call
    last_kind: str  # that of the last call before this one that had a kind
    frame: FrameType  # one below the hooks, which may themselves be the user's code
    op: Op | None = None  # at a check-up, its first result in the graph of the update's calls

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        """However it was passed."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    @property
    def input(self) -> Tensor:
        """What the operation is applied to, as opposed to its weights and targets."""
        tensor: Tensor = self.argument(1, "mat1") if self.name == "addmm" else self.argument(0, "input")
        return tensor

    @property
    def output(self) -> Tensor:
        tensor: Tensor = self.result if isinstance(self.result, Tensor) else self.result[0]
        return tensor

    @functools.cached_property
    def place(self) -> Place | None:
        """The user's line that made the call. It is read off the stack, so ask before the hook returns."""
        return user_place(self.frame)

    def as_layer(self) -> Layer | None:
        """What `last_layer` is for the calls that follow."""
        if self.kind == "layer" or (self.kind == "product" and self.last_layer):
            return Layer(self.layer, -1 - int(self.name[-2]) if self.name in _CONVOLUTIONS else -1)
        return self.last_layer


@functools.cache
def plain_name(name: str) -> str:
    """One for all spellings of a function."""
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return "sigmoid" if name == "expit" else name


def is_known(name: str) -> bool:
    return name in _KINDS


def kind_of(name: str, tensors: list[Tensor]) -> str:
    """Empty also for a call whose tensors cannot be read. Its weights may be of any sort, such as quantized."""
    if name not in _KINDS or not tensors:
        return ""
    if not all(map(is_readable, [each for each in tensors if not isinstance(each, nn.Parameter)] or tensors)):
        return ""
    return "layer" if name in _PRODUCTS and tensors[-1].ndim == 2 else _KINDS[name]


def is_readable(tensor: Tensor) -> bool:
    """Whether it has ordinary values, and looking at them now leaves no trace in a transform or a CUDA graph."""
    if not is_dense(tensor) or inside_transform(tensor):
        return False
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (capturing or tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0
