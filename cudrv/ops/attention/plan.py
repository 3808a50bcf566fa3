"""Plans for repeat_kv and its backward pass."""

import math

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec, get_vector_size
from cudrv.core.dtypes import F16, F32, DType
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.ops.attention.spec import infer_repeat_kv_backward_shape, infer_repeat_kv_shape

THREAD_COUNTS = 128, 256, 512
MAX_THREADS = THREAD_COUNTS[-1]
# With fewer bytes per block, the block launch rate limits the kernel.
MIN_BLOCK_BYTES = 6 << 10


def plan_repeat_kv(builder: PlanBuilder, num_heads: int) -> list[Launch]:
    kv = builder.get_input("kv")
    out = builder.declare_output("out", infer_repeat_kv_shape(kv.shape, kv.dtype, num_heads), kv.dtype)
    return [make_repeat_kv_launch("kv", kv, "out", out)] if out.size else []


def plan_repeat_kv_backward(builder: PlanBuilder, num_kv_heads: int) -> list[Launch]:
    grad = builder.get_input("grad")
    out_shape = infer_repeat_kv_backward_shape(grad.shape, grad.dtype, num_kv_heads)
    out = builder.declare_output("out", out_shape, grad.dtype)
    if out.size == 0:
        return []
    if grad.shape == out.shape:
        return [make_repeat_kv_launch("grad", grad, "out", out)]
    return [_make_launch("repeat_kv_backward", grad.dtype, out, grad, out=Pointer("out"), grad=Pointer("grad"))]


def make_repeat_kv_launch(kv_name: str, kv: ArraySpec, out_name: str, out: ArraySpec) -> Launch:
    """The launch of repeat_kv on two named operands. With equal head counts, it copies between any two layouts."""
    # A copy depends only on the element size, so bf16 uses the fp16 variants.
    dtype = F32 if kv.dtype == F32 else F16
    return _make_launch("repeat_kv", dtype, kv, out, kv=Pointer(kv_name), out=Pointer(out_name))


def _make_launch(kernel: str, dtype: DType, kv: ArraySpec, query: ArraySpec, /, **pointers: Pointer) -> Launch:
    """Launches one thread for each vector of `kv`. `query` is the operand that has the repeated heads."""
    _, kv_head_count, sequence_length, head_dim = kv.shape
    row_count = math.prod(kv.shape[:3])
    group_size = query.shape[1] // kv_head_count
    layout = {
        "row_count": row_count,
        "head_dim": head_dim,
        "sequence_length": sequence_length,
        "kv_head_count": kv_head_count,
        "group_size": group_size,
        "kv_strides": _make_stride_fields(kv),
        "query_strides": _make_stride_fields(query),
    }
    vector_size = get_vector_size(kv, query)
    thread_count = _select_thread_count(vector_size * dtype.itemsize * (1 + group_size))
    threads_per_row = min(head_dim // vector_size, thread_count)
    rows_per_block = thread_count // threads_per_row
    return Launch(
        Variant.from_defines(kernel, DTYPE=TYPE_NAMES[dtype], VECTOR_SIZE=vector_size, THREADS=MAX_THREADS),
        grid=(ceil_div(row_count, rows_per_block), ceil_div(head_dim, threads_per_row * vector_size)),
        block=(threads_per_row, rows_per_block),
        arguments=(build_parameters(kernel, **pointers, layout=layout),),
    )


def _select_thread_count(bytes_per_thread: int) -> int:
    """The smallest block that moves MIN_BLOCK_BYTES."""
    return next((count for count in THREAD_COUNTS if count * bytes_per_thread >= MIN_BLOCK_BYTES), MAX_THREADS)


def _make_stride_fields(spec: ArraySpec) -> dict[str, int]:
    return {"sequence": spec.strides[0], "head": spec.strides[1], "token": spec.strides[2]}
