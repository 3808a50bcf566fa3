"""The plan of one launch of a user's kernel."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.arithmetic import round_up
from cudrv.core.cubin import MAX_BLOCK_THREADS
from cudrv.core.plan import (
    MAX_GRID_Y,
    MAX_SHARED_BYTES,
    TENSOR_MAP_BYTES,
    Argument,
    Launch,
    Pointer,
    Struct,
    StructField,
    SymbolicScalar,
    TensorMap,
)
from cudrv.core.plan_builder import PlanBuilder, Planner, with_variable_options
from cudrv.core.symbolic import Symbol
from cudrv.core.validation import check_flags, check_identifier, to_count
from cudrv.ops.user_kernel.arguments import Form, PointerForm, StructForm, TensorMapForm
from cudrv.ops.user_kernel.signature import CompiledKernel, Kind, Parameter
from cudrv.ops.user_kernel.tensor_map import make_tma_view

MAX_GRID = 2**31 - 1, MAX_GRID_Y, MAX_GRID_Y
MAX_BLOCK = MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64
POINTER_BYTES = 8
TENSOR_MAP_ALIGNMENT = 64
# An operand's name is a keyword argument of `Bundle.run`, and a member of a struct in C and C++.
RESERVED_OPERAND_NAMES = re.compile(
    "stream|token_count|CUdeviceptr|NULL|alignas|alignof|and|asm|auto|bitand|bitor|bool|break|case|catch|char|class|"
    "compl|concept|const|consteval|constexpr|constinit|continue|decltype|default|delete|do|double|else|enum|explicit|"
    "export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|nullptr|operator|"
    "or|private|protected|public|register|requires|restrict|return|short|signed|sizeof|static|struct|switch|template|"
    "this|throw|true|try|typedef|typeid|typename|typeof|union|unsigned|using|virtual|void|volatile|while|xor"
)

type Dimensions = tuple[int, ...]


class _Value(NamedTuple):
    """An argument or a member. `kinds` are those of the parameters that it may be passed to."""

    argument: Argument
    size: int
    alignment: int
    kinds: tuple[Kind, ...]
    description: str


def make_planner(kernel: CompiledKernel) -> Planner:
    """Each kernel has its own planner, whose name is that of an exported step."""

    @with_variable_options("grid", "block", "shared_bytes", "values")
    def plan_launch(
        builder: PlanBuilder,
        grid: Dimensions,
        block: Dimensions,
        shared_bytes: int,
        cluster: int,
        dependent_launch: bool,
        forms: StructForm,
        values: tuple[int, ...],
        output_names: tuple[str, ...],
    ) -> list[Launch]:
        _check_block(kernel, block, shared_bytes)
        _check_dimensions("grid", grid, MAX_GRID, 0)
        cluster = _select_cluster(kernel, grid, cluster, builder.properties.max_cluster_size)
        _check_dependent_launch(kernel, dependent_launch)
        is_empty = any(length == 0 for length in grid)
        arguments = _ArgumentBuilder(builder, iter(values), is_empty).build_arguments(kernel, forms)
        for name in output_names:
            spec = builder.get_strided_input(name)
            builder.declare_strided_output(name, spec.shape, spec.dtype)
        if is_empty:
            return []
        return [Launch(kernel.cubin, grid, block, arguments, shared_bytes, cluster, bool(dependent_launch))]

    plan_launch.__name__ = f"plan_{kernel.cubin.kernel}"
    return plan_launch


def _check_dimensions(name: str, lengths: Dimensions, limits: Dimensions, minimum: int) -> None:
    if not 1 <= len(lengths) <= len(limits):
        raise ValueError(f"{name} is {lengths}; it must have from 1 to {len(limits)} lengths")
    for axis, length in enumerate(lengths):
        to_count(f"{name}[{axis}]", length, limits[axis], minimum)


def _check_block(kernel: CompiledKernel, block: Dimensions, shared_bytes: int) -> None:
    _check_dimensions("block", block, MAX_BLOCK, 1)
    attributes = kernel.attributes
    if math.prod(block) > attributes.max_threads:
        raise ValueError(
            f"block is {block}; {kernel.cubin.kernel} allows at most {attributes.max_threads} threads, "
            f"by its registers, its __launch_bounds__ and the limit of {MAX_BLOCK_THREADS}"
        )
    to_count("shared_bytes", shared_bytes, MAX_SHARED_BYTES - attributes.static_shared_bytes, 0)


def _select_cluster(kernel: CompiledKernel, grid: Dimensions, cluster: int, max_cluster_size: int) -> int:
    """The value of `Launch.cluster`. A shape with y or z comes from the cubin alone."""
    to_count("cluster", cluster, max_cluster_size)
    shape = kernel.attributes.cluster_shape or (cluster, 1, 1)
    if cluster > 1 and shape != (cluster, 1, 1):
        raise ValueError(f"cluster is {cluster}; omit it, since {kernel.cubin.kernel} has __cluster_dims__{shape}")
    to_count("the size of __cluster_dims__", math.prod(shape), max_cluster_size)
    if any(length % divisor for length, divisor in zip((*grid, 1, 1), shape, strict=False)):
        raise ValueError(f"grid is {grid}; it counts blocks, and must be a multiple of the cluster's shape {shape}")
    return shape[0] if shape[1:] == (1, 1) else 1


def _check_dependent_launch(kernel: CompiledKernel, dependent_launch: bool) -> None:
    """A kernel that starts early and never waits also lets the next kernel overtake the previous one."""
    check_flags(dependent_launch=dependent_launch)
    if dependent_launch and not kernel.attributes.has_grid_dependency_wait:
        raise ValueError(
            f"dependent_launch is true, but {kernel.cubin.kernel} never calls wait_grid_dependency(); "
            "a kernel that starts early must call it before it accesses global memory or exits"
        )


class _ArgumentBuilder:
    """Without a launch, `is_empty`, no tensor map is encoded, so its array may be empty."""

    def __init__(self, builder: PlanBuilder, values: Iterator[Any], is_empty: bool) -> None:
        self._builder = builder
        self._values = values
        self._is_empty = is_empty

    def build_arguments(self, kernel: CompiledKernel, forms: StructForm) -> tuple[Argument, ...]:
        arguments = []
        for name, form, parameter in zip(*forms, kernel.parameters, strict=True):
            value = self._build_value(name, form)
            _check_parameter(kernel.cubin.kernel, name, value, parameter)
            arguments.append(value.argument)
        return tuple(arguments)

    def _build_value(self, name: str, form: Form) -> _Value:
        match form:
            case PointerForm(operand):
                pointer = np.uint64(0) if operand is None else Pointer(self._check_operand(operand))
                description = "a null pointer" if operand is None else "an array"
                return _Value(pointer, POINTER_BYTES, POINTER_BYTES, (Kind.POINTER,), description)
            case TensorMapForm(operand, box, swizzle):
                spec = self._builder.get_strided_input(self._check_operand(operand))
                view = spec if self._is_empty else make_tma_view(operand, spec, box, swizzle)
                tensor_map = TensorMap(operand, view, box, swizzle)
                return _Value(tensor_map, TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT, (Kind.STRUCT,), "a tensor map")
            case StructForm():
                return self._build_struct(name, form)
            case _:
                return self._build_scalar(name, np.dtype(form))

    def _build_struct(self, name: str, form: StructForm) -> _Value:
        """Lays the members out as C does."""
        fields: list[StructField] = []
        end, alignment = 0, 1
        for member_name, member_form in zip(*form, strict=True):
            member = self._build_value(f"{name}_{member_name}", member_form)
            offset = round_up(end, member.alignment)
            if isinstance(member.argument, Struct):
                for inner_name, inner_offset, value in member.argument.fields:
                    fields.append(StructField(f"{member_name}.{inner_name}", offset + inner_offset, value))
            else:
                fields.append(StructField(member_name, offset, member.argument))
            end = offset + member.size
            alignment = max(alignment, member.alignment)
        size = round_up(end, alignment)
        return _Value(Struct(size, tuple(fields)), size, alignment, (Kind.STRUCT,), "a struct")

    def _build_scalar(self, name: str, dtype: np.dtype[Any]) -> _Value:
        """A narrow float fits a struct such as `__half`, or the unsigned integer that holds its bits."""
        value = next(self._values)
        is_integer = dtype.kind in "biu"
        storage_dtype = dtype if is_integer else np.dtype(f"u{dtype.itemsize}")
        if is_integer:
            limits = (1, 0) if dtype.kind == "b" else (np.iinfo(dtype).max, np.iinfo(dtype).min)
            to_count(name, value, *limits)
            kinds = [Kind.SIGNED, Kind.UNSIGNED, Kind.BOOL]
        else:
            kinds = [Kind.FLOAT if dtype.itemsize >= 4 else Kind.UNSIGNED]
        scalar = SymbolicScalar(storage_dtype, value) if type(value) is Symbol else storage_dtype.type(value)
        return _Value(scalar, dtype.itemsize, dtype.itemsize, (*kinds, Kind.STRUCT), f"a scalar of type {dtype}")

    @staticmethod
    def _check_operand(name: str) -> str:
        check_identifier("the name of an array", name)
        if RESERVED_OPERAND_NAMES.fullmatch(name):
            raise ValueError(f"the name of an array is {name!r}, which is reserved; choose another")
        return name


def _check_parameter(entry: str, name: str, value: _Value, parameter: Parameter) -> None:
    if value.size != parameter.size or parameter.kind not in value.kinds:
        raise TypeError(
            f"{name} is {value.description}, of {value.size} bytes; "
            f"it must match that parameter of {entry}: {parameter}"
        )
