"""Every framework against the one oracle, and every cell of the manual's table."""

import pytest

from tests.integrations import checks, loops
from tests.ranks import as_under_torchrun
from tests.training.harness import Setup

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|no_backward_sync|pin_memory)")
LOOPS = [loops.transformers, loops.fabric, loops.accelerate]
ALONE = [
    Setup(optimizer="fused", accumulate=2, clip="norm"),
    Setup("16-mixed", accumulate=2, clip="norm", checkpoint="reentrant"),
    Setup("16-mixed", "fused"),
    Setup("bf16-mixed", "adam", checkpoint="plain"),
]
DDP = [
    (None, Setup(replicas=2, accumulate=2, clip="norm")),
    (None, Setup("16-mixed", "adam", replicas=2, checkpoint="plain")),
]


def name(value):
    return getattr(value, "__name__", str(value))


@pytest.fixture(autouse=True)
def _leaves_accelerate_fresh():
    with loops.leaving_no_trace():
        yield


@pytest.mark.parametrize("setup", ALONE, ids=name)
@pytest.mark.parametrize("loop", LOOPS, ids=name)
def test_one_process_gives_the_oracles_numbers(loop, setup, tmp_path):
    checks.assert_as_the_oracle(loop, setup, tmp_path, [checks.train_twice(loop, setup, tmp_path)])


def _all_loops(rank, folder):
    return {loop: checks.columns(loop, DDP, folder / name(loop)) for loop in LOOPS}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, as_under_torchrun(2, _all_loops, folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("loop", LOOPS, ids=name)
def test_two_ranks_monitor_tap_diagnose_guard_and_replay(loop, trained):
    folder, results = trained
    checks.assert_columns(loop, DDP, folder / name(loop), [own[loop] for own in results])


@pytest.mark.parametrize("kind", ["GradientMonitor", "GradientGuard"])
def test_a_trainers_callback_under_fabric_says_what_to_use(kind, caplog):
    from lightning.fabric import Fabric

    import gradlight as gl

    job = loops.Job(Setup(), None)
    _, optimizer = Fabric(accelerator="cpu", callbacks=[getattr(gl, kind)()]).setup(job.model, job.optimizers()[0])
    optimizer.step()
    assert caplog.text.count(f"{kind} does nothing in Fabric") == 1 and "gl.watch(model" in caplog.text
