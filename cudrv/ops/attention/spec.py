"""The shapes of repeat_kv and its backward pass."""

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import FLOAT_TYPES, DType
from cudrv.core.validation import to_count, to_dtype

MAX_ROWS = 2**31 - 1
MAX_HEADS = 2**30
# With a vector size of 1, the blocks of one row must still fit in gridDim.y.
MAX_HEAD_DIM = 2**22


def infer_repeat_kv_shape(shape: Shape, dtype: DType, num_heads: int) -> Shape:
    """Validates the arguments of `repeat_kv`, and returns the shape of its output."""
    _check_input("kv", shape, dtype)
    num_heads = to_count("num_heads", num_heads, MAX_HEADS)
    if shape[1] == 0 or num_heads % shape[1]:
        raise ValueError(f"num_heads is {num_heads}; it must be a multiple of kv's {shape[1]} heads")
    return _make_output_shape("kv", shape, num_heads)


def infer_repeat_kv_backward_shape(shape: Shape, dtype: DType, num_kv_heads: int) -> Shape:
    """Validates the arguments of `repeat_kv_backward`, and returns the shape of its output."""
    _check_input("grad", shape, dtype)
    num_kv_heads = to_count("num_kv_heads", num_kv_heads, MAX_HEADS)
    if shape[1] == 0 or shape[1] % num_kv_heads:
        raise ValueError(f"num_kv_heads is {num_kv_heads}; grad's {shape[1]} heads must be a positive multiple of it")
    return _make_output_shape("grad", shape, num_kv_heads)


def _check_input(name: str, shape: Shape, dtype: DType) -> None:
    to_dtype(f"{name}.dtype", dtype, FLOAT_TYPES)
    if len(shape) != 4:
        raise ValueError(f"{name} has shape {shape}; it must be [batch, heads, seq, head_dim]")
    if shape[1] > MAX_HEADS:
        raise ValueError(f"{name} has shape {shape}; it may have at most {MAX_HEADS} heads")


def _make_output_shape(input_name: str, input_shape: Shape, head_count: int) -> Shape:
    batch_size, input_head_count, sequence_length, head_dim = input_shape
    kv_row_count = batch_size * min(head_count, input_head_count) * sequence_length
    if kv_row_count > MAX_ROWS or head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"{input_name} has shape {input_shape}; batch * kv_heads * seq must be at most {MAX_ROWS}, "
            f"and head_dim at most {MAX_HEAD_DIM}"
        )
    return batch_size, head_count, sequence_length, head_dim
