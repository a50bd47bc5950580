import gc
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradlight as gl
from gradlight.stats import kernels, portable
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy
from tests.ranks import on_ranks
from tests.reference import assert_summarizes


def forget_kernels():
    kernels.fast_kernel.cache_clear()
    kernels._refused.clear()


def test_without_numba_the_portable_kernel_serves_with_one_notice(monkeypatch, caplog):
    for name in ("gradlight.stats.cpu", "gradlight.stats.cpu_loops"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("gradlight.stats.cpu")
    monkeypatch.setitem(sys.modules, "numba", None)
    forget_kernels()
    try:
        with caplog.at_level(logging.WARNING):
            assert kernels.best_kernel(torch.device("cpu"), torch.float32) is portable.run
            assert [gl.summarize([torch.ones(4)])[0].norm for _ in range(2)] == [2, 2]
        assert caplog.text.count("portable kernel") == 1
    finally:
        forget_kernels()


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(-30, 30), st.sampled_from([0, 1000])), min_size=2, max_size=5)
)
def test_merging_is_laying_end_to_end(parts):
    tensors = [(torch.randn(size) + mean) * 10.0**exponent for size, exponent, mean in parts]
    merged, *others = gl.summarize(tensors, histogram=True)
    for other in others:
        merged = merged.merge(other)
    assert_summarizes(merged, *tensors)
    assert np.array_equal(merged.histogram.counts, gl.summarize(torch.cat(tensors), True)[0].histogram.counts)


def test_unusual_tensors_keep_their_order():
    complex_ = torch.randn(7, dtype=torch.complex64)
    repeated = torch.sparse_coo_tensor([[1, 1, 3]], torch.randn(3, 2), (5, 2))
    tensors = [repeated, torch.arange(5), complex_.conj(), complex_.conj().imag, torch.randn(3).half()]
    tensors += [torch.eye(3).to_sparse_csr(), torch.randn(3, requires_grad=True), torch._efficientzerotensor(4)]
    for summary, tensor in zip(gl.summarize(tensors), tensors, strict=True):
        assert_summarizes(summary, tensor.clone().resolve_neg())
    assert not repeated.is_coalesced()


def test_a_sparse_tensor_is_never_made_dense():
    (summary,) = gl.summarize(torch.sparse_coo_tensor([[5]], [[3.0, 4.0]], (10**12, 2)))
    assert (summary.count, summary.zeros, summary.norm) == (2 * 10**12, 2 * 10**12 - 2, pytest.approx(5))


def _summarize_with_threads(rank):
    x = [torch.randn(size) for size in (9_000_000, 10, 5_000_000)]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(gl.summarize(x, histogram=True))
    assert_summarizes(results[1][0], x[0])
    return results


def test_threads_do_not_change_the_result_even_after_a_fork():
    ((one, three),) = on_ranks(1, _summarize_with_threads)
    assert one == three
    assert all(np.array_equal(a.histogram.counts, b.histogram.counts) for a, b in zip(one, three, strict=True))


class Elsewhere(torch.Tensor):
    is_cpu = False


def test_one_host_copy_carries_tensors_of_mixed_dtypes():
    tensors = [torch.randn(3, 7), torch.arange(6).view(2, 3), torch.zeros(0, 7), torch.randn(1, 7).double()]
    remote = [tensor.as_subclass(Elsewhere) for tensor in tensors]
    copy = HostCopy(remote)
    assert all(np.array_equal(copy[far], near.numpy()) for far, near in zip(remote, tensors, strict=True))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="item 1 is NoneType.*grad is None"):
        gl.summarize([torch.ones(1), None])
    with pytest.raises(ValueError, match="item 0: a meta"):
        gl.summarize([torch.ones(1, device="meta")])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1.0, 2.0**-16, torch.tensor(1 / 3, dtype=torch.float64)])
def test_small_tensors_get_the_bins_that_a_kernel_gives(dtype, scale):
    values = torch.randn(4000, dtype=torch.float64) * torch.logspace(-300, 300, 4000, dtype=torch.float64) ** 0.2
    values[:4] = torch.tensor([torch.nan, torch.inf, 0.0, -0.0])
    values, tally = values.to(dtype), Tally()
    tally.add([("whole", values), *(("pieces", piece) for piece in values.split(500))], scale=scale, histogram=True)
    whole, pieces = tally.table().summaries(histograms=True).values()
    assert whole.histogram.counts.sum() > 300 and np.array_equal(whole.histogram.counts, pieces.histogram.counts)


def test_the_histograms_of_small_tensors_take_no_more_room_than_the_tensors():
    tally = Tally()
    tally.add(enumerate(torch.randn(1000, 16)), histogram=True)
    assert sum(tensor.nbytes for tensor in tally.tensors()) < 3 * 1000 * 16 * 4


def test_small_tensors_share_launches_and_are_read_as_they_were_when_added():
    tally, value = Tally(), torch.zeros(3)
    for count in range(200):
        tally.add([(count, value)], scale=1.0 + count % 2)
        value += 1
    assert len(tally.tensors()) == 2  # one launch for each scale
    assert [each.mean for each in tally.table().summaries().values()] == [n * (1 + n % 2) for n in range(200)]


def test_threads_may_add_to_one_tally():
    tally = Tally()

    def add(value):
        for count in range(300):
            tally.add([(value, torch.full([200_000 if count % 10 == 0 else 5000], value))])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, [1.0, 128.0]))
    means = {key: each.mean for key, each in tally.table().summaries().items()}
    assert means == pytest.approx({1.0: 1, 128.0: 128}, rel=1e-9)


def test_the_copies_that_wait_for_a_launch_are_bounded():
    tally, value = Tally(), torch.ones(100_003)
    for _ in range(50):
        tally.add([("", value)])
    copies = sum(type(each) is torch.Tensor and each.shape == value.shape for each in gc.get_objects()) - 1
    assert copies * value.nbytes < 2 << 20 and tally.table().summaries()[""].count == 50 * len(value)
