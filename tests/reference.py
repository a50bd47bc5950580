"""The slow, obvious statistics that every fast result is compared with."""

import math

import numpy as np
import pytest
import torch


def values_of(*tensors):
    flat = [t.detach().to_dense().resolve_conj().cpu() for t in tensors]
    return np.concatenate([(torch.view_as_real(t) if t.is_complex() else t).double().reshape(-1).numpy() for t in flat])


def statistics(*tensors):
    values = values_of(*tensors)
    finite = values[np.isfinite(values)]
    result = {"count": len(values), "nonfinite": len(values) - len(finite), "zeros": int((finite == 0).sum())}
    top = float(np.abs(finite).max(initial=0))
    unit = 2.0 ** (math.frexp(top)[1] - 1)
    x = finite / unit if len(finite) else np.zeros(1)
    described = {"norm": np.sqrt((x**2).sum()), "mean": x.mean(), "std": x.std(), "abs_mean": np.abs(x).mean()}
    return result | {"abs_max": top} | {name: float(value) * unit for name, value in described.items()}


def assert_summarizes(summary, *tensors, rel=1e-5):
    expected = statistics(*tensors)
    for name in ("count", "nonfinite", "zeros"):
        assert getattr(summary, name) == expected[name], name
    for name in ("norm", "abs_mean", "abs_max"):
        assert getattr(summary, name) == pytest.approx(expected[name], rel=rel, abs=0), name
    assert summary.std == pytest.approx(expected["std"], rel=rel, abs=1e-13 * expected["abs_mean"])
    assert summary.mean == pytest.approx(expected["mean"], rel=0, abs=rel * expected["abs_mean"])
