"""Summarizing GPT-2-shaped gradients (148 tensors, 124M values), and 5,000 small ones."""

import tempfile

import torch
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradlight as gl
from benchmarks.peers import offline_wandb
from benchmarks.timing import DEVICE, interleaved, load_kernels, report

BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768,), (768,)]
BLOCK += [(768, 3072), (3072,), (3072, 768), (768,)]
GPT2 = [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)]


def with_gradients(shapes):
    model = nn.ParameterList(torch.empty(shape, device=DEVICE) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.randn_like(parameter) * 1e-3
    return model, [parameter.grad for parameter in model]


def one_call_each(grad):
    magnitudes = grad.abs()
    counts = (grad == 0).sum(), (~grad.isfinite()).sum()
    return grad.norm(), grad.mean(), grad.std(), magnitudes.mean(), magnitudes.max(), *counts


def main(folder):
    torch.set_num_threads(1)
    load_kernels()
    model, grads = with_gradients(GPT2)
    halves = [grad.bfloat16() for grad in grads]
    baseline = {"sum()": lambda: [grad.sum() for grad in grads]}
    if DEVICE.type == "cuda":
        baseline = {"_foreach_norm": lambda: torch._foreach_norm(grads)} | baseline
    ours = {"gradlight fp32": lambda: gl.summarize(grads), "gradlight bf16": lambda: gl.summarize(halves)}
    peers = {"grad_norm": lambda: grad_norm(model, 2), "one call each": lambda: list(map(one_call_each, grads))}
    report("Scalar statistics", interleaved(baseline | ours | peers))

    ours = {"gradlight fp32": lambda: gl.summarize(grads, True), "gradlight bf16": lambda: gl.summarize(halves, True)}
    report("With histograms", interleaved(baseline | ours, rounds=15))
    with SummaryWriter(folder) as writer:
        peers = {"add_histogram": lambda: [writer.add_histogram(str(at), grad) for at, grad in enumerate(grads)]}
        if run := offline_wandb(folder):
            run.watch(model, log="gradients", log_freq=1)
            hooks = [(hook, p.grad) for p in model for hook in p._backward_hooks.values()]
            peers["wandb.watch"] = lambda: [hook(grad) for hook, grad in hooks]
        report(
            "With histograms, beside the peers", interleaved({"gradlight": ours["gradlight fp32"]} | peers, rounds=3)
        )
    if run:
        run.finish()

    small, values = with_gradients([(64,)] * 5000)
    variants = {"grad_norm": lambda: grad_norm(small, 2), "gradlight": lambda: gl.summarize(values)}
    report("5,000 small tensors", interleaved(variants, rounds=21))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
