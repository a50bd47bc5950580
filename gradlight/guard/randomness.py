"""The state of every generator that a step may draw from."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradlight.stats.transfer import ASYNCHRONOUS


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type in ASYNCHRONOUS:
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type in ASYNCHRONOUS and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
