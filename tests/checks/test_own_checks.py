"""`gl.Check`: a user's own kinds of finding, and findings as events."""

import itertools
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradlight as gl
from gradlight.cli import report
from tests.board.test_answers import asker, floats
from tests.checks.test_checkups import labelled, network, printed, train
from tests.ranks import on_ranks
from tests.training.harness import trainer
from tests.training.helpers import Any


class RawPrices(gl.Check):
    """When it is reported, what to do, and its limits."""

    kind = "raw_prices"

    def on_call(self, step, call):
        if call.function is F.mse_loss:
            step.record("largest_target", call.args[1].abs().max(), at=call)

    def judge(self, run):
        if (seen := run.last("largest_target")) and seen.value > 1e3:
            yield self.finding("The targets are prices in dollars.", "Standardise them.", seen)


def prices(model, x, dollars=5e3):
    return F.mse_loss(model(x)[:, 0], torch.full((len(x),), dollars))


def test_a_users_finding_shows_everywhere_also_without_its_code(tmp_path, caplog):
    monitor, module = (
        gl.GradientMonitor(checks=[RawPrices()]),
        Any(lambda m, b: 1e-4 * prices(m.net, b[0]), net=network()),
    )
    trainer(tmp_path, monitor).fit(module, DataLoader(labelled(4), None))
    (finding,) = monitor.findings
    place = f"{__file__}:{prices.__code__.co_firstlineno + 1}: return F.mse_loss("
    assert (finding.kind, finding.evidence, finding.steps) == ("raw_prices", {"largest_target": 5e3}, [3])
    assert finding.message == "The targets are prices in dollars. Standardise them."
    assert caplog.text.count(f"raw_prices: {finding.message}\n  {place}") == 1 and gl.findings(tmp_path) == [finding]

    code = "import sys; from gradlight.cli import report; report.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert said.startswith(f"raw_prices: The targets are prices in dollars.\n  {place}") and "Standardise them." in said

    ask = asker(tmp_path)
    (card,) = ask("overview")["findings"]
    shown = {key: card["place"][key] for key in ("view", "statistic", "step")}
    row = ask("layer", name=card["place"]["layer"], **shown)
    assert card["line"] == finding.line and floats(row["statistics"]["largest_target"]["values"]) == [5e3]


def test_a_users_kind_is_checked_ignored_or_hidden_like_any_other(tmp_path, capsys):
    options = {"steps": 4, "checks": [RawPrices()]}
    train(tmp_path / "healthy", loss=lambda m, x, y: prices(m, x, 1.0), **options)
    train(tmp_path / "broken", loss=lambda m, x, y: prices(m, x), **options)
    train(tmp_path / "ignored", loss=lambda m, x, y: prices(m, x), ignore="raw_prices", **options)
    train(tmp_path / "compiled", loss=torch.compile(lambda m, x, y: prices(m, x), backend="eager"), **options)
    assert "raw_prices" in printed(capsys, tmp_path / "healthy")[1]["checked"]
    for arguments in ([tmp_path / "ignored"], [tmp_path / "broken", "--ignore=raw_prices"]):
        _, content = printed(capsys, *arguments)
        assert (content["findings"], content["not_checked"]["raw_prices"]) == ([], "it is turned off")
    assert "torch.compile hides" in printed(capsys, tmp_path / "compiled")[1]["not_checked"]["raw_prices"]


def _on_a_rank(rank, folder):
    model = DistributedDataParallel(network())
    run, _ = train(folder, model, 3, loss=lambda m, x, y: prices(m, x, 1 + 5e3 * rank), seed=rank, checks=[RawPrices()])
    return [finding.evidence for finding in run.findings if finding.kind == "raw_prices"]


@pytest.mark.slow
def test_the_largest_value_of_any_rank_is_kept(tmp_path):
    assert on_ranks(2, _on_a_rank, tmp_path) == [[{"largest_target": 5001}]] * 2


@pytest.mark.parametrize("hook", ["on_call", "on_step", "on_merged", "judge"])
def test_an_exception_switches_off_that_check_alone(tmp_path, caplog, monkeypatch, capsys, hook):
    monkeypatch.setenv("GRADLIGHT_STRICT", "0")
    broken = type("Broken", (RawPrices,), {"kind": "broken", hook: lambda *_: 1 / 0})
    run, _ = train(tmp_path, steps=5, zero=False, loss=lambda m, x, y: prices(m, x), checks=[broken(), RawPrices()])
    _, content = printed(capsys, tmp_path)
    assert [finding.kind for finding in run.findings] == ["stale_gradient", "raw_prices"]
    assert "ZeroDivisionError" in content["not_checked"]["broken"] and "broken" not in content["checked"]
    assert caplog.text.count("the check broken failed and is switched off") == 1


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        (RawPrices, "takes an instance"),
        (["raw_prices"], "instances of gl.Check"),
        ([gl.Check()], "must be one word"),
        ([RawPrices(), RawPrices()], "already in use"),
        ([type("Own", (RawPrices,), {"kind": "dead"})()], "already in use"),
        ([type("Own", (gl.Check,), {"kind": "own"})()], "needs a judge"),
        ([type("Own", (RawPrices,), {"explains": "dead"})()], "must be a list of kinds"),
        ([type("Own", (RawPrices,), {"calls": [F.mse_loss]})()], "a list of names"),
        ([type("Own", (RawPrices,), {"order": None})()], "must be a number"),
    ],
)
def test_a_check_that_cannot_work_is_refused_at_once(checks, message):
    with pytest.raises(ValueError, match=message):
        gl.GradientMonitor(checks=checks)


def test_a_finding_that_proves_wrong_is_withdrawn_aloud(tmp_path, caplog, capsys):
    dollars = iter([5e3] * 3 + [1.0] * 9)
    run, seen = train(tmp_path, steps=12, loss=lambda m, x, y: prices(m, x, next(dollars)), checks=[RawPrices()])
    said = "raw_prices is withdrawn, as the run no longer shows it."
    assert seen["raw_prices"] == 0 and run.findings == gl.findings(tmp_path) == [] and caplog.text.count(said) == 1
    assert [each["kind"] for each in printed(capsys, tmp_path)[1]["withdrawn"]] == ["raw_prices"]
    report.main([str(tmp_path)])
    assert said in capsys.readouterr().out


@pytest.mark.slow
def test_a_fact_from_the_middle_of_a_long_run_stays(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("gradlight.monitor.cadence._LEAST_CHECKUP_INTERVAL", 2)
    monkeypatch.setattr("gradlight.monitor.live.EAGER_UPDATES", 0)
    each = lambda model, step: model.train(not 60 < step < 66)  # noqa: E731
    run, _ = train(tmp_path, steps=260, each=each, histogram_every_n_steps=2)
    assert [(finding.kind, finding.steps) for finding in run.findings] == [("eval_mode", [61, 65])]
    assert gl.findings(tmp_path) == run.findings and caplog.text.count("gradlight: ") == 1


def test_a_resume_keeps_the_findings_of_the_steps_before_it_only(tmp_path):
    dollars = iter([1.0] * 5 + [5e3] * 3)
    train(tmp_path, steps=8, loss=lambda m, x, y: prices(m, x, next(dollars)), checks=[RawPrices()])
    run, _ = train(tmp_path, steps=2, step=8)
    assert [finding.kind for finding in run.findings] == ["raw_prices"] and gl.findings(tmp_path) == run.findings
    train(tmp_path, steps=2, step=4)
    assert gl.findings(tmp_path) == []


@pytest.mark.parametrize(("rate", "other"), [(0.0, "no_update"), (1e-7, "slow_updates")])
def test_a_cause_hides_nothing_in_other_layers(tmp_path, rate, other):
    def make(model):
        return torch.optim.Adam([*model[:5].parameters(), model[5].weight], rate and 1e-6)

    run, _ = train(tmp_path, steps=120, make=make)
    assert [finding.kind for finding in run.findings] == ["not_optimized", other]
    assert run.findings[0].layers == ["5.bias"] and run.findings[0].code.startswith("return torch.optim.Adam(")


def test_a_cause_hides_its_consequences_in_its_own_layers(tmp_path):
    class Frozen(gl.Check):
        kind, explains = "frozen_on_purpose", ("no_update",)

        def judge(self, run):
            yield self.finding("The body is held still.", "Release it later.", layers=["0"])

    def make(model, held):
        groups = [{"params": model[at].parameters(), "lr": 0 if at in held else 3e-3} for at in (0, 3, 5)]
        return torch.optim.Adam(groups)

    for held, kinds in (((0,), ["frozen_on_purpose"]), ((0, 3), ["frozen_on_purpose", "no_update"])):
        train(folder := tmp_path / str(len(held)), make=lambda m, held=held: make(m, held), checks=[Frozen()])
        assert [finding.kind for finding in gl.findings(folder)] == kinds


def test_a_signal_may_be_called_rank(tmp_path):
    class MatrixRank(gl.Signal):
        def before_update(self, step):
            for name in ("0", "3.weight"):
                step.add("rank", name, torch.ones(1))

    run, _ = train(tmp_path, steps=5, zero=False, signals=[MatrixRank()], every_n_steps=1)
    assert [finding.kind for finding in run.findings] == ["stale_gradient"]


def test_lines_of_code_stay_text(tmp_path, capsys):
    (file := tmp_path / "odd\x1b[2J.py").write_text(
        "loss = lambda m, x, y: F.mse_loss(m(x), 5e3 + x[:, :3])  # [red]\x1b[2J"
    )
    exec(compile(file.read_text(), str(file), "exec"), scope := {"F": F, "nn": nn})
    train(tmp_path / "run", steps=2, loss=scope["loss"], checks=[RawPrices()])
    report.main([str(tmp_path / "run")])
    assert r"# [red]\x1b[2J" in (said := capsys.readouterr().out) and "\x1b" not in said
    report.main([str(tmp_path / "run"), "--json"])
    assert json.loads(capsys.readouterr().out)["findings"][0]["file"] == str(file)


def test_a_number_near_its_threshold_is_logged_once(tmp_path, caplog):
    dollars = itertools.cycle([1001.0, 999.0, 1001.0])
    train(tmp_path, steps=15, loss=lambda m, x, y: prices(m, x, next(dollars)), checks=[RawPrices()])
    assert caplog.text.count("gradlight: ") == 1


def test_a_finding_in_another_layer_is_another_finding(tmp_path, caplog):
    class Wandering(gl.Check):
        kind = "wandering"

        def judge(self, run):
            yield self.finding("It is here.", "Move it.", layers=["0" if run.last_step < 3 else "5"])

    run, _ = train(tmp_path, steps=12, checks=[Wandering()])
    assert [finding.layers for finding in run.findings] == [["5"]] and "wandering at 0 is withdrawn" in caplog.text


def test_the_attempts_of_a_resumed_run_share_their_findings(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GRADLIGHT_STRICT", "0")
    failing = type("Failing", (RawPrices,), {"judge": lambda *_: 1 / 0})
    for first, check in ((0, failing()), (10, RawPrices())):
        calls = itertools.count()

        def loss(model, x, y, calls=calls):
            return F.cross_entropy(model(x), y) * (torch.nan if next(calls) == 2 else 1)

        run, _ = train(tmp_path, steps=10, step=first, loss=loss, guard=True, checks=[check])
    assert [(each.kind, each.steps) for each in run.findings] == [("nonfinite", [2, 12])]
    assert gl.findings(tmp_path) == run.findings and "raw_prices" in printed(capsys, tmp_path)[1]["checked"]


def test_a_cause_that_is_long_over_hides_nothing(tmp_path):
    def each(model, step):
        step != 2 and model.zero_grad()
        factor[:] = [1e4 if step == 60 else 1]

    factor = []
    loss = lambda m, x, y: factor[0] * F.cross_entropy(m(x), y)  # noqa: E731
    run, _ = train(tmp_path, steps=70, zero=False, each=each, loss=loss, every_n_steps=1)
    assert [finding.kind for finding in run.findings] == ["stale_gradient", "spike"]


def test_no_check_imports_torch():
    code = (
        "import sys; from gradlight.checks import judging, manual, registry\n"
        "manual.page(), registry.built_in_probes()\nassert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
