"""A check-up looks at every operation of the forward pass. None of them may notice."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gradlight as gl


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Linear(8, 8), nn.Linear(8, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rnn = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        return self.last(self.function(self, self.first(x))).square().mean()


def teacher(model, x):
    with torch.no_grad():
        target = model.encoder.eval()(x)
    return x - target


def penalty(model, x):
    (slope,) = torch.autograd.grad(model.last(x).tanh().cumprod(1).prod(2).sum(), x, create_graph=True)
    return slope


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        x = model.last(x)
    return x / counter.get_total_flops()


def in_bf16(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.encoder(x).float()


def packed(model, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [4, 3, 1], batch_first=True)
    return model.rnn(sequences)[0].data


_SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
FUNCTIONS = {
    "teacher": teacher,
    "penalty": penalty,
    "another mode": counted,
    "autocast": in_bf16,
    "packed": packed,
    "lstm": lambda m, x: m.rnn(x)[0],
    "transposed": lambda m, x: m.last(x.transpose(0, 1)).relu_(),
    "checkpoint": lambda m, x: checkpoint(m.encoder, x, use_reentrant=False),
    "selective checkpoint": lambda m, x: checkpoint(m.encoder, x, use_reentrant=False, context_fn=_SELECTIVE),
    "vmap": lambda m, x: torch.vmap(torch.func.jacrev(lambda row: m.last(row).tanh().sum()))(x[0]),
    "forward mode": lambda m, x: torch.func.jvp(lambda y: m.last(y).sigmoid(), (x,), (x,))[1],
    "jagged": lambda m, x: m.last(torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged)).relu().values(),
    "sparse": lambda m, x: torch.sparse.mm(torch.eye(4).to_sparse(), x[0]).relu(),
    "complex": lambda m, x: torch.fft.ifft(torch.fft.fft(x).tanh()).real,
    "linear algebra": lambda m, x: x * torch.linalg.svdvals(x).sum() * torch.linalg.qr(x.detach())[1].sum(),
    "smoothed labels": lambda m, x: (
        x * functional.cross_entropy(x[0], torch.tensor([1, -100, 7, 2]), torch.rand(8), label_smoothing=0.1)
    ),
    "ctc": lambda m, x: (
        x * functional.ctc_loss(x.log_softmax(2), torch.ones(4, 1).long(), torch.full((4,), 3), torch.ones(4).long())
    ),
    "to the host": lambda m, x: x * float(x.detach().numpy().sum()) * len(x.tolist()),
    "random": lambda m, x: functional.dropout(x + torch.randn_like(x)) + functional.gumbel_softmax(x, hard=True),
    "empty": lambda m, x: x + m.last(x[:0]).relu().sum(),
    "fake quantization": lambda m, x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_weights_are_the_same_with_checkups(tmp_path, name):
    results = []
    for watched in (False, True):
        torch.manual_seed(0)
        model = Applying(FUNCTIONS[name])
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with gl.watch(model, optimizer, tmp_path) if watched else contextlib.nullcontext():
            for batch in torch.randn(2, 3, 4, 8):
                optimizer.zero_grad()
                model(batch).backward()
                optimizer.step()
        results.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_mode_that_begins_before_or_after_the_look_stays_in_its_place(tmp_path):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with gl.watch(model, optimizer, tmp_path) as run:
        for names_batch in (False, True):
            if names_batch:
                run.batch(None)
            with FlopCounterMode(display=False) as counter:
                model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
            assert counter.get_total_flops() == 2 * (2 * 2 * 8 * 8) and not torch._C._len_torch_dispatch_stack()
