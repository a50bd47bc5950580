"""The CPU kernel counts a long tensor's values in pairs, which the shared tests are too short to reach."""

import math

import numpy as np
import pytest
import torch

import gradlight as gl
from gradlight.stats import cpu, cpu_loops
from gradlight.stats.columns import BIN_SHIFT, BINS
from tests.reference import assert_summarizes, values_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 2.0**-16, 2.0**-120, 2.0**60, 3.0])
def test_a_long_tensor_has_exact_bins_whether_or_not_its_values_stay_in_the_window(dtype, scale):
    size = cpu_loops.PAIRED_FROM + 1001
    noise = torch.randn(size)
    spotted = noise * (noise.abs() > 0.5)  # with zeros of both signs
    spotted[[5000, 90_000, 200_000, -1]] = torch.tensor([1e-20, 6e4, math.nan, -math.inf])
    rising = noise.sign() * torch.logspace(-14, 4, size // 2 + 1).repeat(2)[:size]
    tensors = [t.to(dtype) for t in (noise, spotted, rising, rising.flip(0), noise[:99], noise * 1e4)]
    rows, _, bins = cpu.run(tensors, scale, True)
    for tensor, row, counts in zip(tensors, rows.tolist(), bins, strict=True):
        values = values_of(tensor)
        scaled = (values[np.isfinite(values) & (values != 0)] * scale).astype(np.float32)
        assert counts.tolist() == np.bincount(scaled.view(np.uint32) >> BIN_SHIFT, minlength=BINS).tolist()
        assert_summarizes(gl.Summary(*row), tensor.double() * scale)
