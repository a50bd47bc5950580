"""`gradlight selftest` passes on sound code, fails on planted faults, and always leaves a table."""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import re
import signal
import time

import pytest
import torch

from gradlight.cli import selftest
from gradlight.selftest import kernels, plan, supervisor
from gradlight.selftest.check import Check, Failed
from gradlight.stats import cpu, portable
from gradlight.stats import kernels as serving
from gradlight.stats.columns import STD
from tests.cli.program import ROOT, forked, started
from tests.ranks import as_under_torchrun

CPU = torch.device("cpu")
RANK_CHECKS = ["send and recv", "pipeline", "monitor and guard"]


def _selftest(rank, plant, arguments):
    """The worker is forked, so it starts at once and has what `plant` has changed."""
    supervisor.CONTEXT = multiprocessing.get_context("fork")
    plant(rank)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = selftest.main(["--device", "cpu", *arguments])
        except KeyboardInterrupt:
            status = 130
    return status, output.getvalue()


def run(plant, *arguments, ranks=1):
    """Every rank's exit status, and what they printed."""
    statuses, outputs = zip(*as_under_torchrun(ranks, _selftest, plant, arguments), strict=True)
    return list(statuses), "".join(outputs)


def row(output, name):
    return "\n".join(" ".join(line.split()) for line in output.splitlines() if line.startswith(name))


def only(names, rank=None):
    everything = plan.checks
    plan.checks = lambda *given: [check for check in everything(*given) if check.name in names]


def instead(**checks):
    plan.checks = lambda *_: [Check(name, "cpu", function) for name, function in checks.items()]


def _wrong_kernel(rank):
    def wrong(*arguments):
        partial = sound(*arguments)
        partial.rows[:, STD] *= 1.0001
        return partial

    sound, cpu.run = cpu.run, functools.wraps(cpu.run)(wrong)
    serving.fast_kernel.cache_clear()
    serving.best_kernel(CPU, torch.float32)  # or the worker that follows a failure would start on the portable one
    only(["kernel float32", "train 32-true"])


@pytest.mark.slow
def test_a_wrong_kernel_fails():
    statuses, output = run(_wrong_kernel)
    assert statuses == [1] and output.endswith("0 passed, 0 skipped, 2 failed\n")
    assert re.search("FAILED .* the numba kernel is wrong on ordinary values: std is", row(output, "kernel float32"))
    assert "overview/grad_norm is" in row(output, "train 32-true")
    assert row(output, "torch") == f"torch {torch.__version__}"


def test_a_fast_kernel_that_is_installed_and_refused_fails(monkeypatch):
    def refusing(device, dtype):
        serving.log.warning("gradlight: it disagrees with the portable kernel")
        return portable.run

    monkeypatch.setattr(kernels, "best_kernel", refusing)
    with pytest.raises(Failed, match="^it disagrees"):
        kernels.check(CPU, torch.float32)


def _mishaps(rank):
    instead(
        hangs=lambda: time.sleep(600),
        crashes=lambda: os.kill(os.getpid(), signal.SIGKILL),
        raises=lambda: {}["\x1b[2J"],
        fine=lambda: "still here",
    )


@pytest.mark.slow
def test_a_check_that_hangs_crashes_or_raises_costs_only_its_own_row():
    statuses, output = run(_mishaps, "--deadline", "2")
    assert statuses == [1] and output.endswith("1 passed, 0 skipped, 3 failed\n")
    assert "did not finish in 2 s" in row(output, "hangs") and "its process died: Killed" in row(output, "crashes")
    assert "KeyError" in row(output, "raises") and "\x1b" not in output and "still here" in row(output, "fine")


def _terminated(rank):
    instead(first=lambda: "done", second=lambda: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(600)), third=str)


def test_an_interrupted_run_leaves_its_table():
    statuses, output = run(_terminated)
    assert statuses == [130] and "passed" in row(output, "first") and "interrupted" in row(output, "second")


def _rank_1_dies_in_the_first_check(rank):
    from gradlight.selftest import ranks

    if rank == 1:
        ranks.CHECKS["send and recv"] = lambda *_: os._exit(3)
    only(RANK_CHECKS)


@pytest.mark.slow
def test_the_ranks_go_on_after_one_dies_and_all_exit_with_1():
    statuses, output = run(_rank_1_dies_in_the_first_check, "--json", "--deadline", "60", ranks=2)
    report = json.loads(output)
    assert statuses == [1, 1] and not report["ok"] and report["machine"]["ranks"] == "2 over gloo, 2 a node"
    assert [(check["name"], check["status"]) for check in report["checks"]] == list(
        zip(RANK_CHECKS, ["failed", "passed", "passed"], strict=True)
    )
    assert report["checks"][0]["ranks"][1]["detail"] == "its process died: exit status 3"


def _more_ranks_than_gpus(rank):
    torch.cuda.device_count = lambda: 1


def test_ranks_that_cannot_start_say_why():
    statuses, output = run(_more_ranks_than_gpus, "--device", "cuda", ranks=2)
    assert statuses == [1, 1] and "a GPU for each of this node's 2 ranks, and it has 1" in row(output, "start")


@pytest.mark.parametrize("deadline", ["0", "nan", "soon"])
def test_a_bad_deadline_is_refused(deadline):
    status, output = forked("selftest", "--deadline", deadline)
    assert status == 2 and f"must be a positive number of seconds, but is '{deadline}'" in output


@pytest.mark.slow
def test_the_training_checks_pass():
    names = ["train 32-true", "train 16-mixed", "train bf16-true", "replay a NaN"]
    statuses, output = run(functools.partial(only, names))
    assert statuses == [0] and output.endswith("4 passed, 0 skipped, 0 failed\n"), output


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [3, 4])
def test_the_rank_checks_pass_with_more_stages_and_with_replicas(ranks):
    statuses, output = run(functools.partial(only, RANK_CHECKS), ranks=ranks)
    assert statuses == [0] * ranks and output.endswith("3 passed, 0 skipped, 0 failed\n"), output


@pytest.mark.exhaustive
def test_it_passes_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    with started(*torchrun, "-m", "gradlight", "selftest", "--device", "cpu", cwd=tmp_path) as process:
        assert process.wait(350) == 0 and "13 passed, 0 skipped, 0 failed" in process.output(), process.output()


def fails_until_restarted():
    """One rank's script."""

    def plant(rank):
        from gradlight.selftest import ranks

        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            ranks.CHECKS["monitor and guard"] = lambda *_: 1 / 0
        only(["send and recv", "monitor and guard"])

    status, output = _selftest(int(os.environ["RANK"]), plant, ["--deadline", "30"])
    print(output, flush=True)
    raise SystemExit(status)


@pytest.mark.exhaustive
def test_after_a_restart_by_torchrun_it_reads_nothing_of_the_earlier_attempt(tmp_path):
    (tmp_path / "rank.py").write_text(f"import {__name__} as test; test.fails_until_restarted()")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    with started(*torchrun, "--max-restarts", 1, "rank.py", cwd=tmp_path, PYTHONPATH=str(ROOT)) as process:
        assert process.wait(350) == 0, process.output()
        assert re.findall(r"(\d) passed, 0 skipped", process.output()) == ["1", "2"]
