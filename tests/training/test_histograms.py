"""Histograms are shaped and encoded many at a time. Here each is decoded by protobuf and compared with its values."""

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary

from gradlight.monitor import histograms
from gradlight.stats.tally import Tally


def test_each_histogram_of_a_large_table(monkeypatch):
    monkeypatch.setattr(histograms, "ROWS_AT_ONCE", 7)
    torch.manual_seed(0)
    tensors = {f"layer {i}" * (1 + i): torch.randn(3 ** (i % 9)) * 10.0 ** (i - 15) for i in range(30)}
    tensors |= {"zeros": torch.zeros(5), "nan": torch.full([2], torch.nan), "empty": torch.zeros(0)}
    tensors |= {"négative": -1 - torch.rand(99), "relu": torch.randn(5000).relu(), "wide": torch.tensor([1e-40, -3e38])}
    tally = Tally()
    tally.add(tensors.items(), histogram=True)
    decoded = Summary.FromString(b"".join(histograms.encoded("grad", tally.table())))
    written = {value.tag: value.histo for value in decoded.value}
    for name, tensor in tensors.items():
        values = tensor[tensor.isfinite()].double().numpy()
        if len(values):
            each = written.pop(f"grad_hist/{name}")
            assert each.num == sum(each.bucket) == len(values) and min(each.bucket) >= 0
            assert each.min <= values.min() and values.max() <= each.max == each.bucket_limit[-1]
            for limit, below in zip(each.bucket_limit, np.cumsum(each.bucket), strict=True):
                width = abs(limit) / 4  # of the widest bin that the limit can fall in
                assert (values < limit - width).sum() <= below <= (values <= limit + width).sum()
        if values.any() and name != "wide":  # float32's subnormals share the lowest octave
            each = written.pop(f"grad_log2/{name}")
            expected = np.histogram(np.log2(np.abs(values[values != 0])), [each.min, *each.bucket_limit])[0]
            assert list(each.bucket) == expected.tolist() and each.num == np.count_nonzero(values)
    assert list(written) == ["grad_log2/wide"]
