"""All families together: long chains, many threads, and many calls."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32, I32
from tests.helpers import assert_same_bits, get_resident_bytes, get_used_bytes, make_normal_array

pytestmark = pytest.mark.gpu

WIDTH = 512


def make_chain(stream, tokens, seed=0):
    """Ops of which each reads what the one before it wrote, and soon overwrites what that one read."""
    rng = np.random.default_rng(seed)
    hosts = (
        rng.integers(0, 300, (2, tokens // 2)),
        make_normal_array((300, WIDTH), seed=seed),
        rng.integers(0, 9, (tokens, 1)),
    )
    ids, table, choices = (cudrv.to_device(host, stream=stream) for host in hosts)
    matrix = reference.QuantizedWeight.from_float(make_normal_array((WIDTH, WIDTH), F32) / 16, "q5_0")
    weight = cudrv.QuantizedWeight.from_blocks(matrix.blocks, *matrix.layout, stream=stream)
    a, b, wide = (cudrv.zeros((tokens, WIDTH * n), BF16, stream=stream) for n in (1, 1, 2))
    a_tokens, b_tokens = a.reshape(*ids.shape, WIDTH), b.reshape(*ids.shape, WIDTH)
    routing = cudrv.route(choices, 9, stream=stream)
    rows, both = (cudrv.group_quantize(a, routing, columnwise=c, dbias=c, stream=stream) for c in (False, True))

    def steps():
        yield cudrv.embed(ids, table, out=a_tokens, stream=stream)
        for _ in range(2):
            yield cudrv.project_heads(a.reshape(tokens, 4, 128).transpose(1, 0, 2), weight, out=b, stream=stream)
            yield cudrv.route(choices, 9, out=routing, stream=stream)
            yield cudrv.group_quantize(b, routing, out=rows, stream=stream)
            yield cudrv.group_dequantize(rows, out=b, stream=stream)
            yield cudrv.repeat_kv(b.reshape(tokens, 1, 1, -1), 2, out=wide.reshape(tokens, 2, 1, -1), stream=stream)
            options = {"activation": "swiglu", "columnwise": True, "dbias": True}
            yield cudrv.group_quantize(wide, routing.sizes, **options, out=both, stream=stream)
            yield cudrv.group_dequantize(both, direction="columnwise", out=wide[:, :WIDTH], stream=stream)
            yield cudrv.repeat_kv_backward(
                wide.reshape(tokens, 2, 1, -1), 1, out=a.reshape(tokens, 1, 1, -1), stream=stream
            )
        sums = cudrv.zeros(table.shape, BF16, stream=stream)
        yield cudrv.embed_backward(a_tokens, ids, sums, stream=stream)
        yield cudrv.embed(ids, sums, out=b_tokens, stream=stream)

    for _ in steps():
        cudrv.synchronize(stream)
    expected = b.numpy(stream=stream)
    assert np.isfinite(expected).all()
    assert expected.any()
    return lambda: list(steps())[-1].reshape(b.shape), expected


@pytest.mark.parametrize("tokens", [16, 3000])
def test_a_chain_gives_the_same_bits_on_1000_replays(stream, tokens):
    run, expected = make_chain(stream, tokens)
    with cudrv.capture(stream) as graph:
        result = run()
    for _ in range(1000):
        graph.replay(stream=stream)
        assert result.numpy(stream=stream).tobytes() == expected.tobytes()


def test_8_threads_on_8_streams(device):
    def work(stream, seed):
        run, expected = make_chain(stream, 200 + 400 * seed, seed)
        with cudrv.capture(stream) as graph:
            replayed = run()
        for _ in range(25):
            assert_same_bits(run().numpy(stream=stream), expected)
            graph.replay(stream=stream)
            assert_same_bits(replayed.numpy(stream=stream), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [device.create_stream() for _ in range(8)], range(8)))


def test_100000_distinct_token_counts_leave_memory_flat(stream):
    x, ids = cudrv.zeros((100_000, 16), BF16, stream=stream), cudrv.zeros((1, 100_000), I32, stream=stream)

    def measure_usage_after(counts):
        for count in counts:
            if count % 10 == 0:
                sizes = [count // 3, count - count // 3]
                cudrv.group_dequantize(cudrv.group_quantize(x[:count], sizes, stream=stream), stream=stream)
            elif count % 10 < 3:
                cudrv.embed(ids[:, :count], x, stream=stream)
            else:
                cudrv.repeat_kv(x[:count].reshape(1, 1, count, 16), 1 + count % 3, stream=stream)
        return np.array([get_used_bytes(stream), sys.getallocatedblocks(), get_resident_bytes()])

    # The first calls fill the caches, which are bounded.
    counts = (1 + np.random.default_rng(0).permutation(100_000)).tolist()
    before = measure_usage_after(counts[:25_000])
    assert (measure_usage_after(counts[25_000:]) - before <= [1 << 16, 10_000, 8 << 20]).all()
