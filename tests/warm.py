"""Imported once by the fork server, so that each rank starts in milliseconds and not in seconds."""

import importlib
import math

import torch

import gradlight as gl
from gradlight.stats import kernels

torch.set_num_threads(1)  # no thread pool may exist at the fork
for name in gl.__all__:
    getattr(gl, name)
kernels.NUMBA_PAYS_AFTER = math.inf
# So ranks test numba's kernel, and the other tests the portable one.
for dtype in (torch.float32, torch.float64, torch.bfloat16):
    kernels.best_kernel(torch.device("cpu"), dtype)
importlib.import_module("gradlight.train.fit")
