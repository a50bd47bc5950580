"""`gl.read_frame` has every point of `gl.read`, with each tag taken apart."""

import sys

import pytest
import torch

import gradlight as gl
from gradlight.events import encoding
from gradlight.events.frame import read_frame
from gradlight.events.writer import EventWriter


class Squares(gl.Signal):
    def before_update(self, step):
        step.add("grad_squared", "a/b", step.parameters["weight"].grad.square())


def test_every_point_under_its_parts(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with gl.watch(model, optimizer, tmp_path, every_n_steps=2, signals=["updates", Squares()]) as run:
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(5, 3)).square().mean().backward()
            optimizer.step()
            run.log({"train/loss": step, "tokens_seen": 5 * step, "my_metric/top/5": 0.5})
    frame, curves = read_frame(tmp_path), gl.read(tmp_path)
    assert list(frame.columns) == ["step", "family", "statistic", "layer", "value"]
    assert len(frame) == sum(len(steps) for steps, _ in curves.values()) and frame.step.dtype == "int64"
    for tag, parts in {
        "grad_abs_mean/weight": ("grad", "abs_mean", "weight"),
        "grad_squared_zero_frac/a/b": ("grad_squared", "zero_frac", "a/b"),
        "update_ratio/bias": ("update", "ratio", "bias"),
        "adam_eps_frac/bias": ("adam", "eps_frac", "bias"),
        "overview/grad_norm": ("overview", "grad_norm", ""),
        "train/loss": ("train", "loss", ""),
        "my_metric/top/5": ("my_metric", "top", "5"),
        "tokens_seen": ("", "tokens_seen", ""),
    }.items():
        own = frame[(frame.family == parts[0]) & (frame.statistic == parts[1]) & (frame.layer == parts[2])]
        assert [own.step.tolist(), own.value.tolist()] == [column.tolist() for column in curves[tag]], tag


def test_a_run_with_no_scalars_and_no_pandas(tmp_path, monkeypatch):
    writer = EventWriter(str(tmp_path))
    writer.write(encoding.event(0, encoding.text("x", "y", "text")))
    writer.close()
    assert read_frame(tmp_path).shape == (0, 5)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        read_frame(tmp_path)
