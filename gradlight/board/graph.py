"""A backward graph for TensorBoard's Graphs tab."""

import re
from collections.abc import Sequence
from typing import Any

from tensorboard.compat.proto.graph_pb2 import GraphDef

from gradlight.events import encoding

MAX_DRAWN_NODES = 20_000  # the tab stalls a browser well before a large unrolled graph's size


def graph_event(nodes: Sequence[Any]) -> bytes:
    """`nodes` are a `BackwardGraph`'s. A slash in a name makes a group, and equal names would merge."""
    graph = GraphDef(versions={"producer": 22})
    for place, node in enumerate(nodes):
        own = node.label.rpartition(".")[2] if node.name == "AccumulateGrad" and node.label else node.name
        parts = [*filter(None, node.module.split(".")), f"{own.removesuffix('Backward0')}#{place}"]
        drawn = graph.node.add(name="/".join(re.sub(r"[^\w#-]", "_", part) for part in parts), op=node.name)
        for shape in node.shapes[:1]:
            drawn.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in shape])
        drawn.attr["saved_bytes"].i = node.saved_bytes
        drawn.attr["note"].s = node.note.encode(errors="backslashreplace")
    for node, drawn in zip(nodes, graph.node, strict=True):
        for target in node.next:
            graph.node[target].input.append(drawn.name)
    return encoding.event(graph_def=graph.SerializeToString())
