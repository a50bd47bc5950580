"""python -m benchmarks [NAME ...]. Each runs in a process of its own, as some peers patch torch."""

import subprocess
import sys

NAMES = (
    "kernels",
    "writing",
    "step",
    "host",
    "start",
    "send_recv",
    "pipeline",
    "scaling",
    "memory",
    "custom_op",
    "tab",
    "checkups",
    "zoo",
    "zoo.scripts",
    "experiments",
    "divergence",
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"there is no benchmark {unknown.pop()!r}. They are {', '.join(NAMES)}.")
sys.exit(max(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode for name in chosen))
