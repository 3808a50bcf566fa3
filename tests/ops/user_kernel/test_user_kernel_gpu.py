"""Users' kernels on the GPU."""

import functools
import gc

import numpy as np
import pytest

import cudrv
from cudrv.core.dtypes import BF16, F32, I32, U8
from tests.helpers import POISON, GuardedAllocator, assert_same_bits, make_normal_array

pytestmark = pytest.mark.gpu

SOURCE = """
#include "common/ptx.cuh"
#include <cuda_bf16.h>

extern "C" __global__ void scale(const float* x, i64 stride, const float* bias, float* out, int count, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = bias ? bias[0] : factor * x[i * stride];
}

struct Target { short offsets[3]; float* out; };
struct Tiles { bool negate; TensorMap x; __nv_bfloat16 factor; Target target; };

// Loads one 8 x 32 box with the 128-byte swizzle.
extern "C" __global__ void load_box(const __grid_constant__ Tiles tiles) {
  __shared__ __align__(1024) float box[8][32];
  __shared__ Mbarrier barrier;
  if (threadIdx.x == 0) {
    barrier.init();
    barrier.arrive_expect_tx(sizeof box);
    tma_load(box, tiles.x, tiles.target.offsets[2], tiles.target.offsets[1], barrier);
  }
  __syncthreads();
  barrier.wait(0);
  const int row = threadIdx.x / 32, column = threadIdx.x % 32;
  const float value = __bfloat162float(tiles.factor) * box[row][column ^ (4 * row)];
  tiles.target.out[threadIdx.x] = tiles.negate ? -value : value;
}

// Each block reads the last dynamic shared word of the next block of its cluster.
extern "C" __global__ void exchange(int* out, int word_count) {
  extern __shared__ int words[];
  words[word_count - 1] = blockIdx.x;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  const u32 address = get_peer_address(&words[word_count - 1], (blockIdx.x + 1) % 4);
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(out[blockIdx.x]) : "r"(address) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <bool kWaits>
__device__ void copy_word(const volatile u32* source, u32* out) {
  if (kWaits) wait_grid_dependency();
  out[threadIdx.x] = source[threadIdx.x];
}
extern "C" __global__ void copy_without_wait(const u32* source, u32* out) { copy_word<false>(source, out); }
extern "C" __global__ void copy_with_wait(const u32* source, u32* out) { copy_word<true>(source, out); }
"""


@functools.cache
def get_kernel(entry):
    return cudrv.Kernel(SOURCE, entry)


def launch_scale(x, stride, out, factor, stream, bias=None):
    count = out.shape[0]
    arguments = {"x": x, "stride": stride, "bias": bias, "out": out, "count": count, "factor": factor}
    grid = (count + 127) // 128
    cudrv.launch_kernel(get_kernel("scale"), grid=grid, block=128, arguments=arguments, outputs=[out], stream=stream)


def launch_load_box(x, out, stream):
    target = {"offsets": [np.int16(0), np.int16(5), (np.int16, 16)], "out": out}
    tiles = {"negate": np.True_, "x": cudrv.TensorMap(x, (8, 32), 128), "factor": BF16.type(1.5), "target": target}
    kernel = get_kernel("load_box")
    cudrv.launch_kernel(kernel, grid=1, block=256, arguments={"tiles": tiles}, outputs=[out], stream=stream)


def launch_exchange(out, stream):
    options = {"grid": 8, "block": 1, "cluster": 4, "shared_bytes": 227 << 10}
    cudrv.launch_kernel(get_kernel("exchange"), arguments=[out, 227 << 8], outputs=[out], **options, stream=stream)


def test_random_counts_strides_and_factors(stream):
    rng, allocator = np.random.default_rng(0), GuardedAllocator(stream)
    host = make_normal_array((3000,), F32)
    x = allocator.copy_of(host)
    for count in [0, *rng.integers(1, 1000, 20).tolist()]:
        stride, factor = int(rng.choice([1, 3, -1, -2])), float(rng.standard_normal())
        out = allocator.array((count,), F32)
        launch_scale(x[::stride], stride, out, factor, stream)
        assert_same_bits(out.numpy(stream=stream), np.float32(factor) * host[::stride][:count])
    allocator.assert_intact()


def test_repeated_calls_distinguish_signed_zeros_and_null_pointers(stream):
    x, out = cudrv.to_device(np.ones(1, F32), stream=stream), cudrv.empty(1, F32, stream=stream)
    for factor, bias, expected in [(0.0, None, 0.0)] * 3 + [(-0.0, None, -0.0), (0.0, x, 1.0)]:
        launch_scale(x, 1, out, factor, stream, bias)
        assert_same_bits(out.numpy(stream=stream), np.array([expected], F32))


@pytest.mark.sanitize
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_struct_with_a_tensor_map_and_a_cluster_with_all_shared_memory(stream, tmp_path, is_exported):
    allocator = GuardedAllocator(stream)
    host = make_normal_array((10, 64), F32)
    x, out, ranks = allocator.copy_of(host), allocator.array((8, 32), F32), allocator.array((8,), I32)
    if is_exported:
        with cudrv.export_bundle(tmp_path, "user") as planning:
            placeholders = [cudrv.empty(each.shape, each.dtype, stream=planning) for each in (x, out, ranks)]
            launch_load_box(*placeholders[:2], planning)
            launch_exchange(placeholders[2], planning)
        bundle = cudrv.load_bundle(tmp_path / "user")
        bundle.run("load_box", tiles_x=x, tiles_target_out=out, stream=stream)
        bundle.run("exchange", argument_0=ranks, stream=stream)
    else:
        launch_load_box(x, out, stream)
        launch_exchange(ranks, stream)
    assert_same_bits(out.numpy(stream=stream), np.float32(-1.5) * np.pad(host, [(0, 3), (0, 0)])[5:, 16:48])
    assert ranks.numpy(stream=stream).tolist() == [1, 2, 3, 0, 5, 6, 7, 4]
    allocator.assert_intact()


@pytest.mark.parametrize("entry", ["copy_without_wait", "copy_with_wait"])
def test_every_replay_reads_the_result_of_a_slow_built_in_op(stream, entry):
    source, result = (cudrv.zeros(1 << 25, I32, stream=stream) for _ in range(2))
    out = cudrv.empty(32, I32, stream=stream)
    options = {"grid": 1, "block": 32, "dependent_launch": entry == "copy_with_wait"}
    with cudrv.capture(stream) as graph:
        cudrv.copy_array(source, out=result, stream=stream)
        cudrv.launch_kernel(get_kernel(entry), arguments=[result[-32:], out], outputs=[out], **options, stream=stream)
        final = cudrv.copy_array(out, stream=stream)
    for value in range(1, 21):
        source[-32:].copy_from([value] * 32, stream=stream)
        graph.replay(stream=stream)
        assert final.numpy(stream=stream).tolist() == [value] * 32


def test_a_dropped_operand_and_kernel_outlive_their_graph(stream):
    host = make_normal_array((256,), F32)
    out = cudrv.empty(256, F32, stream=stream)
    x = cudrv.to_device(host, stream=stream)
    with cudrv.capture(stream) as graph:
        launch_scale(x, 1, out, 2.0, stream)
    del x
    get_kernel.cache_clear()
    gc.collect()
    cudrv.to_device(np.full(1024, POISON, U8), stream=stream)
    graph.replay(stream=stream)
    assert_same_bits(out.numpy(stream=stream), 2 * host)


def test_only_an_output_tensor_s_version_is_incremented(torch):
    x, out = torch.arange(200.0, device="cuda"), torch.empty(100, device="cuda")
    versions = x._version, out._version
    for _ in range(3):
        launch_scale(x[::2], 2, out, 3.0, torch.cuda.current_stream())
    assert (x._version, out._version) == (versions[0], versions[1] + 3)
    assert torch.equal(out, 3 * x[::2])
