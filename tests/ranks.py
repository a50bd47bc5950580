"""Runs a plain function on real ranks, with a deadline."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.warm", "pytest"])


def _rank(function, arguments, rank, size, folder, backend):
    try:
        warnings.simplefilter("ignore")
        os.environ.update(OMP_NUM_THREADS="1")
        torch.set_num_threads(1)  # renews torch's thread pool after the fork, before two threads can race to
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if backend:
            os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="1")
            store, timeout = dist.FileStore(f"{folder}/store", size), timedelta(seconds=120)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        outcome = function(rank, *arguments)
        Path(f"{folder}/partial{rank}").write_bytes(pickle.dumps(outcome))
        os.replace(f"{folder}/partial{rank}", f"{folder}/result{rank}")
    except BaseException:
        Path(f"{folder}/error{rank}").write_text(traceback.format_exc())
    time.sleep(600)  # stays connected until the parent has every result and ends it


def on_ranks(size, function, *arguments, deadline=120, dying=(), backend="gloo"):
    """Each rank's result of `function(rank, *arguments)`. The ranks in `dying` exit by themselves and give None."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context.Process(target=_rank, args=(function, arguments, rank, size, name, backend))
            for rank in range(size)
        ]
        living = [rank for rank in range(size) if rank not in dying]
        try:
            for process in processes:
                process.start()
            end = time.monotonic() + deadline
            while waiting := [rank for rank in living if not (folder / f"result{rank}").exists()]:
                time.sleep(0.02)
                if any(folder.glob("error*")):
                    time.sleep(0.3)
                    raise AssertionError("\n".join(f"{f.name}: {f.read_text()}" for f in folder.glob("error*")))
                assert all(processes[rank].is_alive() for rank in waiting), [p.exitcode for p in processes]
                assert time.monotonic() < end, f"ranks {waiting} were still running after {deadline} s"
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"result{r}").read_bytes()) if r in living else None for r in range(size)]


def _launched(rank, size, port, function, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
    if size > 1:
        os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    return function(rank, *arguments)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def as_under_torchrun(size, function, *arguments):
    """The ranks get torchrun's environment, and make their own process group."""
    return on_ranks(size, _launched, size, free_port(), function, arguments, backend=None)
