"""Finds a call's plan: by its exact sizes, then by its size class, and otherwise from the planner."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import ArraySpec
from cudrv.core.codegen import defer_call
from cudrv.core.dtypes import is_torch_dtype
from cudrv.core.plan import CACHED_PLANS, DeviceProperties, Plan
from cudrv.core.plan_builder import VARIABLE_OPTIONS, PlanBuilder, Planner
from cudrv.core.plan_tree import PlanTree, extract_integers
from cudrv.core.symbolic import list_symbols, map_leaves, maximum
from cudrv.runtime.bounded_cache import BoundedCache
from cudrv.runtime.creation import is_on_device
from cudrv.runtime.signature import ArraySignature

# Results share an allocation, and each starts on this many bytes.
RESULT_ALIGNMENT = 256

_IMMUTABLE_TYPES = int, float, str, type, type(None), np.generic, np.dtype


class BoundPlan:
    """The plan of a size class, with its values for one call.

    `numbers` are the values of `list_symbols(plan.launches)`. `missing_operands` are those that the runtime supplies.
    Each has its offset among the results, or None if it is a constant or the workspace. `is_repeated` means that an
    earlier call had the same sizes. Only then is anything cached by them, since most token counts do not recur soon.
    """

    __slots__ = ("constants", "is_repeated", "layout", "missing_operands", "numbers", "plan", "result_bytes")

    numbers: tuple[int, ...]
    missing_operands: list[tuple[str, ArraySignature, int | None]]
    result_bytes: int
    constants: dict[str, tuple[int, ...]]

    def __init__(self, plan: Plan, values: tuple[Any, ...], is_repeated: bool) -> None:
        self.plan = plan
        self.numbers, self.missing_operands, self.result_bytes, self.constants, self.layout = values
        self.is_repeated = is_repeated


bound_plans = BoundedCache[Hashable, BoundPlan](CACHED_PLANS)
plan_trees = BoundedCache[Hashable, PlanTree](CACHED_PLANS)
_recent_key_hashes: set[int] = set()


def get_bound_plan(
    planner: Planner, properties: DeviceProperties, operands: dict[str, ArraySignature], options: tuple[Any, ...]
) -> BoundPlan:
    """`operands` are those that the caller gave."""
    sizes: list[int] = []
    # With the options' types, since 8.0 equals 8 but is no valid count.
    key_parts: list[object] = [*options, *map(type, options), planner, properties, *operands]
    for signature in operands.values():
        shape, dtype, strides, aligned = signature.spec
        sizes += shape
        sizes += strides
        key_parts += len(shape), dtype, aligned, signature.readonly
    for index in getattr(planner, VARIABLE_OPTIONS, ()):
        if options[index] is not None:
            key_parts[index] = extract_integers(options[index], sizes)
    tree_key = tuple(key_parts)
    try:
        tree = plan_trees.get(tree_key)
    except TypeError:  # an option that cannot be hashed
        return _bind_uncached(planner, properties, operands, options)
    if tree is None:
        if not _is_immutable(options):
            return _bind_uncached(planner, properties, operands, options)
        tree = plan_trees.store(tree_key, PlanTree(sizes))

    key = tree, tuple(sizes)
    key_hash = hash(key)
    is_repeated = key_hash in _recent_key_hashes
    if is_repeated and (bound_plan := bound_plans.get(key)):
        return bound_plan
    if not tree.covers(sizes):
        tree = plan_trees.store(tree_key, tree.widen(sizes))
    plan, values = tree.get_plan(sizes, functools.partial(_plan_sizes, planner, properties, operands, options))
    bound_plan = BoundPlan(plan, values, is_repeated)
    if is_repeated:
        return bound_plans.store(key, bound_plan)
    if len(_recent_key_hashes) >= 4 * CACHED_PLANS:
        _recent_key_hashes.clear()
    _recent_key_hashes.add(key_hash)
    return bound_plan


def build_plan(
    planner: Planner, properties: DeviceProperties, operands: Mapping[str, ArraySignature], options: Sequence[Any]
) -> Plan:
    """Runs the planner, with no cache."""
    plan = PlanBuilder({name: signature.spec for name, signature in operands.items()}, properties).build(
        planner, options
    )
    for name in plan.written:
        if name in operands and operands[name].readonly:
            raise ValueError(f"{name} is read-only; an output must be writable")
    if os.environ.get("CUDRV_PRINT_CONFIG") == "1":
        for launch in plan.launches:
            print(f"cudrv: {planner.__name__.removeprefix('plan_')}: {launch}", file=sys.stderr)
    return plan


def _plan_sizes(
    planner: Planner,
    properties: DeviceProperties,
    operands: Mapping[str, ArraySignature],
    options: tuple[Any, ...],
    traced_sizes: Sequence[Any],
) -> tuple[Plan, tuple[Any, ...]]:
    """Plans the call with each of its sizes replaced, in the order in which `get_bound_plan` lists them."""
    sizes = iter(traced_sizes)
    traced_operands = {}
    for name, signature in operands.items():
        shape, dtype, strides, aligned = signature.spec
        traced_shape = tuple(next(sizes) for _ in shape)
        traced_strides = tuple(next(sizes) for _ in strides)
        traced_operands[name] = ArraySignature(
            ArraySpec(traced_shape, dtype, traced_strides, aligned), signature.readonly
        )
    traced_options = list(options)
    for index in getattr(planner, VARIABLE_OPTIONS, ()):
        traced_options[index] = map_leaves(options[index], int, lambda _: next(sizes))
    plan = build_plan(planner, properties, traced_operands, traced_options)
    return plan, _list_plan_values(plan, operands)


def _list_plan_values(plan: Plan, given_operands: Mapping[str, ArraySignature]) -> tuple[Any, ...]:
    """The `values` of a BoundPlan, with Symbols in them."""
    missing_operands = []
    result_bytes = 0
    for name, spec in plan.operands.items():
        if name in given_operands:
            continue
        is_result = name != "workspace" and name not in plan.constants
        missing_operands.append((name, defer_call(ArraySignature, spec, False), result_bytes if is_result else None))
        if is_result:
            # An empty result gets an address of its own too.
            result_bytes += round_up(maximum(spec.nbytes, 1), RESULT_ALIGNMENT)
    return tuple(list_symbols(plan.launches)), missing_operands, result_bytes, plan.constants, plan.layout


def _bind_uncached(
    planner: Planner, properties: DeviceProperties, operands: dict[str, ArraySignature], options: tuple[Any, ...]
) -> BoundPlan:
    _check_on_host(planner, options)
    plan = build_plan(planner, properties, operands, options)
    return BoundPlan(plan, _list_plan_values(plan, operands), is_repeated=False)


def _is_immutable(option: Any) -> bool:
    """A tensor is hashed by its identity, so a cache would miss a change of its value."""
    if isinstance(option, _IMMUTABLE_TYPES) or is_torch_dtype(option):
        return True
    if isinstance(option, tuple):
        return all(map(_is_immutable, option))
    return dataclasses.is_dataclass(option) and bool(option.__dataclass_params__.frozen)  # type: ignore[union-attr]


def _check_on_host(planner: Planner, options: tuple[Any, ...]) -> None:
    """Reading a device scalar would wait for the GPU."""
    _, *option_names = inspect.signature(planner).parameters
    for name, option in zip(option_names, options, strict=False):
        if is_on_device(option):
            raise TypeError(f"{name} is a {type(option).__name__} on the GPU; it must be a host value")
