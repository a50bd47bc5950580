"""What can be shown of the GPU kernel with no GPU."""

import importlib.util
import os
import re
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


@pytest.mark.parametrize(
    ("capability", "kind", "histogram"),
    [
        (86, "float32", False),
        (90, "bfloat16", True),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [(80, "float16", False), (89, "float32", True), (80, "float64", True), (90, "float64", False)]
        ),
    ],
)
@pytest.mark.slow
def test_it_compiles_to_vector_loads_and_float32_loops_in_few_registers(triton, tmp_path, capability, kind, histogram):
    from triton.backends.compiler import GPUTarget

    from gradlight.stats.cuda_program import WARPS, scan

    constants = {"KIND": kind, "HISTOGRAM": histogram} | ({} if histogram else {"bins": None})
    signature = {"pieces": "*i64", "scales": "*fp64", "rows": "*fp64", "bins": "*i64"}
    source = triton.compiler.ASTSource(scan, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
    ptx = compiled.asm["ptx"]
    assert f"sm_{capability}" in ptx

    atomics = [line for line in ptx.splitlines() if "atom.global" in line or "red.global" in line]
    assert bool(atomics) == histogram and not any(".f32" in line or ".f64" in line for line in atomics)

    reading = innermost_loops(ptx)
    assert len(reading) == 2  # the plain read, and the careful one
    for loop in reading:
        assert set(re.findall(r"ld\.global\S*", loop)) in ({"ld.global.v4.b32"}, {"ld.global.v2.b64"})
        assert ".ftz" not in loop  # which would take a subnormal for zero
        assert (".f64" in loop) == (kind == "float64")

    (tmp_path / "scan.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "scan.cubin"], text=True
    )
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    assert registers <= (104 if histogram else 72)
    assert spilled <= 16  # bytes; ptxas may spill a register or two so that one more program fits a multiprocessor


def innermost_loops(ptx):
    """The text of each loop that holds no other. LLVM says in a comment which loop each block of code belongs to."""
    blocks = re.split(r"^(?=\$L__BB|// %bb)", ptx, flags=re.MULTILINE)
    headers = [re.match(r"\$L__(\w+)", block)[1] for block in blocks if "Inner Loop Header" in block]
    return ["".join(b for b in blocks if re.search(rf"^\$L__{header}:|Header={header}\b", b)) for header in headers]


def test_pieces_cover_a_tensor_past_2_to_the_31_values():
    size = 2**33 + 5
    table = memory.cut((size, 7), 2**22, 2)
    assert table[:, 1].sum() == size + 7 and table[:, 1].max() == 2**22
    assert table[-2:].tolist() == [[2**34, 5, 0], [0, 7, 1]]


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 6e9, reason="needs a GPU with 6 GB")
def test_a_tensor_past_2_to_the_31_values_on_a_gpu():
    x = torch.ones(2**31 + 9, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    (summary,) = gl.summarize(x, histogram=True)
    assert (summary.count, summary.abs_max, summary.histogram.counts.max()) == (2**31 + 9, 3, 2**31 + 8)
