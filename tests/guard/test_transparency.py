"""Whatever trains without the monitor and the guard trains to the same weights with them."""

import collections
import dataclasses
import tempfile
import types

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from tests.guard import loops
from tests.guard.loops import Wrapping, data, mlp
from tests.guard.test_batches import Graph, Inputs, Pair
from tests.guard.test_origins import Checkpointed, jagged
from tests.guard.test_protection import Average

Record = dataclasses.make_dataclass("Record", ["pair"])

# Each wraps the inputs, and gets them out again.
BATCHES = {
    "list": (lambda x: [x, "name", None], lambda b: b[0]),
    "changed in place": (lambda x: {"x": x}, lambda b: b.pop("x").mul_(2)),
    "dataclass": (lambda x: Record(Pair(x, 1)), lambda b: b.pair.left),
    "mapping": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "mapping in an object": (lambda x: types.SimpleNamespace(inputs=Inputs(hidden=x)), lambda b: b.inputs.hidden()),
    "graph": (lambda x: Graph(x=x), lambda b: b.x),
    "big-endian array": (lambda x: x.numpy().astype(">f4"), lambda b: torch.from_numpy(b.astype(np.float32))),
    "sparse": (lambda x: x.to_sparse_csr(), lambda b: b.to_dense()),
    "jagged": (jagged, lambda b: b.values()),
    "with an iterator": (lambda x: [iter([x])], lambda b: next(b[0])),
    "expanded": (lambda x: x[:1].expand(6, 4), lambda b: b),
}


class Table(nn.Module):
    """Its gradient is sparse, one parameter is empty, and one is never used."""

    def __init__(self):
        super().__init__()
        self.table, self.spare = nn.Embedding(4, 8, sparse=True), nn.LazyLinear(2)
        self.empty = nn.Parameter(torch.ones(0))

    def forward(self, x):
        return x + self.table(torch.tensor([1])) + self.empty.sum()


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]).repeat(4))

    def forward(self, x):
        return (x * self.weight.conj()).real + (x + self.mask).softmax(-1)


class Jagged(nn.Linear):
    def forward(self, x):
        return super().forward(jagged(x)).values()


class Vmapped(nn.Linear):
    def forward(self, x):
        return torch.func.vmap(super().forward)(x)


def tied():
    layer = nn.Linear(8, 8)
    return nn.Sequential(layer, nn.ReLU(inplace=True), layer)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "dropout": lambda: nn.Dropout(0.3),
    "buffer that begins as None": Average,
    "spectral norm": lambda: spectral_norm(nn.Linear(8, 8)),
    "scripted": lambda: torch.jit.script(nn.Linear(8, 8)),
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
    "checkpointed": lambda: nn.Sequential(nn.Linear(8, 8), Checkpointed(True)),
    "tied": tied,
    "table": Table,
    "complex": Complex,
    "jagged": lambda: Jagged(8, 8),
    "vmapped": lambda: Vmapped(8, 8),
}
OPTIMIZERS = {
    "sgd": loops.sgd,
    "wrapper": Wrapping,
    "adam": torch.optim.AdamW,
    "foreach": lambda parameters: torch.optim.RMSprop(parameters, 1e-3, foreach=True),
    "tensor rate": lambda parameters: torch.optim.Adam(parameters, torch.tensor(1e-3)),
    "groups": lambda parameters: torch.optim.SGD([{"params": [p]} for p in list(parameters)[1:]], 0.01),
}
MONITOR = {"taps": ["optional:net.*"], "signals": ["updates", "underflow"], "histogram_every_n_steps": 2}


def trained(loop, folder, batch, layers, optimizer, accumulate, clip):
    wrap, read = BATCHES[batch]
    torch.manual_seed(1)
    net = mlp(*(LAYERS[name]() for name in layers), bias=True)
    batches = [(wrap(x), y) for x, y in data(2 * accumulate)]
    if "table" in layers:  # torch can do little else with a sparse gradient
        optimizer, clip = "groups", None
    options = {"monitor": MONITOR, "accumulate": accumulate, "clip": clip}
    run = loops.train(
        loop, folder, net, batches, lambda net, b: loops.mse(net, (read(b[0]), b[1])), OPTIMIZERS[optimizer], **options
    )
    assert not run.incidents
    weights = {name: value for name, value in net.state_dict().items() if not nn.parameter.is_lazy(value)}
    return weights | {"random state": torch.get_rng_state()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=24)
@example(("plain", "jagged", list(LAYERS), "groups", 2, None))
@example(("lightning", "graph", list(LAYERS), "groups", 2, None))
@given(
    st.tuples(
        st.sampled_from(loops.LOOPS),
        st.sampled_from(list(BATCHES)),
        st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=4),
        st.sampled_from(list(OPTIMIZERS)),
        st.sampled_from([1, 2]),
        st.sampled_from([None, 0.1]),
    )
)
def test_the_weights_are_the_same(case):
    loop, *job = case
    with tempfile.TemporaryDirectory() as folder:
        torch.testing.assert_close(trained(loop, folder, *job), trained(loop, None, *job), rtol=0, atol=0)
