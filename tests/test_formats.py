"""What an earlier release stored goes on opening. The files in formats/ are never rewritten.

Each version's folder is a run of `python train.py experiment=incident`, with the overrides in its overrides.txt.
Version 2 changed only incidents, and guard/test_format.py opens those.
"""

import json
from pathlib import Path

import pytest
import torch

import gradlight as gl
from gradlight.checks.judging import diagnose
from gradlight.cli import diff
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.recipes.faulty import FragileLanguageModel, SometimesPadded
from tests.cli.program import forked
from tests.training.harness import trainer

VERSIONS = sorted(path.parent for path in Path(__file__).with_name("formats").glob("*/overrides.txt"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request):
    return request.param


def test_event_files(stored):
    curves = gl.read(stored, histograms=True)
    assert curves["overview/grad_norm"][0].tolist() == [0, 1, 2] and "grad_log2/head.weight" in curves
    gravest = diagnose(Gradients(Run(stored))).findings[0]
    assert (gravest.kind, gravest.steps) == ("nonfinite", [1]) and "gradlight replay" in gravest.message


def test_incidents(stored):
    (incident,) = (stored / "incidents").iterdir()
    assert "SqrtBackward0" in gl.replay(incident, FragileLanguageModel(width=2, depth=1, heads=1)).origin.op


def test_a_pickled_model_with_its_callbacks(tmp_path):
    model = torch.load(VERSIONS[0] / "model.pickle", weights_only=False)
    assert (model.state.seen, model.monitor.latest.step, model.guard.incidents[0].step) == ([1], 1, 1)
    assert model.monitor.latest["blocks.0"].count > 0 and model.monitor.findings == []
    run = trainer(tmp_path, model.monitor, model.guard, model.rules, max_steps=3, limit_val_batches=0)
    run.fit(model, SometimesPadded(2, batch_size=2, length=8))
    assert [incident.step for incident in model.guard.incidents] == [1, 2] and model.monitor.latest.step == 2


def test_checkpoints(stored, tmp_path):
    overrides = [
        *(stored / "overrides.txt").read_text().split(),
        f"ckpt_path={stored}/last.ckpt",
        "trainer.max_steps=4",
    ]
    status, output = forked("train", *overrides, f"hydra.run.dir={tmp_path}")
    assert status == 0, output
    status, output = forked("replay", *(stored / "incidents").iterdir(), "--run", tmp_path)
    assert status == 0 and "SqrtBackward0" in output, output
    callbacks = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["callbacks"]
    assert len(callbacks["GradientGuard"]["log_norms"][0][0]) == 3
    state = gl.State()
    state.load_state_dict(torch.load(stored / "state.pt", weights_only=True))
    assert (state.limit.tolist(), state.seen) == ([1.5], {"steps": [1, 2]})


RUNS = Path(__file__).with_name("formats") / "2/runs"  # with version 1 of check-ups, and what that release found


@pytest.mark.parametrize("run", ["program", "layers", "terms"])
def test_stored_checkups_give_the_findings_that_they_gave(run):
    expected = json.loads((RUNS / "findings.json").read_text())[run]
    found = {finding.kind: finding for finding in gl.findings(RUNS / run)}
    for each in expected:
        now = {key: getattr(found[each["kind"]], key) for key in each}
        assert now | {"evidence": {name: now["evidence"][name] for name in each["evidence"]}} == each
    assert expected and list(found) == [each["kind"] for each in expected]


def test_stored_fingerprints_and_terms(capsys):
    assert diff.main([str(RUNS / "program"), str(RUNS / "layers")]) == 1 and "step 0" in capsys.readouterr().out
    assert len(gl.read(RUNS / "terms")["term_share/label"][0]) > 10


def test_pickled_callbacks_a_strategy_and_a_model_that_was_being_watched(tmp_path):
    stored = torch.load(RUNS.with_name("objects.pickle"), weights_only=False)
    assert [finding.kind for finding in stored["monitor"].findings] == ["not_optimized", "double_activation"]
    assert stored["monitor"].latest["blocks.0"].count > 0 and stored["strategy"].stages == 2
    with gl.record(stored["watched"]) as recording:
        stored["watched"](torch.ones(2)).sum().backward()
    assert list(recording) == ["middle"]

    run = trainer(tmp_path, stored["monitor"], stored["guard"], max_steps=2, limit_val_batches=0)
    run.fit(FragileLanguageModel(width=2, depth=1, heads=1), SometimesPadded(9, batch_size=2, length=8))
    assert stored["monitor"].latest.step == 1
