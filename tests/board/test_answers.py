"""What the tab's server answers, against the numbers in the event files."""

import base64
import re
import threading
import time
import uuid

import fsspec
import numpy as np
import pytest
import torch
from torch import nn

import gradlight as gl
from gradlight.board.tab import differences
from gradlight.board.tab.library import Library
from gradlight.diff.comparison import compare
from gradlight.events import encoding, tags
from gradlight.events.writer import EventWriter
from tests.board import runs

NAMES = ["a.w", "b.w", "c.w"]


def floats(packed, *shape):
    return np.frombuffer(base64.b64decode(packed), "<f4").reshape(shape or -1)


def asker(folder, run="."):
    library = Library(str(folder), "")

    def ask(question, **query):
        return library.answer(question, {"run": run} | {key: str(value) for key, value in query.items()})

    while ask("overview")["loading"]:
        pass
    return ask


def test_a_one_step_spike_survives_the_reduction_and_missing_is_not_zero(tmp_path):
    def value(step, row):
        return [0, 500 if step == 1234 else 1, 2 if step >= 1000 else None][row]

    runs.write(tmp_path, NAMES, range(2000), value, stages={"c.w": 1})
    library, query = Library("", f"name:{tmp_path}"), {"run": "name", "columns": "100"}
    while library.answer("overview", query)["loading"]:
        pass
    answer = library.answer("heat_map", query)
    a, b, c = floats(answer["values"], 3, 100)
    assert not a.any() and np.flatnonzero(b > 1).tolist() == [61] and c.tolist() == [-np.inf] * 50 + [2] * 50
    window = {"from": str(answer["firsts"][61]), "to": str(answer["lasts"][61]), "name": "b.w"}
    assert library.answer("flow", query | window)["step"] == 1234 and answer["stages"] == [0, 0, 1]
    with pytest.raises(ValueError, match=re.escape("no run '../..'")):
        library.answer("overview", {"run": "../.."})


def test_a_column_keeps_the_sign_of_its_peak(tmp_path):
    table = [[-3, 2, None], [1, -1, None], [-1, None, -2], [2, None, None]]
    runs.write(tmp_path, NAMES, range(4), lambda step, row: table[step][row], "mean")
    answer = asker(tmp_path)("heat_map", statistic="mean", columns=2)
    assert floats(answer["values"], 3, 2).tolist() == [[-3, 2], [2, -np.inf], [-np.inf, -2]]


def test_two_runs_are_compared_wherever_either_was_sampled(tmp_path):
    runs.write(tmp_path / "often", NAMES[:2], range(8), lambda step, row: step + row / 2)
    runs.write(tmp_path / "rarely", NAMES[1:], range(2, 12, 3), lambda step, row: 100 + step + row / 2)
    ask, none = asker(tmp_path, "often"), -np.inf
    answer = ask("heat_map", versus="rarely", colour="ratio")
    assert answer["names"] == NAMES and answer["firsts"] == [*range(9), 11]
    often, rarely = floats(answer["values"], 2, 3, 10)[:, 1].tolist()
    assert often == [step + 0.5 for step in range(8)] + [none, none]
    assert rarely == [none, none, 102, 102, 105, 105, 105, 108, 108, 111]
    assert answer["borrowed"][1] == [None, None, None, 2, 5, None, 5, 8, None, None]
    ratios = floats(answer["ratios"]["values"], 3, 10)[1]
    assert ratios == pytest.approx([none, none, *np.divide(often[2:8], rarely[2:8]), none, none])
    flow = ask("flow", versus="rarely", **{"from": 8, "to": 8})
    assert flow["step"] == 8 and floats(flow["values"]).tolist() == [none] * 4 + [108, 108.5]


def test_a_run_that_counts_from_one_is_lined_up_with_one_that_counts_from_zero(tmp_path):
    runs.write(tmp_path / "0", NAMES, range(0, 8, 2), lambda step, row: step + row)
    runs.write(tmp_path / "1", NAMES, range(1, 9, 2), lambda step, row: step - 1 + row, counts_from=1)
    for first in (0, 1):
        ask, versus = asker(tmp_path, str(first)), 1 - first
        answer = ask("heat_map", versus=versus)
        assert answer["firsts"] == list(range(first, 8, 2))
        assert np.array_equal(*floats(answer["values"], 2, -1))
        assert np.isfinite(floats(answer["strips"]["global norm"])).all()
        norm = ask("layer", versus=versus, name="b.w", step=first + 2)["statistics"]["norm"]
        assert floats(norm["values"]).tolist() == [3, 3] and floats(norm["curves"]).tolist() == [1, 3, 5, 7] * 2


def test_a_slow_comparison_holds_up_no_answer_and_is_repeated_when_a_run_changes(tmp_path, monkeypatch):
    def difference(versus, until):
        deadline = time.monotonic() + 60
        while not until(answer := ask("overview") and ask("difference", versus=versus)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return answer

    gate = threading.Event()
    monkeypatch.setattr(differences, "WAIT_SECONDS", 0)
    monkeypatch.setattr(differences, "compare", lambda a, b: gate.wait(60) and compare(a, b))
    runs.train(tmp_path / "a", runs.stack(), range(4))
    runs.train(tmp_path / "b", runs.stack(), range(4))
    runs.write(tmp_path / "unrelated", NAMES, range(4))
    ask = asker(tmp_path, "a")
    assert "Looking" in ask("difference", versus="b")["message"] and ask("heat_map", versus="b")["steps"] == 4
    gate.set()
    assert difference("b", lambda answer: "same" in answer)["same"]
    runs.train(tmp_path / "a", runs.stack(), range(4), nan_at=2)
    assert difference("b", lambda answer: not answer["same"])["place"]["step"] == 2
    assert "no layer in common" in difference("unrelated", lambda answer: "cannot" in answer["message"])["message"]


def test_a_long_run_is_zoomed_to_an_incident(tmp_path):
    runs.write(tmp_path, NAMES, range(0, 2000, 2), notes=[runs.incident(1001, "b.w")])
    (incident,) = asker(tmp_path)("overview")["incidents"]
    place = {"view": "params", "statistic": "norm", "layer": "b.w", "step": 1001, "from": 802, "to": 1200}
    assert incident["place"] == place


class Doubled(gl.Signal):
    def after_update(self, step):
        for name, parameter in step.parameters.items():
            step.add("act_doubled", name, 2 * parameter.grad)


def test_every_statistic_of_every_family_is_mapped_as_it_was_written(tmp_path):
    net = runs.stack(2)
    signals = ["activations", "optimizer", "updates", Doubled()]
    runs.train(tmp_path, net, range(4), optimizer=torch.optim.Adam(net.parameters()), taps="2", signals=signals)
    # And a family that this version has never heard of.
    events, manifest = EventWriter(str(tmp_path)), {"params": [], "taps": [], "groups": [], "stages": {}, "counts": {}}
    manifest |= {"loss_scaling": False, "families": {"future": ["x/y"]}}
    events.write(encoding.event(9, encoding.note(tags.MANIFEST, manifest)))
    events.write(encoding.event(9, encoding.scalars(("future_tilt/x/y",)).encode([-0.5])))
    events.close()
    ask, written, mapped = asker(tmp_path), gl.read(tmp_path), set()
    for view, statistics in ask("overview")["views"].items():
        for statistic in statistics:
            answer = ask("heat_map", view=view, statistic=statistic)
            assert (answer["view"], answer["statistic"]) == (view, statistic)
            family = {"params": "grad", "taps": "tap"}.get(view, view)
            for name, row in zip(answer["names"], floats(answer["values"], len(answer["names"]), -1), strict=True):
                for tag in written.keys() & {
                    f"{family}_{statistic}/{name}",
                    f"{statistic}/{name}" * (family == "grad"),
                }:
                    assert (answer["firsts"], row.tolist()) == tuple(each.tolist() for each in written[tag])
                    mapped.add(tag)
            assert statistic in ask("layer", view=view, statistic=statistic, name=name, step=0)["statistics"]
    assert mapped == {tag for tag in written if not tag.startswith(("overview/", "train_loss"))}
    assert {"future_tilt/x/y", "act_doubled_mean/0.bias", "adam_rms/0.bias", "act_dead_frac/1"} <= mapped


def test_a_block_has_the_histograms_of_its_parameters_together(tmp_path):
    runs.train(tmp_path, net := runs.stack(2), range(1), diagnose=False)
    values = torch.cat([parameter.grad.flatten() for parameter in net[2].parameters()]).double().numpy()
    (found,) = asker(tmp_path)("layer", view="blocks", name="2.bias", step=0)["histograms"]
    left, right, counts = np.array(found["log2"]["buckets"]).T
    assert counts.tolist() == np.histogram(np.log2(abs(values[values != 0])), [*left, right[-1]])[0].tolist()
    left, right, counts = np.array(found["hist"]["buckets"]).T
    assert counts.sum() == len(values) and left[0] <= values.min() and values.max() <= right[-1]
    assert np.average((left + right) / 2, weights=counts) == pytest.approx(values.mean(), abs=right[0] - left[0])


def _scaled(net, factor):
    net[2].weight.data *= factor
    return net


def _with(net, layer):
    return nn.Sequential(*net[:2], layer, *net[2:])


# For each kind: how to plant it, where it is shown, and what the chosen cell must then hold.
FAULTS = {
    "stale_gradient": (lambda net: {"zero_grad": False}, "checkup:stale_gradient stale_norm 0.weight", lambda v: v > 0),
    "input_scale": (lambda net: {"scale": 100, "optimizer": _sgd(net, 1e-5)}, "checkup:inputs rms 0", lambda v: v > 90),
    "not_optimized": (lambda net: {"optimizer": _sgd(net[2:])}, "checkup:parameters grad_norm 0.weight", bool),
    "no_update": (
        lambda net: {"optimizer": _sgd(net, 0)},
        "checkup:parameters unmoved_frac 0.weight",
        lambda v: v == 1,
    ),
    "eval_mode": (lambda net: {"net": _with(net, nn.Dropout().eval())}, "checkup:eval_mode in_eval 2", bool),
    "activation_scale": (
        lambda net: {"net": _scaled(net, 1e3), "optimizer": _sgd(net, 1e-6)},
        "checkup:outputs size 2",
        lambda value: value > 50,
    ),
    # Step 3 is a check-up, and is not sampled.
    "nonfinite": (lambda net: {"nan_at": 3}, "params norm 2.weight", np.isnan),
}


def _sgd(net, rate=0.05):
    return torch.optim.SGD(net.parameters(), rate)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_finding_leads_to_a_cell_that_shows_it(tmp_path, kind):
    plant, shown, holds = FAULTS[kind]
    runs.train(tmp_path, **{"net": (net := runs.stack()), "steps": range(8), "every_n_steps": 50} | plant(net))
    ask = asker(tmp_path)
    (place,) = (finding["place"] for finding in ask("overview")["findings"] if finding["kind"] == kind)
    assert [place["view"], place["statistic"], place["layer"]] == shown.split()
    layer = ask("layer", view=place["view"], statistic=place["statistic"], name=place["layer"], step=place["step"])
    (value,) = floats(layer["statistics"][place["statistic"]]["values"])
    assert value != -np.inf and holds(value)


def test_a_remote_folder_is_followed_as_it_grows_and_is_replaced():
    root = f"memory://{uuid.uuid4().hex}"
    runs.train(f"{root}/run", runs.stack(), range(3), nan_at=2)
    ask = asker(root, "run")
    assert ask("runs")["runs"] == ["run"] and ask("overview")["findings"][0]["kind"] == "nonfinite"
    runs.train(f"{root}/run", runs.stack(), range(2, 5))
    assert ask("overview")["findings"] == [] and ask("heat_map")["firsts"] == [0, 1, 2, 3, 4]
    assert ask("layer", name="0.weight", step=4)["histograms"][0]["hist"]["step"] == 2
    fsspec.filesystem("memory").rm(root, recursive=True)
    runs.train(f"{root}/run", runs.stack(2), range(2))
    assert ask("layer", name="0.weight", step=4)["histograms"] == [{}]
    ask("overview")
    assert len(ask("heat_map")["names"]) == 6 and ask("heat_map")["firsts"] == [0, 1]
