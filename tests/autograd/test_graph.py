import shutil
import subprocess

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from gradlight.autograd.walk import execution_order
from gradlight.recipes.language_model import LanguageModel
from tests.ranks import on_ranks


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), gl.Tap("hidden"), nn.Sequential(nn.Linear(5, 2, bias=False)))


def test_nodes_come_in_the_order_that_backward_runs_them():
    model = LanguageModel(width=12, depth=2)
    tokens = torch.randint(256, (2, 5))
    loss = model.loss(model(tokens), tokens)
    predicted, ran = list(execution_order(loss)), []
    for node in predicted:
        node.register_prehook(lambda _, node=node: ran.append(node))
    before = gl.backward_graph(loss, model)
    loss.backward()
    after = gl.backward_graph(loss, model)
    assert ran == predicted and len(ran) == len(before.nodes) > 100
    assert [(n.name, n.module, n.shapes) for n in before.nodes] == [(n.name, n.module, n.shapes) for n in after.nodes]
    assert not any(node.saved_bytes for node in after.nodes)


def test_inferred_modules_agree_with_watched_ones():
    model = LanguageModel(width=12, depth=2)
    tokens = torch.randint(256, (2, 5))
    exact = gl.backward_graph(lambda: model(tokens).sum(), model).nodes
    inferred = gl.backward_graph(model(tokens).sum(), model).nodes
    assert all(truth.module.startswith(guess.module) for truth, guess in zip(exact, inferred, strict=True))
    for name, modules in {
        "EmbeddingBackward0": ["embedding"],
        "GeluBackward0": ["blocks.1.mlp.1", "blocks.0.mlp.1"],
    }.items():
        assert [n.module for n in exact if n.name == name] == [n.module for n in inferred if n.name == name] == modules
    assert next(node.module for node in inferred if node.name == "MmBackward0") == "head"


def test_what_a_node_says():
    model = mlp()
    model.spare, model.frozen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1), requires_grad=False)
    graph = gl.backward_graph(model(torch.ones(4, 3)).sum(), model)
    by_name = {node.name: node for node in graph.nodes}
    relu, tap = by_name["ReluBackward0"], by_name["TapFunctionBackward"]
    assert (relu.module, relu.shapes, relu.saved_bytes, relu.custom) == ("1", [(4, 5)], 80, False)
    assert tap.custom and tap.label == "hidden" and graph.nodes[tap.next[0]] is relu
    assert graph.unreached == ["spare"] and "does not reach: spare" in str(graph) and "custom: hidden" in str(graph)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_forwards_are_not_rerun_and_their_parameters_are_reached(reentrant):
    model, calls = mlp(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    loss = checkpoint(model, torch.ones(4, 3, requires_grad=True), use_reentrant=reentrant).sum()
    assert gl.backward_graph(loss, model).unreached == [] and calls == [1]


@pytest.mark.slow
def test_a_hundred_thousand_nodes_deep_and_many_paths_wide():
    model = nn.Linear(1, 1)
    x = model(torch.ones(1))
    for _ in range(100_000):
        x = x + x
    assert len(gl.backward_graph(x, model).nodes) == 100_005


def _exchange(rank):
    model = nn.Linear(2, 2)
    with gl.cross_rank() as scope:
        graph = gl.backward_graph(scope.join(gl.ring_shift(model(torch.ones(2))).sum()), model)
    return [node.note for node in graph.nodes if node.cross_rank]


@pytest.mark.slow
def test_cross_rank_operations_are_marked():
    assert on_ranks(2, _exchange) == [[f"cross-rank: ring_shift with rank {peer}"] for peer in (1, 0)]


def test_names_stay_text():
    name = 'a"b\\N<i>&lt;\x1b[2J'
    model = nn.ModuleDict({name: nn.Linear(1, 1)})
    graph = gl.backward_graph(model[name](torch.ones(1)), model)
    assert "\x1b" not in str(graph) + graph.to_dot()
    assert r"a\"b\\N<i>&amp;lt;\\x1b[2J" in graph.to_dot()
    if shutil.which("dot"):
        svg = subprocess.run(["dot", "-Tsvg"], input=graph.to_dot(), capture_output=True, text=True, check=True).stdout
        assert r"a&quot;b\N&lt;i&gt;&amp;lt;" in svg


def test_a_loss_with_no_graph():
    with pytest.raises(ValueError, match="no_grad, or detached"):
        gl.backward_graph(torch.ones(()))
