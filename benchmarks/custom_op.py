"""One small op, x * sigmoid(x), written four ways."""

from pathlib import Path

import torch
from torch.utils.cpp_extension import load

import gradlight as gl
from benchmarks.timing import DEVICE, interleaved, report


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        y = x * gate
        ctx.save_for_backward(gate, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        gate, y = ctx.saved_tensors
        return (gate + y).addcmul_(gate, y, value=-1).mul_(grad)


def compare(ways, size, repeat):
    x, grad = torch.randn(size, device=DEVICE, requires_grad=True), torch.randn(size, device=DEVICE)
    forwards = {name: lambda way=way: way(x) for name, way in ways.items()}
    with torch.no_grad():
        report(f"{size:,} values: forward without a graph", interleaved(forwards, 15, repeat))
    report(f"{size:,} values: forward with a graph", interleaved(forwards, 15, repeat))
    outputs = {name: way(x) for name, way in ways.items()}
    backwards = {name: lambda y=y: torch.autograd.grad(y, x, grad, retain_graph=True) for name, y in outputs.items()}
    report(f"{size:,} values: backward", interleaved(backwards, 15, repeat))


def main():
    torch.set_num_threads(1)
    cpp = load("gradlight_swish", [str(Path(__file__).with_suffix(".cpp"))], extra_cflags=["-O2"])
    ways = {"Python, autograd": lambda x: x * x.sigmoid(), "Python, by hand": Swish.apply}
    ways |= {"C++, autograd": cpp.autograd, "C++, by hand": cpp.by_hand}
    for name, way in ways.items():
        checked = gl.check_gradients(way, torch.randn(20))
        assert checked, f"{name}: {checked}"
    compare(ways, 64, 2000)
    compare(ways, 1_000_000, 20)


if __name__ == "__main__":
    main()
