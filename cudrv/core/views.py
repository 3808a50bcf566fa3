"""The arithmetic of slices and reshapes. In an export, a length or an index may depend on the token count."""

import math
import operator
from typing import Any

from cudrv.core.arithmetic import ceil_div
from cudrv.core.count_expression import get_expression, simplify_expression
from cudrv.core.symbolic import Symbol, maximum, minimum, to_index
from cudrv.core.token_range import find_token_range, holds_at_all_counts, make_size


def select_indices(key: Any, length: Any) -> tuple[int, int | None, int]:
    """The first index, the count and the step that `key` selects on an axis. The count is None for an integer."""
    is_slice = type(key) is slice
    if type(length) is Symbol or Symbol in ((type(key.start), type(key.stop)) if is_slice else (type(key),)):
        return _select_symbolic_slice(key, length) if is_slice else (_select_symbolic_index(key, length), None, 0)
    selection = range(length)[key]
    return (selection.start, len(selection), selection.step) if is_slice else (selection, None, 0)


def infer_length(size: int, other_lengths: list[Any]) -> Any:
    """The length that -1 stands for in a reshape."""
    divisor: Any = math.prod(other_lengths)
    length = size // maximum(divisor, 1)
    if type(divisor) is not Symbol or (token_range := find_token_range(divisor)) is None:
        return length
    # With no tokens any length fits, so the other counts decide.
    expression = simplify_expression(get_expression(length), token_range.counts[1:])
    return make_size(expression, token_range.counts, token_range)


def _select_symbolic_index(key: Any, length: int) -> int:
    index = to_index(key)
    if not holds_at_all_counts(lambda sizes: -sizes[1] <= sizes[0] < sizes[1], (index, length)):
        raise IndexError("an index must be within its axis at every token_count, 0 included; use a slice instead")
    return index % length


def _select_symbolic_slice(key: slice, length: int) -> tuple[int, int, int]:
    """As `slice.indices`."""
    step = 1 if key.step is None else operator.index(key.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def clamp_bound(bound: Any, default: int) -> int:
        if bound is None:
            return default
        index = to_index(bound)
        return maximum(index + length, lowest) if index < 0 else minimum(index, highest)

    start = clamp_bound(key.start, lowest if step > 0 else highest)
    stop = clamp_bound(key.stop, highest if step > 0 else lowest)
    distance = stop - start if step > 0 else start - stop
    return start, maximum(ceil_div(distance, abs(step)), 0), step
