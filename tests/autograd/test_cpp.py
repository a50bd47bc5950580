import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlight as gl
from tests.needs import need

COMPILER = shutil.which(os.environ.get("CXX", "c++"))


def in_python():
    torch.manual_seed(0)
    first, second = nn.Linear(4, 8), nn.Linear(8, 1)
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with gl.record() as seen:
            (gl.tap(second(gl.tap(first(x), "hidden").relu_()), "out") - y).square().mean().backward()
        optimizer.step()
        yield "hidden: abs_mean", pytest.approx(seen["hidden"].abs_mean, rel=1e-4)
        yield "out: norm", pytest.approx(seen["out"].norm, rel=1e-4)


@pytest.mark.exhaustive
def test_a_libtorch_program_sees_the_gradients_that_python_sees(tmp_path):
    need(COMPILER, "a C++ compiler")
    root = Path(torch.__file__).parent
    includes = [f"-I{gl.include_dir()}", f"-isystem{root}/include", f"-isystem{root}/include/torch/csrc/api/include"]
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    source, program = Path(__file__).with_name("train_with_tap.cpp"), tmp_path / "train"
    subprocess.run([COMPILER, "-std=c++20", "-Wall", source, *includes, *libraries, "-o", program], check=True)
    lines = subprocess.run([program], check=True, capture_output=True, text=True).stdout.splitlines()
    assert [(line.split("=")[0], float(line.split("=")[1])) for line in lines] == list(in_python())
