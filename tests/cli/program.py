"""Runs the program: forked, which is quick, or as the real command, for what only that can show."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gradlight as gl
from gradlight.cli.main import main
from tests.ranks import as_under_torchrun

ROOT = Path(__file__).parents[2]
TINY = ["model.width=16", "model.heads=2", "model.depth=2", "data.length=16", "data.batch_size=4", "data.val_samples=6"]
TINY += ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "trainer.log_every_n_steps=1"]


def _call(rank, arguments, environments):
    os.environ.update(environments[rank])
    sys.argv, output = ["gradlight", *(word.replace("{rank}", str(rank)) for word in arguments)], io.StringIO()
    if "SLURM_PROCID" in os.environ:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            os.environ.pop(name, None)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), mock.patch("os._exit", sys.exit):
        try:
            main()
        except SystemExit as done:
            return done.code, output.getvalue()


def called(*arguments):
    """As `forked`, for a process that is forked already."""
    return _call(0, list(map(str, arguments)), [{}])


def forked(*arguments, ranks=1, environments=None):
    """(exit status, output) of `gradlight ARGUMENTS`. Several ranks give the worst status and all their output."""
    results = as_under_torchrun(ranks, _call, list(map(str, arguments)), environments or [{}] * ranks)
    return max(status for status, _ in results), "".join(output for _, output in results)


def words(folder, overrides, ranks):
    layout = ["trainer=ddp_sim", f"trainer.devices={ranks}"] * (ranks > 1)
    return ["train", f"hydra.run.dir={folder}", *layout, *TINY, *overrides]


def train(folder, *overrides, ranks=1, status=0):
    ended, output = forked(*words(folder, overrides, ranks), ranks=ranks)
    assert ended == status and "Traceback" not in output, output
    return output


def _call_in_child(rank, arguments):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(100)
            os._exit(_call(rank, arguments, {rank: {}})[0])
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def train_until_killed(folder, *overrides, ranks=1):
    """Each rank's exit status, which is negative if a signal killed it."""
    return as_under_torchrun(ranks, _call_in_child, words(folder, overrides, ranks))


def assert_same_curves(one, other, rtol, prefixes=("train/loss", "val/loss", "grad_", "tap_", "overview/")):
    one, other = ({t: c for t, c in gl.read(folder).items() if t.startswith(prefixes)} for folder in (one, other))
    assert one.keys() == other.keys() and "train/loss" in one
    for tag in one:
        np.testing.assert_allclose(other[tag], one[tag], rtol=rtol, atol=1e-9 * bool(rtol), err_msg=tag)


def last_checkpoint(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)


@contextlib.contextmanager
def started(*arguments, cwd, **environment):
    """A process in a group of its own, with its output in a file. None of that group outlives the block."""
    with open(cwd / f"output-{time.monotonic_ns()}.txt", "w+") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        process.output = lambda: Path(log.name).read_text()
        try:
            yield process
        finally:
            process.terminate()  # torchrun's ranks have groups of their own, and it passes this on
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


def wait_for_steps(folder, process, count):
    deadline = time.monotonic() + 150
    while True:
        with contextlib.suppress(FileNotFoundError, KeyError):
            if len(gl.read(folder)["overview/grad_norm"][0]) >= count:
                return
        assert process.poll() is None and time.monotonic() < deadline, process.output()
        time.sleep(0.1)


def alive_in_group(process):
    """The ids of its ranks that are still running, in the order they were started."""
    rows = [line.split() for line in subprocess.check_output(["ps", "-eo", "pid,pgid,stat"], text=True).splitlines()]
    return sorted(
        int(pid) for pid, group, state in rows[1:] if int(group) == process.pid != int(pid) and state[0] != "Z"
    )
