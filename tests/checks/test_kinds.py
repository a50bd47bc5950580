"""Each kind's broken and healthy example, from its own docstring, is its test."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import gradlight as gl
from gradlight.checks import manual
from gradlight.checks.experiment import Experiment
from gradlight.checks.registry import built_in_checks
from tests.board.test_answers import asker
from tests.ranks import on_ranks

CHECKS = {check.kind: check for check in built_in_checks()}
ON_RANKS = [kind for kind, check in CHECKS.items() if "DDP" in check.__doc__]


def script(example, experiments):
    def name_of(line):
        return re.match(r"[ #]*([\w.\[\]]+)", line)[1]

    lines, at = manual.LOOP.splitlines(), 1
    example += '\noptions = {"experiments": True}' * experiments
    for new in example.splitlines():
        if old := next((line for line in lines if name_of(line) == name_of(new)), None):
            lines[lines.index(old)] = re.match(" *", old)[0] + new
        else:
            lines.insert(at, new)
            at += 1
    return manual.PARTS + "\n".join(lines)


def outcomes(rank, kind, root):
    """The findings of the broken example, and of the healthy one."""
    found = []
    for name, example in zip(("broken", "healthy"), manual.parts(CHECKS[kind])[1:], strict=True):
        (file := root / f"{kind}_{name}_{rank}.py").write_text(script(example, isinstance(CHECKS[kind], Experiment)))
        known = {"torch": torch, "nn": nn, "F": functional, "gl": gl, "DDP": DistributedDataParallel}
        torch.manual_seed(0)
        runpy.run_path(str(file), known | {"rank": rank, "folder": root / kind / name})
        found.append(gl.findings(root / kind / name) if rank == 0 else None)
    return found


def check(kind, broken, healthy):
    assert ([finding.kind for finding in broken], healthy) == ([kind], [])
    (finding,) = broken
    assert finding.evidence and "\n" not in finding.message and finding.message.endswith(finding.remedy)
    # The manual says which line a kind has, if it has one.
    assert bool(finding.file) == bool(re.search(r"\bline\b", CHECKS[kind].__doc__))
    if finding.file:
        assert Path(finding.file).read_text().splitlines()[finding.line - 1].strip() == finding.code
        assert finding.code.startswith(LINES.get(kind, "loss = "))


def check_its_card(folder, finding):
    """A click shows the finding's numbers and line, and selects a cell at one of its steps if the map proves it."""
    ask = asker(folder)
    (card,) = ask("overview")["findings"]
    assert (card["line"], card["code"], set(card["evidence"])) == (finding.line, finding.code, set(finding.evidence))
    if card["mapped"]:
        place = {key: card["place"][key] for key in ("view", "statistic", "step")}
        assert place["statistic"] in ask("layer", name=card["place"]["layer"], **place)["statistics"]
        assert finding.steps[0] <= place["step"] <= finding.steps[-1]
    else:
        assert not CHECKS[finding.kind].shows


LINES = {  # how the finding's line begins, unless it is the one that calls the model and the loss
    **dict.fromkeys(("not_optimized", "no_update", "large_updates", "epsilon", "slow_updates"), "optimizer = "),
    **dict.fromkeys(("schedule", "weight_decay"), "optimizer = "),
    **dict.fromkeys(("train_mode", "eval_inputs", "graph_leak"), "optimizer.step(); "),
    **dict.fromkeys(("ignored_backward", "weights_lost"), "model"),
    **dict.fromkeys(("attention_logits", "exploding", "idle_experts", "cut_graph"), "forward = lambda"),
    **dict.fromkeys(("sees_future", "padding_leaks"), "return self.head(x + F.scaled_dot_product_attention"),
    **dict.fromkeys(("samples_mix", "random_in_eval"), "model"),
    "wrong_backward": "def backward",
    "input_ignored": "def forward",
    **dict.fromkeys(("stale_gradient", "always_clipped", "scaled_clipping"), "loss.backward()"),
}


@pytest.mark.parametrize("kind", [kind for kind in CHECKS if kind not in ON_RANKS])
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.slow
def test_the_examples(kind, tmp_path, caplog):
    broken, healthy = outcomes(0, kind, tmp_path)
    check(kind, broken, healthy)
    check_its_card(tmp_path / kind / "broken", *broken)
    assert caplog.text.count(f"gradlight: {kind}: ") == 1


def _on_a_rank(rank, root):
    return [outcomes(rank, kind, root) for kind in ON_RANKS]


@pytest.mark.slow
def test_the_examples_on_two_ranks(tmp_path):
    for kind, found in zip(ON_RANKS, on_ranks(2, _on_a_rank, tmp_path)[0], strict=True):
        check(kind, *found)


def test_a_kind_explains_only_kinds_that_exist():
    assert {kind for check in CHECKS.values() for kind in check.explains} <= set(CHECKS)


def test_the_manual_is_current():
    assert (Path(__file__).parents[2] / "docs/kinds.md").read_text() == manual.page(), "run `make docs`"
