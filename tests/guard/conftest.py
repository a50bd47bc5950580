import functools

import pytest

from tests.guard import loops


@pytest.fixture(params=loops.LOOPS)
def loop(request):
    return request.param


@pytest.fixture
def train(loop, tmp_path):
    """`loops.train`, once under Lightning and once in a plain loop."""
    return functools.partial(loops.train, loop, tmp_path)
