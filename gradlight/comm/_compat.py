"""Every private torch attribute that this layer uses."""

import torch


def graph_is_retained() -> bool:
    """Inside a backward pass: whether it runs with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
