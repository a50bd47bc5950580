import math
import os
import tempfile

import pytest
import torch
from hypothesis import settings

from gradlight.stats import kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    torch.set_num_threads(1)  # the models are tiny, and threads that wait for each other crawl on a busy machine
    kernels.NUMBA_PAYS_AFTER = math.inf  # or one test would get the thread that all earlier ones have earned
    cache = tempfile.TemporaryDirectory(prefix="gradlight-tests-")
    config.add_cleanup(cache.cleanup)
    # Hugging Face's cache follows XDG_CACHE_HOME too, and the user's models should stay in reach.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{home}/huggingface")
    os.environ["GRADLIGHT_STRICT"] = "1"  # so that the safety net hides no bug
    os.environ["XDG_CACHE_HOME"] = cache.name  # keeps the tests' corpora out of the user's cache


@pytest.fixture(autouse=True)
def isolated():
    environment = dict(os.environ)
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off for the process
    yield
    os.environ.clear()
    os.environ.update(environment)
