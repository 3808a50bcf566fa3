"""copy_array and copy_from on the GPU."""

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32, I32, U8
from tests.helpers import POISON, GuardedAllocator, make_normal_array
from tests.ops.copy.helpers import (
    COMMON_PAIRS,
    FLOAT_PAIRS,
    INTEGER_PAIRS,
    RandomView,
    make_random_bits,
    make_random_views,
)

pytestmark = pytest.mark.gpu


def check_copy(stream, source_view, out_view, source_dtype, out_dtype):
    """Compares the output's whole storage, so that a write between its elements shows."""
    allocator = GuardedAllocator(stream)
    host = make_random_bits(source_view.storage_shape, source_dtype)
    storage = allocator.array(out_view.storage_shape, out_dtype)
    cudrv.copy_array(source_view.select(allocator.copy_of(host)), out=out_view.select(storage), stream=stream)
    expected = np.full(storage.nbytes, POISON, U8).view(out_dtype).reshape(storage.shape)
    out_view.select(expected)[...] = reference.copy_array(source_view.select(host), dtype=out_dtype)
    np.testing.assert_array_equal(storage.numpy(stream=stream).reshape(-1).view(U8), expected.reshape(-1).view(U8))
    allocator.assert_intact()


def make_dense_view(shape):
    return RandomView(shape, lambda storage: storage)


@pytest.mark.parametrize("seed", range(140))
def test_random_shapes_and_strides(stream, seed):
    check_copy(stream, *make_random_views(seed), *COMMON_PAIRS[seed % len(COMMON_PAIRS)])


@pytest.mark.parametrize(("source_dtype", "out_dtype"), FLOAT_PAIRS + INTEGER_PAIRS, ids=str)
def test_casts_of_random_bits(stream, source_dtype, out_dtype):
    view = make_dense_view((100_003,))
    check_copy(stream, view, view, source_dtype, out_dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(("source_dtype", "out_dtype"), [(BF16, BF16), (F32, BF16)], ids=str)
@pytest.mark.parametrize(
    "source_view",
    [
        make_dense_view((5003,)),
        RandomView((5003,), lambda storage: storage[::-1]),
        RandomView((5, 40, 48), lambda storage: storage[:, :33, :24]),
        RandomView((5, 40, 48), lambda storage: storage[:, :33, 1:]),
        RandomView((2, 136, 72), lambda storage: storage.transpose(0, 2, 1)),
        RandomView((2, 67, 70), lambda storage: storage.transpose(0, 2, 1)),
    ],
    ids=["long vectors", "long elements", "short vectors", "short elements", "tile vectors", "tile elements"],
)
def test_each_path(stream, source_view, source_dtype, out_dtype):
    shape = source_view.select(np.empty(source_view.storage_shape)).shape
    check_copy(stream, source_view, make_dense_view(shape), source_dtype, out_dtype)


def test_a_broadcast_tensor_is_copied_to_a_new_contiguous_array(torch):
    stream = torch.cuda.current_stream()
    for source in (torch.arange(40.0, device="cuda").expand(3, 5, 40), torch.rand(7, 1, device="cuda").expand(7, 33)):
        result = cudrv.copy_array(source, stream=stream)
        assert result.spec.is_contiguous
        np.testing.assert_array_equal(result.numpy(stream=stream), source.cpu().numpy())
        target = cudrv.zeros(tuple(source.shape), F32, stream=stream)
        target[::-1].copy_from(source, stream=stream)
        np.testing.assert_array_equal(target.numpy(stream=stream)[::-1], source.cpu().numpy())


def test_copy_from_under_capture_reads_host_data_once_and_device_data_on_each_replay(stream):
    host = np.arange(6, dtype=I32)
    source = cudrv.zeros(6, np.int16, stream=stream)
    target = cudrv.zeros((6, 3), I32, stream=stream)
    with cudrv.capture(stream) as graph:
        target[:, 0].copy_from(host, stream=stream)
        target[:, 2].copy_from(source, stream=stream)
    host[:] = 99
    for value in (-1, 7):
        target.copy_from(np.full((6, 3), 5), stream=stream)
        source.copy_from([value] * 6, stream=stream)
        graph.replay(stream=stream)
        assert target.numpy(stream=stream).tolist() == [[row, 5, value] for row in range(6)]


def test_copy_from_the_host_into_a_strided_target(stream):
    host = make_normal_array((20, 30))
    target = cudrv.zeros((60, 20), BF16, stream=stream)
    target[::-2].transpose().copy_from(host, stream=stream)
    expected = np.zeros((60, 20), BF16)
    expected[::-2] = host.T
    assert target.numpy(stream=stream).tobytes() == expected.tobytes()


@pytest.mark.large
def test_offsets_past_2_to_the_32_elements(stream):
    size = (1 << 16) + 64
    corner = make_random_bits((70, 90), U8)
    source = cudrv.zeros((size, size), U8, stream=stream)
    source[-70:, -90:].copy_from(corner, stream=stream)
    out = cudrv.zeros((size, size), U8, stream=stream)
    cudrv.copy_array(source, out=out, stream=stream)
    np.testing.assert_array_equal(out[-70:, -90:].numpy(stream=stream), corner)
    cudrv.copy_array(source.transpose(), out=out, stream=stream)
    np.testing.assert_array_equal(out[-90:, -70:].numpy(stream=stream), corner.T)
    cudrv.copy_array(source[::-1, ::-1], out=out, stream=stream)
    np.testing.assert_array_equal(out[:70, :90].numpy(stream=stream), corner[::-1, ::-1])
    assert not out[-90:, -90:].numpy(stream=stream).any()
