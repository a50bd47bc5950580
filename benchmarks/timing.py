"""Variants take turns, and each is compared with the baseline of the same round, so that drift cancels."""

import os
import tempfile
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from gradlight.events.text import table
from gradlight.stats.kernels import best_kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_kernels():
    """Those that a long run comes to use."""
    for dtype in (torch.float32, torch.bfloat16):
        best_kernel(DEVICE, dtype)


def now(clock=time.perf_counter):
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return clock()


def interleaved(variants, rounds=9, repeat=1, clock=time.perf_counter, between=lambda: None):
    """Seconds for one call of each variant, in each round. The first round warms up and is dropped."""
    times = {name: [] for name in variants}
    for _ in range(rounds + 1):
        for name, variant in variants.items():
            between()
            start = now(clock)
            for _ in range(repeat):
                variant()
            times[name].append((now(clock) - start) / repeat)
    return {name: seconds[1:] for name, seconds in times.items()}


def report(title, times):
    """The first variant is the baseline. The spread is the ratio's quartiles."""
    baseline, rows = np.array(next(iter(times.values()))), []
    for name, seconds in times.items():
        low, middle, high = np.percentile(np.array(seconds) / baseline, [25, 50, 75])
        rows.append([name, f"{np.median(seconds) * 1e3:.4g} ms", f"{middle:.3f} x", f"{low:.3f} to {high:.3f}"])
    print(f"\n{title}\n{table(['variant', 'median', 'ratio', 'spread'], rows)}", flush=True)


def _rank(rank, function, store, device):
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="1", OMP_NUM_THREADS="1")
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=300), world_size=2, rank=rank)
    function(rank, torch.device(device, rank) if device == "cuda" else torch.device("cpu"))
    dist.destroy_process_group()


def on_two_ranks(function, device=None):
    """By default on NCCL where there are two GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        device = device or ("cuda" if torch.cuda.device_count() > 1 else "cpu")
        torch.multiprocessing.spawn(_rank, (function, f"{folder}/store", device), nprocs=2)
