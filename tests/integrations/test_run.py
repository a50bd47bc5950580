"""`gradlight run` on scripts that know nothing of it.

Most cases run in a forked process, which has torch already. The real command runs for what only it can show.
"""

import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gradlight as gl
from gradlight.cli.main import main
from tests.cli.program import ROOT, started, wait_for_steps
from tests.integrations.checks import diagnosis
from tests.needs import installed
from tests.ranks import as_under_torchrun, free_port

HEAD = """
import os, random, sys
import torch
from torch import nn

def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))

def train(model, optimizer, steps=6, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(5, 4)).square().mean()).backward()
        scaler.unscale_(optimizer)
        print("norm", float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        scaler.step(optimizer)
        scaler.update()

random.seed(0), torch.manual_seed(int(os.environ.get("RANK", 0)))
"""
LIGHTNING = """
import lightning.pytorch as pl

class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
    def training_step(self, batch, index):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(**options):
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, logger=False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=4, **{"devices": 1} | quiet | options)
    trainer.fit(Lit(), torch.utils.data.DataLoader(torch.randn(40, 4), 5))
"""


def write(folder, body, head=HEAD):
    (path := folder / "script.py").write_text(head + textwrap.dedent(body))
    return path


def _call(rank, folder, words):
    os.chdir(folder)
    sys.argv, out, err = ["gradlight", "run", *words], io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as done:
        main()
    return done.value.code, out.getvalue(), err.getvalue()


def run(folder, body, *flags, ranks=1):
    """The norms that rank 0 printed, and all that gradlight said."""
    words = ["--logdir=logs", "--every=1", *flags, write(folder, body).name]
    results = as_under_torchrun(ranks, _call, folder, words)
    assert [status for status, *_ in results] == [0] * ranks and not any(
        "gradlight:" in said for *_, said in results[1:]
    )
    _, out, said = results[0]
    return [float(line.split()[1]) for line in out.splitlines() if line.startswith("norm")], said


def assert_norms(folder, printed, first=0):
    steps, norms = gl.read(folder)["overview/grad_norm"]
    assert steps.tolist() == list(range(first, first + len(printed)))
    np.testing.assert_allclose(norms, printed, rtol=1e-5)


@pytest.mark.slow
def test_it_finds_the_scaler_guards_taps_and_prints_the_findings(tmp_path):
    body = """
        net = mlp()
        optimizer = torch.optim.Adam(net[0].parameters())
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            net.zero_grad()
            scaler.scale(net(torch.randn(5, 4) * (float("nan") if step == 4 else 1)).square().mean()).backward()
            scaler.unscale_(optimizer)
            print("norm", float(nn.utils.clip_grad_norm_(net[0].parameters(), 0.1)))
            scaler.step(optimizer), scaler.update()
    """
    norms, said = run(tmp_path, body, "--guard", "--taps", "1")
    assert f"watching net (Sequential) with Adam, a loss scaler. Logging to {tmp_path}/logs" in said
    assert "not_optimized: 3.weight" in said and "tap_norm/1" in gl.read(tmp_path / "logs")
    assert_norms(tmp_path / "logs", norms)
    namespace = {}
    exec(HEAD, namespace)
    (incident,) = (tmp_path / "logs/incidents").iterdir()
    report = gl.replay(incident, namespace["mlp"](), step=lambda model, batch: model(batch).square().mean())
    assert incident.name == "step_000004_nonfinite_loss" and report.origin.phase == "batch"


@pytest.mark.slow
def test_it_finds_what_was_made_before_a_freeze(tmp_path):
    body = """
        import gc
        def main():
            net = mlp()
            optimizer, scaler = torch.optim.Adam(net.parameters()), torch.amp.GradScaler("cpu")
            gc.freeze()
            young = []
            train(net, optimizer, scaler=scaler)
            assert any(each is young for each in gc.get_objects())
        main()
    """
    norms, said = run(tmp_path, body)
    assert "(Sequential) with Adam, a loss scaler" in said
    assert_norms(tmp_path / "logs", norms)


@pytest.mark.slow
@pytest.mark.parametrize(("then", "holder"), [("gc.collect()", "net.schedule"), ("mlp()", "schedule")])
def test_it_keeps_nothing_alive_that_the_script_has_dropped(tmp_path, then, holder):
    body = f"""
        import gc, weakref
        def fold():
            net = mlp()
            {holder} = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(net.parameters()), 9)
            for _ in range(3):
                train(net, {holder}.optimizer, 2)
                {then}
            return weakref.ref(net), weakref.ref({holder}.optimizer.state[net[0].weight]["exp_avg"])
        def short_lived():
            net, first = mlp(), torch.ones(3)
            seen, optimizer = weakref.ref(first), torch.optim.Adam(net.parameters())
            train(net, optimizer, 1)
            del first
            assert seen() is None
        finished = fold()
        {then}
        assert [each() for each in finished] == [None, None]
        short_lived()
    """
    norms, said = run(tmp_path, body, "--guard")
    assert "unwatched" not in said
    assert_norms(tmp_path / "logs", norms[:6])


@pytest.mark.slow
@pytest.mark.parametrize("lightning", [False, True])
def test_a_pattern_that_matches_nothing_does_not_end_the_script(tmp_path, lightning):
    body = LIGHTNING + "fit()" if lightning else "net = mlp(); train(net, torch.optim.Adam(net.parameters()))"
    _, said = run(tmp_path, body, "--taps=nowhere", "--guard")
    assert "goes on unwatched and UNGUARDED" in said and "nowhere" in said


@pytest.mark.slow
def test_the_guard_skips_a_bad_step_even_the_first(tmp_path):
    body = """
        net = mlp()
        optimizer = torch.optim.AdamW(net.parameters())
        for step in range(4):
            optimizer.zero_grad()
            before = net[0].weight.clone()
            (net(torch.randn(5, 4)) * (step % 2)).abs().sqrt().mean().backward()
            optimizer.step()
            assert torch.equal(before, net[0].weight) == (step % 2 == 0) and net[0].weight.isfinite().all()
    """
    _, said = run(tmp_path, body, "--guard")
    incidents = sorted(path.name for path in (tmp_path / "logs/incidents").iterdir())
    assert incidents == [f"step_00000{step}_nonfinite_gradient" for step in (0, 2)] and "\nnonfinite: " in said


@pytest.mark.slow
def test_the_scripts_log_and_the_models_that_it_exports_hold_nothing_of_gradlight(tmp_path):
    body = """
        import copy, logging, pickle
        logging.basicConfig(filename="own.log", level=logging.DEBUG, force=True)
        class Recurrent(nn.Module):  # torch pickles an RNN in a way of its own
            def __init__(self):
                super().__init__()
                self.rnn, self.head = nn.GRU(4, 4), mlp()
            def forward(self, x):
                return self.head(self.rnn(x)[0])
        model = Recurrent()
        optimizer = torch.optim.SGD(model.rnn.parameters(), 0.1)
        for step in range(3):
            train(model, optimizer, 1)
            assert b"gradlight" not in pickle.dumps(model)
            torch.jit.script(model), torch.jit.script(copy.deepcopy(model))
    """
    _, said = run(tmp_path, body, "--guard", "--taps=rnn", "--taps=head.0")
    assert "gradlight: not_optimized" in said and (tmp_path / "own.log").read_text() == ""
    assert gl.read(tmp_path / "logs")["tap_norm/head.0"][0].tolist() == [1, 2]


@pytest.mark.slow
def test_a_script_that_resumes_goes_on_from_its_optimizers_count(tmp_path):
    body = """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for p in model.parameters():
            optimizer.state[p] = {"step": torch.tensor(70.0), "exp_avg": p.detach() * 0, "exp_avg_sq": p.detach() * 0}
        train(model, optimizer)
    """
    assert_norms(tmp_path / "logs", run(tmp_path, body)[0], first=70)


@pytest.mark.slow
def test_a_step_with_a_closure_keeps_its_number(tmp_path):
    body = """
        model, data = nn.Linear(4, 2), torch.randn(5, 4)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        def closure():
            optimizer.zero_grad()
            (loss := model(data).square().mean()).backward()
            return loss
        for step in range(3):
            true = torch.autograd.grad(model(data).square().mean(), [model.weight, model.bias])
            print("norm", float(nn.utils.get_total_norm(true)))
            optimizer.step(closure)
    """
    assert_norms(tmp_path / "logs", run(tmp_path, body)[0][1:], first=1)


@pytest.mark.slow
def test_it_goes_on_unwatched_if_gradlight_cannot_be_imported(tmp_path):
    body = """
        sys.modules["gradlight.integrations.script.own_loop"] = None
        model = mlp()
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    """
    norms, said = run(tmp_path, body)
    assert len(norms) == 6 and said.count("gradlight:") == 1 and "unwatched: ModuleNotFoundError" in said


@pytest.mark.slow
def test_several_models_are_named_as_in_the_script(tmp_path):
    body = """
        maker, critic, frozen = nn.Linear(4, 4), mlp(), mlp()
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, maker)]
        for step in range(4):
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(maker(torch.randn(5, 4))).tanh().mean().backward()
                optimizer.step()
            print("norm", float(maker.bias.grad.norm()))
    """
    norms, said = run(tmp_path, body)
    assert "watching critic (Sequential), maker (Linear) with SGD, SGD." in said and "No findings" in said
    assert gl.read(tmp_path / "logs")["grad_norm/maker.bias"][1] == pytest.approx(norms)


@pytest.mark.slow
def test_a_new_optimizer_continues_the_run_and_a_new_model_begins_another(tmp_path):
    body = """
        for fold in range(2):
            model = mlp()
            for stage in range(2):
                train(model, torch.optim.SGD(model.parameters(), 0.1), 3, torch.amp.GradScaler("cpu"))
    """
    norms, said = run(tmp_path, body)
    assert_norms(tmp_path / "logs", norms[:6])
    assert_norms(tmp_path / "logs/run_2", norms[6:])
    assert said.count("watching") == 2


@pytest.mark.slow
def test_it_gives_up_on_a_new_optimizer_for_each_step(tmp_path):
    body = """
        def main(model):
            for step in range(14):
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                train(model, optimizer, 1)
        main(mlp())
    """
    norms, said = run(tmp_path, body, "--guard", "--taps=0")
    assert said.count("watching") == 1 and "every few steps" in said and "no_update:" not in said
    assert_norms(tmp_path / "logs", norms[:10])


@pytest.mark.slow
def test_a_loose_tensor_with_no_backward_is_found_at_its_first_step(tmp_path):
    body = """
        image = torch.randn(5, requires_grad=True)
        optimizer = torch.optim.Adam([image], 0.1)
        for step in range(4):
            (image.grad,) = torch.autograd.grad(image.square().sum(), image)
            print("norm", float(image.grad.norm()))
            optimizer.step()
    """
    norms, _ = run(tmp_path, body)
    assert_norms(tmp_path / "logs", norms[1:], first=1)
    assert "grad_norm/image" in gl.read(tmp_path / "logs")


@pytest.mark.slow
def test_it_says_if_nothing_stepped(tmp_path):
    body = "model = mlp()\noptimizer = torch.optim.SGD(model.parameters())\nmodel(torch.ones(4)).sum().backward()"
    assert "no optimizer ever stepped" in run(tmp_path, body)[1]


@pytest.mark.slow
def test_what_it_cannot_read_goes_on_unwatched(tmp_path):
    body = """
        model, scalers = mlp(), [torch.amp.GradScaler("cpu") for _ in range(2)]
        train(model, torch.optim.SGD(model.parameters()), 3, scalers[0])
    """
    norms, said = run(tmp_path, body, "--guard")
    assert len(norms) == 3 and "unwatched and UNGUARDED: it has 2 loss scalers" in said


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [False, True])
def test_a_script_that_uses_gradlight_is_not_logged_twice(tmp_path, trainer):
    body = """
import gradlight as gl
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with gl.watch(model, optimizer, "own"):
    train(model, optimizer)
"""
    own = "import gradlight as gl\nfit(callbacks=[gl.GradientMonitor()], logger=pl.loggers.TensorBoardLogger('own'))"
    _, said = run(tmp_path, LIGHTNING + own if trainer else body)
    assert "uses gradlight itself" in said and "No findings" in said and not (tmp_path / "logs").exists()
    assert "overview/grad_norm" in gl.read(tmp_path / "own")


@pytest.mark.slow
def test_a_lightning_trainer_gets_the_callbacks(tmp_path):
    _, said = run(tmp_path, LIGHTNING + "fit(accumulate_grad_batches=2)", "--taps=net.0", "--guard")
    assert "watching a Lightning Trainer" in said and "No findings" in said
    assert gl.read(tmp_path / "logs")["tap_norm/net.0"][0].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_strategy_that_is_refused_trains_on(tmp_path):
    body = """
from tests.integrations.sharded_loops import FSDPOnCPU, under_fsdp
class Flat(FSDPOnCPU):
    def _setup_model(self, model):
        return under_fsdp(model, use_orig_params=False)
fit(strategy=Flat(), devices=2)
"""
    _, said = run(tmp_path, LIGHTNING + body, "--guard", ranks=2)
    assert "unwatched and unguarded: FSDP 1" in said and not (tmp_path / "logs").exists()


@pytest.mark.exhaustive
def test_a_hugging_face_trainer_gets_the_callback(tmp_path):
    body = """
        from tests.integrations.test_transformers import language_model, trainer_of
        trainer = trainer_of(language_model(), "out", logging_steps=1)
        trainer.train()
        for entry in trainer.state.log_history[:-1]:
            print("norm", entry["grad_norm"])
    """
    norms, said = run(tmp_path, body)
    assert "watching LlamaForCausalLM under Trainer" in said
    assert_norms(tmp_path / "logs", norms, first=1)


@pytest.mark.exhaustive
def test_each_trial_of_a_search_has_its_own_folder(tmp_path):
    installed("optuna")
    body = """
        from tests.integrations.test_transformers import search
        for norm in search("out"):
            print("norm", norm)
    """
    first, second = run(tmp_path, body)[0]
    assert_norms(tmp_path / "logs/trial_0", [first], first=1)
    assert_norms(tmp_path / "logs/trial_1", [second], first=1)


WRAPPED = {
    "accelerate": """
        from accelerate import Accelerator
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(5, 4)).square().mean())
                if accelerator.sync_gradients:
                    print("norm", float(accelerator.clip_grad_norm_(model.parameters(), 0.1)))
                optimizer.step(), optimizer.zero_grad()
    """,
    "lightning": """
        from lightning.fabric import Fabric
        fabric, model = Fabric(accelerator="cpu", devices=2), mlp()
        fabric.launch()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        for step in range(3):
            fabric.backward(model(torch.randn(5, 4)).square().mean())
            print("norm", float(fabric.clip_gradients(model, optimizer, max_norm=0.1)))
            optimizer.step(), optimizer.zero_grad()
    """,
    "deepspeed": """
        from tests.integrations import test_sharding
        test_sharding.join_ranks(deepspeed=True)
        engine, _ = test_sharding.small_engine(2, gradient_clipping=0.1)
        for step in range(3):
            engine.backward(engine(torch.randn(5, 3)).square().mean())
            engine.step()
            print("norm", float(engine.get_global_grad_norm()))
    """,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", WRAPPED)
def test_a_loop_under_a_library_has_that_librarys_norm(tmp_path, library):
    installed(library)
    norms, _ = run(tmp_path, WRAPPED[library], "--guard", ranks=2)
    assert len(norms) == 3
    assert_norms(tmp_path / "logs", norms)


@pytest.mark.exhaustive
def test_ddp_under_compile_has_its_taps(tmp_path):
    body = """
        torch.distributed.init_process_group("gloo")
        model = torch.compile(nn.parallel.DistributedDataParallel(mlp()), backend="aot_eager")
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.distributed.destroy_process_group()
    """
    norms, _ = run(tmp_path, body, "--taps=0", ranks=2)
    assert_norms(tmp_path / "logs", norms)
    assert gl.read(tmp_path / "logs")["tap_norm/0"][0].tolist() == [1, 2, 3, 4, 5]
    assert "same_data" in diagnosis(tmp_path / "logs").checked


@pytest.mark.slow
def test_fsdp_is_found_and_a_layout_that_is_refused_trains_on(tmp_path):
    body = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        torch.distributed.init_process_group("gloo")
        for readable in (True, False):
            model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=readable)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(3):
                optimizer.zero_grad()
                model(torch.randn(5, 4)).square().mean().backward()
                print("norm", float(model.clip_grad_norm_(0.1)))
                optimizer.step()
    """
    norms, said = run(tmp_path, body, ranks=2)
    assert len(norms) == 6 and "goes on unwatched: FSDP 1" in said
    assert_norms(tmp_path / "logs", norms[:3])


@pytest.mark.slow
def test_a_probe_that_one_rank_trains_on_the_side_holds_up_nobody(tmp_path):
    body = """
        import gradlight.integrations.script.own_loop as own_loop
        own_loop.SECONDS_AT_BACKWARD = 0.1  # to keep the test short
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(mlp())
        train(model, optimizer := torch.optim.Adam(model.parameters()), 3)
        if torch.distributed.get_rank() == 0:
            side = torch.optim.SGD((probe := nn.Linear(4, 1)).parameters())
            probe(torch.ones(4)).backward()
            side.step()
        train(model, optimizer, 3)
    """
    assert_norms(tmp_path / "logs", run(tmp_path, body, "--guard", ranks=2)[0])


@pytest.mark.slow
def test_ranks_that_do_not_meet_in_backward_meet_at_the_first_step(tmp_path):
    body = """
        import gradlight.integrations.script.own_loop as own_loop
        own_loop.SECONDS_AT_BACKWARD = 0.1  # to keep the test short
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        stage = nn.Linear(4, 4 - rank)
        optimizer = torch.optim.SGD(stage.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            if rank:
                torch.distributed.recv(middle := torch.empty(4), 0)
                stage(middle.requires_grad_()).square().sum().backward()
                torch.distributed.send(middle.grad, 0)
            else:
                torch.distributed.send((middle := stage(torch.randn(4))).detach(), 1)
                torch.distributed.recv(grad := torch.empty(4), 1)
                middle.backward(grad)
                print("norm", float(grad.norm()))
            optimizer.step()
    """
    norms, _ = run(tmp_path, body, ranks=2)
    steps, found = gl.read(tmp_path / "logs")["grad_norm/stage0.bias"]
    assert steps.tolist() == [1, 2] and found == pytest.approx(norms[1:])


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "give the script"), (["python", "a.py"], "no file 'python'"), (["--every=0", __file__], "at least 1")],
)
def test_mistakes_are_named(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gradlight", "run", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def with_and_without(folder, *words):
    call = functools.partial(subprocess.run, cwd=folder, capture_output=True, text=True, timeout=200)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return [call([sys.executable, *before, *words], env=environment) for before in ([], ["-m", "gradlight", "run"])]


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('no')", "1 / 0", "signal.raise_signal(signal.SIGINT)"])
def test_the_script_starts_and_ends_as_under_python(tmp_path, ending):
    (tmp_path / "code").mkdir()
    body = f"""
        import os, signal, sys
        print(sys.argv, __name__, __file__, __spec__, sys.path[0], os.getcwd(), signal.getsignal(signal.SIGTERM))
        print(sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules)
        {ending}
    """
    write(tmp_path / "code", body, head="")
    plain, watched = with_and_without(tmp_path, "code/script.py", "--guard", "-h", "--", "a b")
    assert (plain.returncode, plain.stdout) == (watched.returncode, watched.stdout) and plain.stdout
    ours = watched.stderr.removesuffix(plain.stderr)  # a script that failed gets no advice
    assert ours == "" if plain.returncode else ours.count("\n") == 1 and "made no torch.optim optimizer" in ours


@pytest.mark.exhaustive
def test_the_real_command_changes_no_random_number_and_imports_no_lightning(tmp_path):
    body = """
        model = mlp()
        train(model, torch.optim.Adam(model.parameters()))
        print(model[0].weight.tolist(), random.random(), torch.rand(1))
        print({"lightning", "transformers"} & set(sys.modules))
    """
    plain, watched = with_and_without(tmp_path, write(tmp_path, body))
    assert plain.stdout == watched.stdout != "" and watched.returncode == 0
    assert "No findings" in watched.stderr and gl.findings(tmp_path / "gradlight_logs") == []


@pytest.mark.exhaustive
def test_the_ranks_that_lightning_starts_are_watched_too(tmp_path):
    script = write(tmp_path, LIGHTNING + "fit(devices=2)")
    with started("-m", "gradlight", "run", "--taps", "net.3", script, cwd=tmp_path) as process:
        assert process.wait(200) == 0, process.output()
        assert process.output().count("Logging to") == 1
    assert gl.read(tmp_path / "gradlight_logs")["tap_norm/net.3"][0].tolist() == [0]


@pytest.mark.exhaustive
def test_under_the_real_torchrun(tmp_path):
    body = """
        torch.distributed.init_process_group("gloo")
        sys.stdout = open(f"printed{torch.distributed.get_rank()}", "w", buffering=1)
        model = nn.parallel.DistributedDataParallel(mlp())
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
        torch.distributed.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with started(*torchrun, "-m", "gradlight", "run", "--guard", write(tmp_path, body), cwd=tmp_path) as process:
        assert process.wait(200) == 0, process.output()
        assert process.output().count("Logging to") == process.output().count("No findings") == 1
    assert_norms(tmp_path / "gradlight_logs", [float((tmp_path / "printed0").read_text().split()[1])])


@pytest.mark.exhaustive
def test_a_signal_in_the_middle_of_training_reaches_the_scripts_handler(tmp_path):
    body = """
        import signal, time
        received = []
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while not received:
            train(model, optimizer, 1)
            time.sleep(0.05)
        sys.exit(7)
    """
    words = ["-m", "gradlight", "run", "--logdir=logs", "--every=1", "--guard", write(tmp_path, body)]
    with started(*words, cwd=tmp_path) as process:
        wait_for_steps(tmp_path / "logs", process, 2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(100) == 7 and "Gradient norms in steps 0 to" in process.output(), process.output()
