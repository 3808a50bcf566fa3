"""Expressions of the token count, as JSON and as C."""

from typing import Any

from cudrv.core.count_expression import TOKEN_COUNT
from cudrv.core.symbolic import Expression

VARIABLE_NAME = "token_count"

# header.h.in defines the functions. C's own division rounds toward zero.
_C_FORMATS = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "floor_divide": "{prefix}_floor_divide_({0}, {1})",
    "remainder": "{prefix}_remainder_({0}, {1})",
    "minimum": "{prefix}_minimum_({0}, {1})",
    "maximum": "{prefix}_maximum_({0}, {1})",
    "less": "(int64_t)({0} < {1})",
    "equal": "(int64_t)({0} == {1})",
    "bit_length": "{prefix}_bit_length_({0})",
}


def encode_expression(expression: Expression) -> Any:
    if isinstance(expression, int):
        return expression
    name, *operands = expression
    return VARIABLE_NAME if expression == TOKEN_COUNT else [name, *map(encode_expression, operands)]


def decode_expression(entry: Any) -> Expression:
    """Raises ValueError for anything but integers, the variable and the known operators."""
    if type(entry) is int:
        return entry
    if entry == VARIABLE_NAME:
        return TOKEN_COUNT
    match entry:
        case [str(name), *operands] if name in _C_FORMATS and len(operands) == (1 if name == "bit_length" else 2):
            return name, *map(decode_expression, operands)
    raise ValueError(f"{entry!r} is not an expression")


def format_expression(expression: Expression, prefix: str, variable: str = VARIABLE_NAME) -> str:
    """C that needs no further parentheses. `prefix` is the bundle's name, and `variable` an int64_t."""
    if isinstance(expression, int):
        return str(expression)
    if expression == TOKEN_COUNT:
        return variable
    name, *operands = expression
    return _C_FORMATS[name].format(*(format_expression(each, prefix, variable) for each in operands), prefix=prefix)
