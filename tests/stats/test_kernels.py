"""Every kernel passes the same tests."""

import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradlight as gl
from gradlight.stats import cpu, kernels, launch, memory, portable, tally
from tests.reference import assert_summarizes, values_of

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
KERNELS = {"numba": ("cpu", cpu.run), "portable": ("cpu", portable.run)}
if INTERPRETED := os.environ.get("TRITON_INTERPRET") == "1":  # test_triton.py runs this file that way
    from gradlight.stats import cuda

    KERNELS = {"triton-interpreted": ("cpu", cuda.run)}
elif torch.cuda.is_available():
    from gradlight.stats import cuda

    KERNELS |= {"triton": ("cuda", cuda.run), "portable-cuda": ("cuda", portable.run)}


@pytest.fixture(params=KERNELS)
def device(request, monkeypatch):
    device, kernel = KERNELS[request.param]
    monkeypatch.setattr(launch, "fast_kernel", lambda *_: kernel)
    monkeypatch.setattr(launch, "SMALL", -1)  # the kernel counts the histograms of small tensors too
    return device


def check(tensors):
    for summary, tensor in zip(gl.summarize(tensors), tensors, strict=True):
        assert_summarizes(summary, tensor)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_magnitude(device, dtype):
    scales = [1e-7, 1e-4, 1, 1e4] if dtype == torch.float16 else [1e-30, 1e-20, 1e-15, 1, 1e16, 1e20, 1e30]
    scales += [1e-300, 1e300] * (dtype == torch.float64)
    tensors = [torch.randn(5001, dtype=torch.float64) * scale for scale in scales]
    check([t.to(device, dtype) for t in (*tensors, torch.cat(tensors), torch.cat(tensors[::-1]))])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mean_that_dwarfs_the_spread(device, dtype):
    outlier = torch.zeros(3000).index_fill(0, torch.tensor(0), 1000.0)
    tensors = [torch.randn(size) + 1000 for size in (2, 100, 5000 if INTERPRETED else 70_000)]
    tensors += [torch.full((9000,), 0.1), torch.linspace(999, 1001, 9000), outlier, torch.tensor([0.1, -0.1] * 4000)]
    check([tensor.to(device, dtype) for tensor in tensors])


@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_values_are_counted_and_left_out(device, dtype):
    some = torch.randn(9000)
    some[[0, 17, 4000, 8999]] = torch.tensor([math.nan, math.inf, -math.inf, -math.nan])
    late = torch.cat([torch.full((5000,), math.nan), torch.randn(7), torch.tensor([0.0, -0.0])])
    check([t.to(device, dtype) for t in (some, late, torch.full((3,), math.nan), torch.tensor(math.inf))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern(device, dtype):
    patterns = torch.arange(-32768, 32768, dtype=torch.int16, device=device).view(dtype)
    check([patterns, *patterns.split(4096)])


def test_shapes_and_strides(device, monkeypatch):
    monkeypatch.setattr(memory, "COPY", 50)
    monkeypatch.setattr(cpu, "PIECE", 300)
    for name, size in {"NARROW": 8, "WIDE": 32, "WORKSPACE": 96, "CPU_WORKSPACE": 96}.items():
        monkeypatch.setattr(portable, name, size)
    x = torch.randn(6, 5, 4, 9, device=device)
    strided = [x.permute(3, 0, 2, 1), x.to(memory_format=torch.channels_last), x[::2, 1:, :, ::3], x[..., 1:]]
    check([x, x[2], *strided, x[0, 0, 0].expand(30, 9), x[0, 0, 0, 0], x[:0], x.flatten()[1::2], x * 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_view_may_begin_and_end_anywhere_among_values_that_are_not_its_own(device, dtype):
    views = []
    for start, size in [(1, 1), (1, 2), (3, 9), (7, 16), (5, 1030), (3, 1041)]:
        whole = torch.full((start + size + 9,), 1e4, dtype=dtype, device=device)
        views.append(whole[start : start + size].normal_(mean=5 * (size % 2)))
    for summary, view in zip(gl.summarize(views, histogram=True), views, strict=True):
        assert_summarizes(summary, view)
        assert summary.histogram.counts.sum() == view.count_nonzero()


def test_extremes_together(device):
    noise = torch.randn(1500, dtype=torch.float64)
    near_the_top = torch.cat([3e38 + 1e33 * noise, torch.tensor([math.inf])])
    one_step_apart = torch.full((1500,), 0.1).index_fill(0, torch.tensor(9), np.nextafter(np.float32(0.1), 1).item())
    tensors = [near_the_top, one_step_apart, (noise + 1000) * 1e20, (noise + 1000) * 1e-25, noise * 1e-42]
    check([tensor.to(device, torch.float32) for tensor in tensors])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(arrays(np.float32, st.integers(0, 300), elements=st.floats(width=32)))
def test_any_floats(device, values):
    check([torch.from_numpy(values).to(device)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 1 / 3, torch.tensor(2.0**-16)])
def test_histogram_counts_the_scaled_values(device, dtype, scale):
    x = (torch.randn(6000) * torch.logspace(-6, 3, 6000)).to(device, dtype)
    x[:4] = torch.tensor([0.0, -0.0, math.nan, -math.inf])
    collected = tally.Tally()
    collected.add([("x", x[:2500]), ("x", x[2500:])], scale=scale, histogram=True)
    summary = collected.table().summaries(histograms=True)["x"]
    values = (values_of(x) * float(scale)).astype(np.float32)
    values = values[np.isfinite(values) & (values != 0)]
    counts, edges = summary.histogram
    magnitudes = edges[len(edges) // 2 :]
    negative, positive = (np.histogram(side[side > 0], magnitudes)[0] for side in (-values, values))
    assert counts.tolist() == [*negative[::-1], *positive]
    assert_summarizes(summary, x.double() * float(scale))


def test_float64_beyond_float32_lands_in_the_outermost_bins(device):
    (summary,) = gl.summarize(torch.tensor([-1e300, 1e-300, 1e300], dtype=torch.float64, device=device), True)
    counts = summary.histogram.counts
    assert np.flatnonzero(counts).tolist() == [0, len(counts) // 2, len(counts) - 1]


@pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="needs a GPU or Triton's interpreter")
class TestTriton:
    DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")

    def test_a_piece_of_several_spans(self, monkeypatch):
        monkeypatch.setattr(cuda, "SMALLEST_PIECE", 1 << 20)
        x = torch.tensor([0.1, -0.1, 0.3], device=self.DEVICE).repeat(50_000)
        (row,), _, _ = cuda.run([x], 1.0, False)
        assert_summarizes(gl.Summary(*row.tolist()), x, rel=2e-6)

    @pytest.mark.parametrize("count", [2, 7])
    def test_one_launch_for_any_number_of_tensors_wherever_they_are_allocated(self, count, monkeypatch):
        spy = mock.MagicMock()
        spy.__getitem__.side_effect = cuda.scan.__getitem__
        monkeypatch.setattr(cuda, "scan", spy)
        first = [torch.randn(10 + index, device=self.DEVICE) for index in range(count)]
        results = [cuda.run(tensors, 1.0, True) for tensors in (first, [tensor.clone() for tensor in first])]
        assert spy.__getitem__.call_count == 2
        assert torch.equal(results[0].rows, results[1].rows) and torch.equal(results[0].bins, results[1].bins)

    def test_the_self_check_passes_a_sound_kernel_and_refuses_a_wrong_one_once(self, monkeypatch, caplog):
        monkeypatch.setattr(kernels, "_refused", set())
        assert kernels.triton_if_sound(self.DEVICE, torch.bfloat16) is cuda.run and not caplog.text
        monkeypatch.setattr(
            cuda, "run", lambda tensors, scale, histogram: portable.run(tensors, scale * 1.001, histogram)
        )
        assert kernels.triton_if_sound(self.DEVICE, torch.float32) is portable.run
        assert kernels.fast_kernel.__wrapped__(self.DEVICE, torch.float16) is portable.run
        assert caplog.text.count("disagrees") == 1
