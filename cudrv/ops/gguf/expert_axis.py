"""The optional first axis of a weight, which holds one matrix per expert. `expert_count` is None without it."""

import operator
from typing import SupportsIndex

from cudrv.core.array_spec import Shape, ShapeLike
from cudrv.core.validation import to_shape
from cudrv.ops.gguf.spec import WeightLayout


def split_expert_axis(quant: str, shape: ShapeLike) -> tuple[WeightLayout, int | None]:
    """Returns the layout of one matrix, and the expert count. Raises ValueError for an unsupported argument."""
    shape = to_shape(shape)
    if len(shape) == 3:
        return WeightLayout.from_shape(quant, shape[1:]), shape[0]
    return WeightLayout.from_shape(quant, shape), None


def add_expert_axis(shape: Shape, expert_count: int | None) -> Shape:
    return shape if expert_count is None else (expert_count, *shape)


def to_expert_index(expert: SupportsIndex, weight_shape: Shape) -> int:
    """Raises TypeError or IndexError unless `expert` selects a matrix. A negative index counts from the end."""
    if len(weight_shape) != 3:
        raise TypeError(f"weight has shape {weight_shape}; only a weight with an expert axis can be indexed")
    try:
        index = operator.index(expert)
    except TypeError:
        raise TypeError(f"expert is {expert!r}; it must be an integer") from None
    if not -weight_shape[0] <= index < weight_shape[0]:
        raise IndexError(f"expert is {index}; the weight has {weight_shape[0]} experts")
    return index


def make_expert_axis_error(weight_shape: Shape) -> ValueError:
    """For an op that was given the matrices of all experts."""
    return ValueError(f"weight has shape {weight_shape}; it must be one matrix, such as weight[expert]")
