"""The plan of an op at every token count of an export, combined from the plans of its size classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.core.count_expression import Counts, evaluate_counts, get_expression, get_maximum, simplify_expression
from cudrv.core.dtypes import U8
from cudrv.core.plan import Launch, Plan, SymbolicScalar
from cudrv.core.symbolic import Expression, Symbol, get_field_values, map_leaves, minimum
from cudrv.core.token_range import SizeClass, TokenRange, make_size

type LaunchClass = SizeClass[tuple[Launch, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class VariablePlan(Plan):
    """A plan whose Symbols are expressions of the token count. `launches` are those of all classes together."""

    size_classes: tuple[LaunchClass, ...] = ()
    max_token_count: int = 0


def list_counts(plan: Plan) -> Counts:
    """A fixed plan counts as having the one token count 0."""
    return np.arange(plan.max_token_count + 1 if isinstance(plan, VariablePlan) else 1)


def list_size_classes(plan: Plan) -> tuple[LaunchClass, ...]:
    return plan.size_classes if isinstance(plan, VariablePlan) else (SizeClass(list_counts(plan), (), plan.launches),)


def make_span_expression(spec: ArraySpec, counts: Counts) -> Expression:
    """`spec.span_bytes`, which would branch on the token count."""
    reach = sum((length - 1) * abs(stride) for length, stride in zip(spec.shape, spec.strides, strict=True))
    span_bytes = minimum(spec.size, 1) * (reach + 1) * spec.dtype.itemsize
    shortest = spec.nbytes if _are_equal(span_bytes, spec.nbytes, counts) else span_bytes
    return simplify_expression(get_expression(shortest), counts)


def combine_plans(
    classes: Sequence[SizeClass[Plan]], given: Mapping[str, ArraySpec], token_range: TokenRange
) -> VariablePlan:
    """`given` are the caller's operands. The result also has every operand that any class declares."""

    def find_common_value(description: str, values: Sequence[Any]) -> Any:
        return token_range.import_sizes(_find_common_value(description, values, classes))

    plans = [size_class.value for size_class in classes]
    operands = dict(given)
    constants = {}
    for name in dict.fromkeys(name for plan in reversed(plans) for name in plan.operands if name not in given):
        specs = [plan.operands.get(name) for plan in plans]
        if name == "workspace":
            sizes = [get_maximum(spec.nbytes, each.counts) for spec, each in zip(specs, classes, strict=True) if spec]
            operands[name] = ArraySpec.dense((max(sizes),), U8)
        else:
            operands[name] = find_common_value(f"the shape of {name}", specs)
        if any(name in plan.constants for plan in plans):
            constants[name] = find_common_value(f"the values of {name}", [plan.constants.get(name) for plan in plans])
    size_classes = tuple(map(_simplify_launches, _merge_neighbors(classes)))
    return VariablePlan(
        launches=tuple(launch for size_class in size_classes for launch in size_class.value),
        operands=operands,
        written=tuple(name for name in operands if any(name in plan.written for plan in plans)),
        accumulated=tuple(name for name in operands if any(name in plan.accumulated for plan in plans)),
        constants=constants,
        waits=any(plan.waits for plan in plans),
        layout=find_common_value("the result's layout", [plan.layout for plan in plans]),
        size_classes=size_classes,
        max_token_count=token_range.token_count.value,
    )


def _find_common_value(description: str, values: Sequence[Any], classes: Sequence[SizeClass[Plan]]) -> Any:
    """The one of `values` that is right for every class whose value is not None."""
    defined_values = [(value, each.counts) for value, each in zip(values, classes, strict=True) if value is not None]
    for candidate, _ in reversed(defined_values):
        if all(_are_equal(candidate, value, counts) for value, counts in defined_values):
            return candidate
    if defined_values:
        raise ValueError(f"no single expression of token_count gives {description}; export this op with fixed shapes")
    return None


def _merge_neighbors(classes: Sequence[SizeClass[Plan]]) -> list[LaunchClass]:
    """Two consecutive prefixes become one if the launches of either are right for both."""
    merged: list[LaunchClass] = []
    for counts, conditions, plan, is_prefix in classes:
        launches = plan.launches
        if is_prefix and merged and merged[-1].is_prefix:
            previous = merged[-1]
            if _are_equal(previous.value, launches, counts):
                launches = previous.value
            if _are_equal(launches, previous.value, previous.counts):
                counts = np.concatenate([merged.pop().counts, counts])
        merged.append(SizeClass(counts, conditions, launches, is_prefix))
    return merged


def _simplify_launches(size_class: LaunchClass) -> LaunchClass:
    def simplify_size(symbol: Symbol) -> Any:
        return make_size(simplify_expression(symbol.expression, size_class.counts), size_class.counts, symbol.trace)

    return size_class._replace(value=map_leaves(size_class.value, Symbol, simplify_size))


def _are_equal(left: Any, right: Any, counts: Counts) -> bool:
    """Whether two parts of plans have the same value at each of `counts`."""
    if left is right:
        return True
    if Symbol in (type(left), type(right)):
        return _are_sizes_equal(left, right, counts)
    if SymbolicScalar in (type(left), type(right)):
        if not all(isinstance(each, SymbolicScalar | np.generic) for each in (left, right)):
            return False
        left_size, right_size = (each.value if type(each) is SymbolicScalar else each.item() for each in (left, right))
        return left.dtype == right.dtype and _are_sizes_equal(left_size, right_size, counts)
    if type(left) is not type(right):
        return False
    if isinstance(left, np.generic):
        return bool(left.tobytes() == right.tobytes())
    if dataclasses.is_dataclass(left):
        return _are_equal(get_field_values(left), get_field_values(right), counts)
    if isinstance(left, dict):
        return _are_equal(list(left.items()), list(right.items()), counts)
    if isinstance(left, tuple | list):
        return len(left) == len(right) and all(_are_equal(*pair, counts) for pair in zip(left, right, strict=True))
    return bool(left == right)


def _are_sizes_equal(left: Any, right: Any, counts: Counts) -> bool:
    if not (isinstance(left, int | Symbol) and isinstance(right, int | Symbol)):
        return False
    expressions = get_expression(left), get_expression(right)
    try:
        return expressions[0] == expressions[1] or bool(evaluate_counts(("equal", *expressions), counts).all())
    except ValueError:  # an expression that is undefined outside its own class
        return False
