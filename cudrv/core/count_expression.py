"""Evaluates and simplifies an expression of one variable, the token count, at many counts at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudrv.core.symbolic import VARIABLE, Expression, Symbol

type Counts = NDArray[np.int64]

TOKEN_COUNT: Expression = VARIABLE, 0

_UFUNCS: dict[str, Any] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "less": np.less,
    "equal": np.equal,
}
_POWERS_OF_TWO = 1 << np.arange(63)


def get_expression(size: Any) -> Expression:
    """Of a Symbol or an integer."""
    return size.expression if type(size) is Symbol else int(size)


def evaluate_counts(expression: Expression, counts: Counts) -> Counts:
    """The value at each of `counts`. Raises ValueError where the generated C would have undefined behavior."""
    return np.broadcast_to(_evaluate_node(expression, counts), counts.shape)


def get_maximum(size: Any, counts: Counts) -> int:
    """The largest value of a Symbol or an integer."""
    return int(evaluate_counts(get_expression(size), counts).max())


def check_counts(is_valid: Any, counts: Counts, message: str) -> None:
    """Raises ValueError with the first count at which the array `is_valid` is false."""
    if not np.all(is_valid):
        raise ValueError(f"at token_count {counts[np.argmin(is_valid)]}: {message}")


def simplify_expression(expression: Expression, counts: Counts) -> Expression:
    """An expression with the same values at `counts`, which are sorted. Its affine parts become `n * a + b`."""
    if isinstance(expression, int):
        return expression
    values = evaluate_counts(expression, counts)
    first_count, first_value = int(counts[0]), int(values[0])
    slope = (int(values[-1]) - first_value) // max(int(counts[-1]) - first_count, 1)
    if np.array_equal(values, first_value + slope * (counts - first_count)):
        return _make_affine_expression(slope, first_value - slope * first_count)
    name, *operands = expression
    for operand in operands:
        if np.array_equal(evaluate_counts(operand, counts), values):
            return simplify_expression(operand, counts)
    return name, *(simplify_expression(operand, counts) for operand in operands)


def _make_affine_expression(slope: int, intercept: int) -> Expression:
    if slope == 0:
        return intercept
    product = TOKEN_COUNT if slope == 1 else ("multiply", TOKEN_COUNT, slope)
    return ("add", product, intercept) if intercept else product


def _evaluate_node(expression: Expression, counts: Counts) -> Any:
    if isinstance(expression, int):
        return expression
    name, *operands = expression
    if name == VARIABLE:
        return counts
    values = [_evaluate_node(operand, counts) for operand in operands]
    if name == "bit_length":
        return np.searchsorted(_POWERS_OF_TWO, np.abs(values[0]), side="right")
    if name in ("floor_divide", "remainder"):
        check_counts(values[1] != 0, counts, "a size is divided by zero")
    elif name in ("add", "subtract", "multiply"):
        estimate = _UFUNCS[name](*values, dtype=np.float64)
        check_counts(np.abs(estimate) < 2.0**63, counts, "a size does not fit in int64")
    return _UFUNCS[name](*values).astype(np.int64, copy=False)
