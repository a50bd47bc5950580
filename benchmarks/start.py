"""What a short script pays for being watched, and how much a long one's steps slow down while numba's kernel loads."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import interleaved, report

SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(100):
    x = torch.randn(64, 32)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
"""

LONG_RUN = """
import statistics, sys, threading, time
import torch
import gradlight as gl

torch.set_num_threads(1)
model, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(24))), torch.randn(64, 256)
phases, optimizer = {"before": [], "while it loads": [], "afterwards": []}, torch.optim.SGD(model.parameters(), 1e-3)
with gl.watch(model, optimizer, "long", guard=True, diagnose=False):
    while len(phases["afterwards"]) < 200:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        is_loading = any(thread.name == "gradlight-kernel" for thread in threading.enumerate())
        phase = "while it loads" if is_loading else "afterwards" if "numba" in sys.modules else "before"
        phases[phase].append(time.perf_counter() - start)
print("\\nA guarded step, as numba's kernel is loaded for the first time")
for phase, seconds in phases.items():
    usual, longest = statistics.median(seconds) * 1e3, max(seconds[phase == "before":]) * 1e3
    print(f"{phase}, for {sum(seconds):.0f} s: {usual:.0f} ms, and {longest:.0f} ms at most")
"""


def children_cpu_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(folder):
    def python(*arguments, **options):
        with tempfile.TemporaryDirectory() as cache:  # empty, as on a new machine
            environment = os.environ | {"NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, **options)

    Path(folder, "script.py").write_text(SCRIPT)
    variants = {"python": lambda: python("script.py")}
    variants["gradlight run"] = lambda: python("-m", "gradlight", "run", "script.py", capture_output=True)
    report("CPU time of a 100-step script, with its children", interleaved(variants, 7, clock=children_cpu_time))
    python("-c", LONG_RUN)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
