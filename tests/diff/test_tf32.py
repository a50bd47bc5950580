"""cuDNN's TF32 is rounding, and loosens the tolerance only for the models that it touches."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlight as gl
from gradlight.diff.comparison import compare
from gradlight.diff.fingerprints._compat import may_use_tf32
from gradlight.events.reader import Run
from gradlight.integrations.plain.loop import PlainLoop

CUDA = torch.device("cuda")


def rounded(x):
    """To TF32's ten bits, with the gradient passed straight through."""
    bits = x.detach().contiguous().view(torch.int32)
    return x + ((bits + 2**12).bitwise_and(-(2**13)).view(torch.float32) - x.detach())


class Convolution(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(rounded(x), rounded(self.weight), padding=1)


def train(folder, factor):
    torch.manual_seed(0)
    blocks = [nn.Sequential(Convolution(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.GELU()) for _ in range(10)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gl.watch(model, optimizer, folder):
        for x, y in zip(torch.randn(3, 16, 8, 8, 8), torch.randint(4, (3, 16)), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x * factor), y).backward()
            optimizer.step()
    return Run.find(str(folder))


@pytest.mark.slow
def test_convolutions_whose_inputs_differ_in_the_last_bits_are_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setattr(PlainLoop, "device", CUDA)
    a, b = train(tmp_path / "a", 1), train(tmp_path / "b", 1 + 2**-22)
    assert compare(a, b).same and not compare(a, b, 1e-4).same


def test_each_flag_counts_only_for_a_model_that_has_its_operation(monkeypatch):
    filters, positions = (nn.ParameterList([torch.ones(shape)]) for shape in [(4, 4, 3, 3), (1, 16, 8)])
    touched = [nn.Conv1d(2, 1, 1), nn.ConvTranspose2d(2, 2, 1), nn.GRU(2, 2), filters]
    assert all(may_use_tf32(model, CUDA) and not may_use_tf32(model, torch.device("cpu")) for model in touched)
    assert not any(may_use_tf32(model, CUDA) for model in [nn.Linear(2, 2), positions, nn.Conv1d(2, 2, 1).double()])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not any(may_use_tf32(model, CUDA) for model in touched)
    monkeypatch.setattr(torch.backends.cuda, "matmul", types.SimpleNamespace(fp32_precision="tf32", allow_tf32=True))
    assert may_use_tf32(nn.Linear(2, 2), CUDA)
