"""The report in a terminal, and from Python."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import gradlight as gl
from gradlight.events.gradients import blocks_of
from tests.ranks import on_ranks


@pytest.fixture
def run(tmp_path):
    """It forgets `zero_grad`, and ends before its second sampled step."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with gl.watch(model, optimizer, tmp_path) as run:
        for x in torch.randn(45, 8, 4):
            model(x).square().mean().backward()
            optimizer.step()
    return run


def test_it_begins_with_the_cause_the_line_and_the_remedy(run, capsys):
    (finding,) = gl.report(run).findings
    said = " ".join(capsys.readouterr().out.split())
    parts = "stale_gradient: ", f":{finding.line}: model(x).square().mean().backward()", finding.remedy, "Not checked"
    places = [said.index(part) for part in parts]
    assert places[0] == 0 and places == sorted(places)


def test_the_reasons_for_what_was_not_checked_come_when_asked_for(run, capsys):
    short, long = (gl.report(run, verbose=verbose, show=False) for verbose in (False, True))
    assert capsys.readouterr().out == "" and len(str(short).partition("Not checked")[2].splitlines()) <= 2
    assert all(kind in str(long) for kind in long.not_checked) and long.not_checked


def test_an_ignored_kind_is_left_out(run):
    assert "stale_gradient" not in [each.kind for each in gl.report(run, ignore=["stale_gradient"]).findings]


def test_a_stack_of_layers_inside_a_sequential_gets_a_row_for_each():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4)
    names = [name for name, _ in nn.Sequential(encoder, nn.Linear(8, 1)).named_parameters()]
    assert list(dict.fromkeys(blocks_of(names, ()).values())) == [*(f"0.layers.{at}" for at in range(4)), "1"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_batch_is_blamed_only_if_the_model_cannot_take_missing_values(tmp_path, value):
    def loop(folder, is_missing, clean):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        with gl.watch(model, optimizer, tmp_path / folder, guard=True) as run:
            for step, x in enumerate(torch.randn(45, 8, 4)):
                x[0, 0] = value if is_missing(step) else 0
                run.batch(x)
                optimizer.zero_grad()
                (model(clean(x)).square().mean() + torch.tensor(float(step != 42)).log()).backward()
                optimizer.step()
        return [each.evidence["origin"] for each in run.findings if each.kind == "nonfinite"]

    assert loop("once", lambda step: step == 42, lambda x: x) == ["input"]
    assert loop("always", lambda step: True, lambda x: x.nan_to_num(0, 0)) == ["forward"]


def test_a_page_stays_small_whatever_the_evidence(tmp_path):
    class Wordy(gl.Check):
        kind = "wordy"

        def judge(self, run):
            yield self.finding("x" * 3_000_000, "Say less.", counts={str(token): token for token in range(200_000)})

    model = nn.Linear(4, 1)
    with gl.watch(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path, checks=[Wordy()]) as run:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    page = gl.report(run, show=False).html()
    assert "wordy" in page and len(page) < 2_000_000


def _in_a_notebook(rank, folder):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance(user_ns={"torch": torch, "gl": gl, "folder": folder})
    shell.run_cell("model = torch.nn.Linear(4, 1); sgd = torch.optim.SGD(model.parameters())", store_history=True)
    loop = "with gl.watch(model, sgd, folder):\n for x in torch.randn(5, 4):\n  model(x).sum().backward(); sgd.step()"
    shell.run_cell(loop, store_history=True).raise_error()
    return str(gl.findings(folder)[0].place)


def test_a_finding_in_a_notebook_names_its_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    [place] = on_ranks(1, _in_a_notebook, tmp_path / "run", backend=None)
    assert place == "Cell In[2]:3: model(x).sum().backward(); sgd.step()"


def test_the_replay_that_a_finding_suggests_has_a_batch(tmp_path):
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters())
    with gl.watch(model, optimizer, tmp_path, guard=True) as run:
        for forward in (model[0], model):  # a call of a part shows no batch
            optimizer.zero_grad()
            (forward(torch.ones(4)).sum() * torch.nan).backward()
            optimizer.step()
    assert len(run.incidents) == 2 and str(run.incidents[1].path) in run.findings[0].remedy


@pytest.mark.slow
def test_watching_and_reporting_draw_none_of_pythons_random_numbers(tmp_path):
    code = """if True:
        import random, sys, torch, gradlight as gl
        model = torch.nn.Linear(4, 1)
        optimizer, state = torch.optim.SGD(model.parameters()), random.getstate()
        with gl.watch(model, optimizer, sys.argv[1]) as run:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        gl.report(run).html()
        assert random.getstate() == state
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
