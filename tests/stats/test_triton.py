"""What can be shown of the GPU kernel with no GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradlight as gl
from gradlight.stats import memory
from tests.needs import need


@pytest.fixture
def triton():
    need(importlib.util.find_spec("triton"), "Triton")
    return importlib.import_module("triton")


@pytest.mark.exhaustive
def test_the_shared_kernel_tests_pass_in_tritons_interpreter(triton):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--tb=short", Path(__file__).with_name("test_kernels.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-4000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("kind", "histogram"), [("float32", False), ("bfloat16", True), ("float16", False), ("float64", True)]
)
@pytest.mark.slow
def test_it_compiles(triton, capability, kind, histogram):
    from triton.backends.compiler import GPUTarget

    from gradlight.stats.cuda_program import BLOCK, WARPS, scan

    constants = {"KIND": kind, "HISTOGRAM": histogram, "BLOCK": BLOCK}
    signature = {"pieces": "*i64", "factor": "*fp64", "rows": "*fp64", "bins": "*i64"} | dict.fromkeys(
        constants, "constexpr"
    )
    source = triton.compiler.ASTSource(scan, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
    atomics = [line for line in compiled.asm["ptx"].splitlines() if "atom.global" in line or "red.global" in line]
    assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
    assert bool(atomics) == histogram and not any(".f32" in line or ".f64" in line for line in atomics)


def test_pieces_cover_a_tensor_past_2_to_the_31_values():
    size = 2**33 + 5
    table = memory.cut([2**40, size, 0, 64, 7, 1], 2**22, 2)
    assert table[:, 1].sum() == size + 7 and table[:, 1].max() == 2**22
    assert table[-2:].tolist() == [[2**40 + 2**34, 5, 0], [64, 7, 1]]


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 6e9, reason="needs a GPU with 6 GB")
def test_a_tensor_past_2_to_the_31_values_on_a_gpu():
    x = torch.ones(2**31 + 9, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    (summary,) = gl.summarize(x, histogram=True)
    assert (summary.count, summary.abs_max, summary.histogram.counts.max()) == (2**31 + 9, 3, 2**31 + 8)
