"""`TransformersCallback` among the habits of a Trainer's users. test_frameworks.py holds it against the oracle."""

import math
import subprocess
import sys
import threading

import pytest
import torch
import transformers

import gradlight as gl
from tests.integrations import checks, loops
from tests.needs import installed, pretrained
from tests.training.harness import Setup

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|pin_memory)")


@pytest.fixture(autouse=True)
def _leaves_accelerate_fresh():
    with loops.leaving_no_trace():
        yield


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **sizes))


class RootOfZero(torch.nn.Module):
    def forward(self, x):
        return x + (x * 0).sqrt()


def trainer_of(model, folder, *callbacks, **options):
    tokens = torch.randint(32, (20, 8), generator=torch.Generator().manual_seed(1))
    chosen = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    chosen |= {"max_steps": 8, "logging_steps": 3, "max_grad_norm": 0.01}
    data = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = loops.arguments(folder, **chosen | options)
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))


def assert_as_the_trainer_logged(trainer, first=(1,)):
    logged = {entry["step"]: entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry}
    steps, norms = gl.read(f"{trainer.args.output_dir}/gradlight")["overview/grad_norm"]
    assert logged and steps.tolist() == sorted({*first, *logged})
    assert {step: norms[steps == step][0] for step in logged} == pytest.approx(logged, rel=1e-4)


def test_adapters_under_checkpointing_have_the_trainers_norm_at_its_steps(tmp_path):
    import peft

    weights, callback = [], gl.TransformersCallback(guard=True, taps="*.layers.*")
    for callbacks in ([], [callback]):
        model = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        trainer = trainer_of(model, tmp_path, *callbacks, gradient_checkpointing=True, max_grad_norm=1e-4)
        trainer.train()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_as_the_trainer_logged(trainer)
    latest = callback.latest
    assert list(latest.params) == [name for name, p in model.named_parameters() if p.requires_grad]
    assert math.hypot(*(each.norm for each in latest.params.values())) == pytest.approx(latest.grad_norm)
    assert latest.scalars["overview/grad_norm_clipped"] == pytest.approx(1e-4, rel=0.01) != latest.grad_norm
    assert len(latest.taps) == 2 and {each.kind for each in callback.findings} <= {"always_clipped"}


def test_a_resumed_run_replaces_the_points_after_its_checkpoint(tmp_path):
    callback = gl.TransformersCallback()
    trainer_of(language_model(), tmp_path, callback, save_strategy="steps", save_steps=4).train()
    trainer = trainer_of(language_model(), tmp_path, callback, max_steps=10, max_grad_norm=1.0)
    trainer.train(resume_from_checkpoint=f"{tmp_path}/checkpoint-4")
    assert_as_the_trainer_logged(trainer, first=(1, 5))
    assert checks.diagnosis(tmp_path / "gradlight").checked


def test_a_stop_saves_the_last_good_weights_and_the_logged_call_replays(tmp_path, caplog):
    def spoil(batches):
        batches[3][1][0, 0] = 0
        return batches

    job = loops.Job(Setup(accumulate=2), tmp_path, {"guard": {"on_nonfinite": "stop"}}, checks.root_of_a_product, spoil)
    job.model.head.weight = torch.nn.Parameter(torch.eye(8))  # the Trainer cannot save tied weights
    trainer, callback = loops.trainer_for(job, save_strategy="steps")
    assert trainer.train().global_step == 2 and "stopped the run at step 2" in callback.stop_reason
    assert f"{tmp_path}/checkpoint-2" in caplog.text and (tmp_path / "checkpoint-2").is_dir()
    call = caplog.text.partition("To find its origin: ")[2].splitlines()[0]
    origin = eval(call, {"gl": gl, "model": job.model, "trainer": trainer}).origin
    assert origin.batch == 1 and "SqrtBackward" in origin.op


def test_a_language_models_step_replays_under_autocast_and_checkpointing(tmp_path):
    model, callback = language_model(), gl.TransformersCallback(guard=True)
    model.model.layers[1].mlp.act_fn = RootOfZero()
    trainer = trainer_of(model, tmp_path, callback, max_steps=1, bf16=True, gradient_checkpointing=True)
    trainer.train()
    origin = gl.replay(callback.incidents[0].path, model, step=trainer.compute_loss).origin
    assert origin.module == "model.layers.1.mlp.act_fn" and "SqrtBackward" in origin.op


def test_weights_that_are_not_finite_get_no_checkpoint(tmp_path):
    class Ruin(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.lm_head.weight.data[0, 0] = math.nan

    callback = gl.TransformersCallback(guard=True)
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer_of(language_model(), tmp_path, Ruin(), callback, **options).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert "weights are not finite" in callback.stop_reason


def test_an_exception_is_recorded_and_leaves_nothing_behind(tmp_path):
    job = loops.Job(Setup(), tmp_path, {"guard": True}, edit=lambda all: [all[0], (all[1][0][..., :3], all[1][1])])
    trainer, callback = loops.trainer_for(job)
    threads, backward = set(threading.enumerate()), torch.autograd.backward
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.train()
    assert [(each.step, each.kind) for each in callback.incidents] == [(2, "exception")] and callback.latest.step == 1
    assert torch.autograd.backward is backward and "training_step" not in vars(trainer)
    assert not any("gradlight" in thread.name for thread in set(threading.enumerate()) - threads)


def test_mistakes_are_named_at_once():
    with pytest.raises(TypeError, match="gl.TransformersCallback has no option 'every'"):
        gl.TransformersCallback(every=3)
    with pytest.raises(RuntimeError, match="works under a transformers.Trainer"):
        gl.TransformersCallback().on_train_begin(None, None, None)


@pytest.mark.exhaustive
def test_without_transformers_it_gives_the_install_command():
    code = "import sys; sys.modules['transformers'] = None; import gradlight as gl; gl.TransformersCallback()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert "Run: pip install transformers" in done.stderr.splitlines()[-1]


def test_an_optimizer_that_steps_in_backward_is_refused(tmp_path):
    trainer = trainer_of(language_model(), tmp_path, gl.TransformersCallback())
    trainer.optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer({})
    with pytest.raises(ValueError, match="LayerWiseDummyOptimizer updates the weights in backward"):
        trainer.train()


def search(folder, *callbacks):
    """Two trials. Returns the norm of each one's first update, as the Trainer logged it."""
    norms = []

    class Note(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            norms.extend([logs["grad_norm"]] if "grad_norm" in logs else [])

    trainer = trainer_of(language_model(), folder, *callbacks, Note(), max_steps=1, logging_steps=1)
    trainer.model_init, trainer.eval_dataset = language_model, trainer.train_dataset
    trainer.hyperparameter_search(lambda trial: {"gradient_accumulation_steps": 1 + trial.number}, n_trials=2)
    return norms


@pytest.mark.exhaustive
def test_each_trial_of_a_search_has_its_own_folder(tmp_path):
    installed("optuna")
    norms = search(tmp_path, gl.TransformersCallback())
    found = [gl.read(tmp_path / f"gradlight/trial_{trial}")["overview/grad_norm"][1].item() for trial in range(2)]
    assert found == pytest.approx(norms, rel=1e-4) and norms[0] != norms[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("adapters", [False, True])
def test_a_pretrained_model_under_a_subclass_of_the_trainer(tmp_path, adapters):
    installed("trl"), installed("datasets")
    import datasets
    import peft
    import trl

    texts = datasets.Dataset.from_dict({"text": [f"{n} and {n} make {2 * n}." for n in range(16)]})
    options = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **options)
    callback = gl.TransformersCallback(guard=True, taps="*transformer.h.*")
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM") if adapters else None
    model = pretrained("distilbert/distilgpt2")
    trainer = trl.SFTTrainer(model, config, train_dataset=texts, callbacks=[callback], peft_config=lora)
    trainer.train()
    assert_as_the_trainer_logged(trainer)
    assert list(callback.latest.params) == [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    assert len(callback.latest.taps) == 6 and callback.findings == callback.incidents == []
