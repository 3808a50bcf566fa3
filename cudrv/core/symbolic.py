"""Integers that record how they are used, so that one run of a planner serves a whole size class.

A Symbol has a value and the expression that gave it. Arithmetic builds larger expressions. Anything that needs a plain
value, such as a comparison or an index, records a guard. A plan made from Symbols is right for all values of the
variables at which every guard has its recorded outcome.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

# An integer, (VARIABLE, index), or (operator name, operand, ...).
type Expression = int | tuple[Any, ...]

VARIABLE = "variable"


class Operator(NamedTuple):
    function: Callable[..., Any]
    python_format: str


def minimum(*values: int) -> int:
    """`min` as an expression. The built-in would split the size class at each crossing."""
    return _reduce("minimum", min, values)


def maximum(*values: int) -> int:
    """`max` as an expression."""
    return _reduce("maximum", max, values)


OPERATORS = {
    "add": Operator(operator.add, "{0} + {1}"),
    "subtract": Operator(operator.sub, "{0} - {1}"),
    "multiply": Operator(operator.mul, "{0} * {1}"),
    "floor_divide": Operator(operator.floordiv, "{0} // {1}"),
    "remainder": Operator(operator.mod, "{0} % {1}"),
    "minimum": Operator(minimum, "{0} if {0} < {1} else {1}"),
    "maximum": Operator(maximum, "{0} if {0} > {1} else {1}"),
    "less": Operator(operator.lt, "{0} < {1}"),
    "equal": Operator(operator.eq, "{0} == {1}"),
    "bit_length": Operator(lambda value: value.bit_length(), "({0}).bit_length()"),
}


class Guard(NamedTuple):
    expression: Expression
    outcome: int


class Trace:
    """The guards of one run of a planner, in order."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.has_variables = False

    def make_variable(self, index: int, value: int) -> Symbol:
        self.has_variables = True
        return Symbol((VARIABLE, index), value, self)

    def specialize(self, expression: Expression, value: int) -> int:
        self.guards.append(Guard(expression, int(value)))
        return value


class Symbol:
    """Stands in for an `int`. It is no subclass, since C code would then read its value without a guard."""

    __slots__ = ("expression", "trace", "value")
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators

    def __init__(self, expression: Expression, value: int, trace: Trace) -> None:
        self.expression = expression
        self.value = value
        self.trace = trace

    def __repr__(self) -> str:
        return repr(self.value)

    def __index__(self) -> int:
        return self.trace.specialize(self.expression, self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not _compare("equal", self, 0)

    def __eq__(self, other: object) -> bool:
        return _compare("equal", self, other) if hasattr(other, "__index__") else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return _compare("less", self, other)

    def __gt__(self, other: Any) -> bool:
        return _compare("less", other, self)

    def __le__(self, other: Any) -> bool:
        return not _compare("less", other, self)

    def __ge__(self, other: Any) -> bool:
        return not _compare("less", self, other)

    def __add__(self, other: Any) -> Any:
        return _apply("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _apply("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return _apply("multiply", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _apply("floor_divide", other, self)

    def __mod__(self, other: Any) -> Any:
        return _apply("remainder", self, other)

    def __rmod__(self, other: Any) -> Any:
        return _apply("remainder", other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _apply("maximum", self, -self)

    __radd__ = __add__
    __rmul__ = __mul__

    def bit_length(self) -> int:
        return self.trace.specialize(("bit_length", self.expression), self.value.bit_length())


def evaluate(expression: Expression, variables: Sequence[Any]) -> Any:
    """The expression's value. It is a Symbol if the variables are."""
    if isinstance(expression, int):
        return expression
    name, *operands = expression
    if name == VARIABLE:
        return variables[operands[0]]
    return OPERATORS[name].function(*(evaluate(operand, variables) for operand in operands))


def map_leaves(value: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dictionaries and dataclasses, with each leaf of exactly this type converted."""
    value_type = type(value)
    if value_type is leaf_type:
        return convert(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(item, leaf_type, convert) for item in value]
        return value_type(*items) if hasattr(value, "_fields") else value_type(items)
    if value_type is dict:
        return {key: map_leaves(item, leaf_type, convert) for key, item in value.items()}
    if dataclasses.is_dataclass(value_type):
        return value_type(*(map_leaves(item, leaf_type, convert) for item in get_field_values(value)))
    return value


def get_field_values(instance: Any) -> list[Any]:
    """Of a dataclass, in the order of its constructor."""
    return [getattr(instance, name) for name in instance.__dataclass_fields__]


def list_symbols(value: Any) -> list[Symbol]:
    symbols: list[Symbol] = []
    map_leaves(value, Symbol, lambda symbol: symbols.append(symbol) or symbol)  # type: ignore[func-returns-value]
    return symbols


def to_index(value: Any) -> int:
    """`operator.index`, except that a Symbol stays one."""
    return value if type(value) is Symbol else operator.index(value)  # type: ignore[return-value]


def _split(value: Any) -> tuple[Expression, int]:
    if type(value) is Symbol:
        return value.expression, value.value
    constant = int(operator.index(value))
    return constant, constant


def _apply(name: str, left: Any, right: Any) -> Any:
    if not (hasattr(left, "__index__") and hasattr(right, "__index__")):
        return NotImplemented
    (left_expression, left_value), (right_expression, right_value) = _split(left), _split(right)
    if (name, right_expression) in (("add", 0), ("subtract", 0), ("multiply", 1), ("floor_divide", 1)):
        return left
    if (name, left_expression) in (("add", 0), ("multiply", 1)):
        return right
    if (name, right_expression) in (("multiply", 0), ("remainder", 1)):
        return 0
    trace = (left if type(left) is Symbol else right).trace
    return Symbol((name, left_expression, right_expression), OPERATORS[name].function(left_value, right_value), trace)


def _compare(name: str, left: Any, right: Any) -> bool:
    comparison = _apply(name, left, right)
    if comparison is NotImplemented:
        raise TypeError(f"a size cannot be compared with {left!r} or {right!r}; both must be integers")
    return bool(comparison.trace.specialize(comparison.expression, comparison.value))


def _reduce(name: str, function: Callable[..., int], values: Sequence[Any]) -> int:
    symbols = [value for value in values if type(value) is Symbol]
    if not symbols:
        return function(values)
    constants = [value for value in values if type(value) is not Symbol]
    operands = [*symbols, function(constants)] if constants else symbols
    # Pairwise, so that a long list gives a shallow expression.
    while len(operands) > 1:
        pairs = [_apply(name, left, right) for left, right in zip(operands[::2], operands[1::2], strict=False)]
        operands = pairs + operands[2 * len(pairs) :]
    return cast(int, operands[0])
