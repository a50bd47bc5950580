"""A run on the CPU starts on the portable kernel, and nothing that compares numbers sees numba's take over."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradlight as gl
from gradlight.stats import cpu, kernels, launch, loading, portable
from gradlight.stats.summary import alike, merge_rows
from tests.diff import pairs
from tests.ranks import on_ranks

CPU = torch.device("cpu")
SCRIPT = """
import multiprocessing, sys, threading, warnings
import torch
import gradlight as gl
from gradlight.stats import kernels

torch.set_num_threads(1)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

def uses_numba():
    import numba
    assert numba.njit(lambda x: x + 1)(1) == 2

with gl.watch(model, optimizer, "run", guard=True, every_n_steps=1) as run:
    for _ in range(30):
        step()
    assert "numba" not in sys.modules
    kernels.NUMBA_PAYS_AFTER = 0
    filters = list(warnings.filters)
    while "numba.core.dispatcher" not in sys.modules:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step()
    (child := multiprocessing.get_context("fork").Process(target=uses_numba, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
    while any(thread.name == "gradlight-kernel" for thread in threading.enumerate()):
        step()
    assert warnings.filters == filters
    kernels.portable.run = None
    step()
    assert abs(run.latest["weight"].norm / model.weight.grad.norm() - 1) < 1e-6
"""


@pytest.mark.slow
def test_numba_is_loaded_beside_a_long_run_and_a_fork_meanwhile_can_use_it(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "portable" not in done.stderr, done.stderr


@pytest.mark.parametrize("others", [[], [torch.device("mps")]], ids=["alone", "beside a GPU"])
def test_it_is_loaded_once_and_never_beside_a_gpu(monkeypatch, others):
    started = []
    monkeypatch.setattr(loading, "in_background", lambda dtype, load: started.append(dtype))
    monkeypatch.setattr(kernels, "NUMBA_PAYS_AFTER", 0)
    monkeypatch.setattr(kernels, "_accelerators", set())
    *_, kernel = (kernels.fast_kernel.__wrapped__(device, torch.float32) for device in (*others, CPU))
    for _ in range(3):
        kernel([torch.ones(3)], 1.0, False)
    assert started == ([] if others else ["float32"])


@given(st.integers(1, 70_000), st.sampled_from([0, 1, 30]), st.sampled_from([0, 1e-3, 1]), st.floats(1e-3, 1e3))
def test_the_two_kernels_rows_are_alike_and_other_values_rows_are_not(size, mean, spread, scale):
    x = torch.randn(size) * spread + mean + 0.1
    partials = cpu.run([x], scale, False), portable.run([x], scale, False), cpu.run([x * 1.0001], scale, False)
    fast, slow, other = (merge_rows(each.rows.numpy(), each.owners, 1) for each in partials)
    assert alike(fast, slow).all() and not alike(fast, other).any()


def test_diff_does_not_see_the_switch(tmp_path, monkeypatch):
    for name, kernel in (("slow", portable.run), ("fast", cpu.run)):
        monkeypatch.setattr(
            launch, "fast_kernel", lambda _, dtype, k=kernel: k if dtype.is_floating_point else portable.run
        )
        pairs.train(tmp_path / name)
    slow, fast = (gl.read(tmp_path / name) for name in ("slow", "fast"))
    assert not all(np.array_equal(slow[tag], fast[tag]) for tag in slow if tag.startswith("grad_std/"))
    assert pairs.diff(tmp_path / "slow", tmp_path / "fast").message.endswith("Their gradients' numbers are equal.")


def _same_data(rank, folder):
    launch.fast_kernel = lambda *_: cpu.run if rank else portable.run
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(300, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gl.watch(model, optimizer, folder) as run:
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(32, 300)).square().mean().backward()
            optimizer.step()
    return [finding.kind for finding in run.findings]


def test_ranks_with_different_kernels_have_the_same_data_and_are_not_apart(tmp_path):
    assert on_ranks(2, _same_data, tmp_path) == [["same_data"]] * 2


@pytest.mark.parametrize("kind", ["frozen", "not_optimized", "initialization"])
def test_a_finding_outlasts_the_switch(tmp_path, monkeypatch, kind):
    model = nn.Sequential(nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 30))
    model[4].requires_grad_(kind != "frozen")
    for parameter in model.parameters() if kind == "initialization" else ():
        nn.init.constant_(parameter, 0.1)
    optimizer = torch.optim.Adam((model[2:] if kind == "not_optimized" else model).parameters())
    with gl.watch(model, optimizer, tmp_path) as run:
        for step, x in enumerate(torch.randn(45, 32, 100)):
            monkeypatch.setattr(launch, "fast_kernel", lambda *_, step=step: cpu.run if step > 20 else portable.run)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), x[:, :30].argmax(1)).backward()
            optimizer.step()
    assert kind in [finding.kind for finding in run.findings]


def test_a_constant_has_no_spread_however_it_is_cut():
    assert [each.std for each in gl.summarize([torch.full((size,), 0.1) for size in (700, 10_000, 100_001)])] == [0] * 3
