"""Every private torch attribute that this layer uses."""

import torch
from torch.autograd.graph import Node


def graph_is_retained() -> bool:
    """Inside a backward pass: whether it runs with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def will_run(node: Node) -> bool:
    """Inside a backward pass: whether it reaches `node`."""
    return bool(torch._C._will_engine_execute_node(node))
