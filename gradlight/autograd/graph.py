"""`backward_graph`: the functions that backward really runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradlight.autograd import owners
from gradlight.autograd.walk import execution_order, leaf_of
from gradlight.events.text import printable, size, table
from gradlight.model._compat import custom_function, output_shapes, saved_tensors
from gradlight.model.names import parameter_names


@dataclass(frozen=True)
class GraphNode:
    name: str
    module: str  # empty at the top level, or with no model
    shapes: list[tuple[int, ...]]  # of the gradients that it receives, which are those of its forward's outputs
    saved_bytes: int  # 0 once backward has freed them
    custom: bool
    cross_rank: bool
    label: str  # the parameter that it fills, a tap's name, or an exchange's peer
    next: list[int]  # the places in `nodes` that it passes gradients to

    @property
    def note(self) -> str:
        mark = "cross-rank" if self.cross_rank else "custom" if self.custom else ""
        return ": ".join(filter(None, [mark, self.label]))


@dataclass(frozen=True, repr=False)
class BackwardGraph:
    """`nodes` are in execution order. `unreached` names the trainable parameters that get no gradient."""

    nodes: list[GraphNode]
    unreached: list[str]

    def __str__(self) -> str:
        rows = [
            [str(place), node.name, node.module, _shapes(node), size(node.saved_bytes), node.note]
            for place, node in enumerate(self.nodes)
        ]
        lines = [table(["#", "function", "module", "gradient", "saved", "note"], rows)]
        if self.unreached:
            lines.append(f"The loss does not reach: {printable(', '.join(self.unreached))}")
        if any(node.name == _REENTRANT for node in self.nodes):
            lines.append("Reentrant checkpointing builds part of the graph only in backward; that part is not shown.")
        return "\n".join(lines)

    __repr__ = __str__

    def to_dot(self) -> str:
        """For Graphviz. Arrows point the way that gradients flow."""

        def quoted(*lines: str) -> str:
            escaped = (
                printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
            )
            return '"' + "\\n".join(filter(None, escaped)) + '"'

        lines = ["digraph backward {", '  node [shape=box, style=filled, fontname="Helvetica"];']
        for place, node in enumerate(self.nodes):
            colour = "orange" if node.cross_rank else "lightblue" if node.custom else "white"
            label = quoted(node.name, node.module, _shapes(node), node.note)
            lines.append(f"  n{place} [label={label}, fillcolor={colour}];")
            lines += [f"  n{place} -> n{target};" for target in node.next]
        return "\n".join([*lines, "}"])


_REENTRANT = "CheckpointFunctionBackward"


def _shapes(node: GraphNode) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in node.shapes)


def backward_graph(loss: Tensor | Callable[[], Tensor], model: nn.Module | None = None) -> BackwardGraph:
    """Describes the backward pass of `loss`, before or after it has run. Nothing is run or changed.

    With `model`, nodes get their module and `unreached` is filled. A graph does not record modules, so for
    operations without parameters they are inferred. For exact ones, pass a function that computes the loss.

    Print the result, or use `nodes`, `unreached` and `to_dot()`. A node has `name`, `module`, `shapes`, `saved_bytes`,
    `custom`, `cross_rank`, `label` and `next`. A compiled region or a reentrant checkpoint is one node.
    """
    if isinstance(loss, nn.Module) or not (model is None or isinstance(model, nn.Module)):
        raise TypeError("backward_graph takes the loss, and then the model.")
    owner: Callable[[Node], str] | None = None
    if callable(loss):
        loss, owner = owners.watched(loss, model) if model is not None else (loss(), None)
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError("backward_graph needs a tensor that requires grad. Was it made under no_grad, or detached?")
    order = execution_order(loss)
    # Some nodes only hold others back, and pass them nothing.
    edges = {
        node: targets if getattr(custom_function(node), "gives_gradient", True) else []
        for node, targets in order.items()
    }
    fed = {next(iter(edges)), *(target for targets in edges.values() for target in targets)}
    edges = {node: targets for node, targets in edges.items() if node in fed}
    names: dict[Tensor | None, str] = {} if model is None else {**parameter_names(model)}  # type: ignore[dict-item]
    owner = owner or (owners.inferred(edges, model) if model is not None else lambda _: "")
    places = {node: place for place, node in enumerate(edges)}
    nodes, reached = [], set()
    for node, targets in edges.items():
        leaf, function = leaf_of(node), custom_function(node)
        reached |= {leaf, *_checkpointed_parameters(node)}
        label = names.get(leaf, "") if function is None else getattr(node, "label", "")
        nodes.append(
            GraphNode(
                name=type(node).__name__ if leaf is not None else node.name(),
                module=owner(node) if leaf is None else label.rpartition(".")[0],
                shapes=output_shapes(node),
                saved_bytes=sum(t.nbytes for t in saved_tensors(node) if t.layout is torch.strided),
                custom=function is not None or "CppNode" in node.name(),
                cross_rank=getattr(function, "cross_rank", False),
                label=label if isinstance(label, str) else "",
                next=[places[target] for target in targets],
            )
        )
    unreached = [name for p, name in names.items() if p is not None and p.requires_grad and p not in reached]
    return BackwardGraph(nodes, unreached)


def _checkpointed_parameters(node: Node) -> list[Tensor]:
    """Reentrant checkpointing hides its inside, but if it runs a module, that module's parameters are known."""
    if node.name() != _REENTRANT:
        return []
    function = getattr(node.run_function, "func", node.run_function)  # type: ignore[attr-defined]
    module = getattr(function, "__self__", function)
    return list(module.parameters()) if isinstance(module, nn.Module) else []
