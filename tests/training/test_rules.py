import pytest
import torch

import gradlight as gl
from tests.ranks import on_ranks
from tests.training.harness import Net, Setup, loader, trainer, trainer_for, weights
from tests.training.helpers import Any, ones


def _clipped(rank, setup, folder):
    monitor, rules = gl.GradientMonitor(taps=["blocks.*"]), gl.GradientRules({"blocks.1": gl.rules.Clip(1e-3)})
    run = trainer_for(setup, folder, monitor, rules, max_steps=2)
    run.fit(Net(setup), loader(setup))
    return [monitor.latest[name].norm for name in ("blocks.1", "blocks.0", "blocks.0.body.0.weight")]


@pytest.mark.slow
def test_neither_the_layout_nor_a_loss_scale_changes_what_clip_does(tmp_path):
    before, after, weight = plain = _clipped(0, Setup(), tmp_path)
    assert before > 10 * after and after == pytest.approx(1e-3 * 12**0.5, rel=0.3)  # a tap shows the gradient before
    for setup in (Setup(replicas=3), Setup(stages=2, replicas=2, microbatches=3)):
        assert on_ranks(setup.stages * setup.replicas, _clipped, setup, tmp_path)[0] == pytest.approx(plain, rel=1e-4)
    # The first of these steps overflows, so the second has the gradient of the initial weights.
    assert _clipped(0, Setup("16-mixed"), tmp_path)[1:] == pytest.approx([after, weight], rel=0.3)


class Warmup:
    def __init__(self):
        self.state = gl.State(calls=0)

    def __call__(self, grad):
        self.state.calls += 1
        return grad * self.state.calls / 10


def test_rules_state_survives_a_resume_and_no_hook_outlives_fit(tmp_path):
    def fit(epochs, factor=None, **options):
        model, rules = Net(), gl.GradientRules({"blocks.0": Warmup(), "first": gl.rules.Reverse()})
        if factor:
            rules.rules["first"].factor = factor
        run = trainer(tmp_path, rules, max_epochs=epochs)
        run.fit(model, loader(), **options)
        run.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        torch.load(tmp_path / f"{epochs}.ckpt", weights_only=True)
        assert not any(module._forward_hooks for module in model.modules())
        return weights(model)

    fit(1, factor=0.5)
    torch.testing.assert_close(fit(2, ckpt_path=tmp_path / "1.ckpt"), fit(2, factor=0.5), rtol=0, atol=0)


def _own_state(rank, folder):
    model = Net()
    model.seen = gl.State(rank=torch.tensor(rank))
    run = trainer(folder, strategy="ddp", max_steps=2)
    run.fit(model, loader(Setup(replicas=2)))
    run.save_checkpoint(folder / "state.ckpt")
    return int(model.seen.rank)


def test_under_ddp_each_rank_has_its_own_state_and_rank_0s_is_saved(tmp_path):
    assert on_ranks(2, _own_state, tmp_path) == [0, 1]
    saved = torch.load(tmp_path / "state.ckpt", weights_only=True)["state_dict"]
    assert saved["seen._extra_state"]["values"] == {"rank": 0}


def test_a_pattern_that_matches_nothing():
    with pytest.raises(ValueError, match="the rules pattern 'blocks.9' matches nothing.*'blocks.1'"):
        trainer(None, gl.GradientRules({"blocks.9": gl.rules.Stop()})).fit(Net(), loader())


def test_a_rule_or_a_tap_on_a_module_that_is_never_called_says_so(caplog):
    model = Any(lambda m, x: m.attn(x, x, x)[0].sum(), attn=torch.nn.MultiheadAttention(2, 1))
    trainer(None, gl.GradientRules({"*.out_proj": gl.rules.Stop(), "attn": gl.rules.Scale(1)})).fit(model, ones(3))
    with gl.record(model, "*.out_proj"):
        model.training_step(torch.ones(1, 2), 0).backward()
    assert caplog.text.count("rule on attn.out_proj did nothing") == caplog.text.count("had no gradient") == 1
