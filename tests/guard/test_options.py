import inspect

import pytest

import gradlight as gl
from gradlight.guard.options import guard_policy
from gradlight.monitor.options import monitor_options


@pytest.mark.parametrize(("callback", "plain"), [("GradientGuard", guard_policy), ("GradientMonitor", monitor_options)])
def test_a_callback_and_a_plain_loop_have_the_same_options_and_defaults(callback, plain):
    ours, theirs = (inspect.signature(each).parameters.values() for each in (getattr(gl, callback), plain))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_wait_is_true_or_false():
    with pytest.raises(ValueError, match="wait must be True or False, but got 'no'"):
        gl.GradientGuard(wait="no")
