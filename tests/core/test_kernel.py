import numpy as np
import pytest
import torch
from support.gpu_path import compile_all, interpret

from cellsmith.core.kernels.launch import blocks, kernel

LANES = 32


@kernel
def pointwise(k, y, x, flags, n, offset, *, power):
    i = k.program * k.lanes + k.lane
    x.prefetch(k.program + 10**9)  # far outside, and harmless
    v = x.load(i, i < n)
    smooth = k.exp(-abs(v)) + k.sqrt(v * v + 1) - k.log(2 + v**power) + k.floor(v) / 3
    y.store(i, k.where(flags.load(i, i < n), smooth, k.minimum(v, 0.25)) + offset, i < n)
    flags.store(i, ~(v > 0), i < n)


@kernel
def rows(k, sums, largest, x, columns, starts):
    total, top = k.variable(0, torch.float64, wide=True), k.variable(-np.inf, x.dtype, wide=True)
    stop = starts[k.program + 1]
    for first in k.range(starts[k.program], stop, k.lanes):
        inside = first + k.lane < stop
        value = x.load(columns.load(first + k.lane, inside), inside)
        total += value
        top.set(k.where(inside, k.maximum(top, value), top))
    sums[k.program] = k.sum(total)
    with k.when(k.program % 2 == 0):
        largest[k.program // 2] = k.max(top)


@kernel
def moves(k, out, x, count):
    a, b = x[k.lane], x[k.lanes + k.lane]
    out[k.lane] = k.shuffle(a, b, 1)
    out[k.lanes + k.lane] = k.shuffle(a, b, 1, 2)
    out.store(3 * k.lanes - 1 - k.lane, a, (k.lane >= 0) & (k.program == 0))
    k.compress(out, k.program + 3 * k.lanes, a, a > 0)
    k.barrier()
    count.store(0, k.sum((a > 0).to(torch.int32)) + count.load(1, k.program > 0), k.program == 0)


def inputs(dtype):
    rng = np.random.default_rng(0)
    return rng.normal(size=1000).astype(dtype), rng.random(1000) < 0.5, rng.integers(1000, size=300)


STARTS = [0, 0, 5, 105, 300]


def run_all():
    results = {}
    for dtype in ("float32", "float64"):
        x, flags, columns = map(torch.tensor, inputs(dtype))
        y, sums, largest = torch.zeros_like(x), torch.ones(4, dtype=torch.float64), torch.zeros_like(x[:2])
        pointwise(blocks(999, LANES), y, x, flags, 999, 0.1, lanes=LANES, power=4)
        rows(4, sums, largest, x, columns.int(), torch.tensor(STARTS))
        out, count = torch.zeros_like(x[: 4 * LANES]), torch.tensor([0, 7])
        moves(1, out, x, count, lanes=LANES)
        results[dtype] = [t.numpy() for t in (y, flags, sums, largest, out, count)]
    return results


def check(results):
    for dtype, (y, new_flags, sums, largest, out, count) in results.items():
        x, flags, columns = inputs(dtype)
        v = x.astype(float)
        smooth = np.exp(-abs(v)) + np.sqrt(v * v + 1) - np.log(2 + v**4) + np.floor(v) / 3
        expected = np.where(flags, smooth, np.minimum(v, 0.25)) + 0.1
        np.testing.assert_allclose(y, [*expected[:-1], 0], rtol=0, atol=8 * np.finfo(dtype).eps)
        assert (new_flags[:-1] == (x[:-1] <= 0)).all()
        parts = np.split(v[columns], STARTS[1:-1])
        np.testing.assert_allclose(sums, [p.sum() for p in parts], atol=1e-13)
        assert list(largest) == [-np.inf, parts[2].max()]
        kept = x[:LANES][x[:LANES] > 0]
        moved = np.concatenate([x[1 : LANES + 1], x[1 : 2 * LANES : 2], x[:LANES][::-1], kept])
        assert (out[: len(moved)] == moved).all() and not out[len(moved) :].any()
        assert count[0] == len(kept)


def test_the_cpu_matches_numpy():
    check(run_all())


def test_triton_matches_numpy_and_compiles(tmp_path):
    check(interpret(run_all, tmp_path))
    assert compile_all(tmp_path) == {"pointwise", "rows", "moves"}


def test_threads_change_neither_the_result_nor_the_setting():
    x, before, results = torch.randn(200_000), torch.get_num_threads(), []
    try:
        for threads in (1, 3, 2):
            torch.set_num_threads(threads)
            results.append(torch.zeros_like(x))
            pointwise(blocks(len(x), LANES), results[-1], x, x > 0, len(x), 0.1, lanes=LANES, power=4)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert results[0].all() and torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("threaded", [False, True])
def test_a_bound_launch_repeats_and_keeps_its_tensors(threaded):
    @kernel
    def add_twice(k, y, x):
        y[k.program * k.lanes + k.lane] += k.shuffle(x[k.lane], x[k.lane], 1, repeat=2)

    y = torch.zeros(2, LANES)
    launch = add_twice.bind(2, y, torch.arange(float(LANES)), threaded=threaded, lanes=LANES)
    torch.ones(LANES)  # would take the memory of a freed argument
    assert not y.any()
    launch(), launch()
    assert (y == 2 * (1 + torch.arange(LANES) // 2)).all()


def test_a_python_branch_on_a_run_time_value_is_refused():
    @kernel
    def branching(k, x):
        if x[0] > 0:
            x[0] = 1

    with pytest.raises(TypeError, match="cannot branch"):
        branching(1, torch.zeros(1))
