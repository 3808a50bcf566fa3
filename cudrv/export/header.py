"""Generates a bundle's C header. The code that is the same for every bundle is in header.h.in."""

import itertools
import string
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec
from cudrv.core.count_expression import evaluate_counts, get_expression, get_maximum
from cudrv.core.dtypes import I32
from cudrv.core.plan import (
    TENSOR_MAP_BYTES,
    Argument,
    Fault,
    FieldValue,
    Launch,
    Plan,
    Pointer,
    StatusWord,
    Struct,
    StructField,
    SymbolicScalar,
    TensorMap,
)
from cudrv.core.symbolic import Symbol, list_symbols
from cudrv.core.variable_plan import VariablePlan, list_counts, list_size_classes
from cudrv.export.c_text import (
    format_comment,
    format_guarded_block,
    format_initializer,
    format_long_initializer,
    format_string,
    indent_lines,
)
from cudrv.export.declarations import check_unique_names, declare_step
from cudrv.export.expressions import format_expression
from cudrv.runtime import compiler

WORD_BYTES = 8
FAULT_CODE_BYTES = 4


class _Constant(NamedTuple):
    """The int32 values to upload. If they depend on the token count, there is a row of `row_bytes` for each count."""

    values: tuple[int, ...]
    row_bytes: int = 0


def generate_header(name: str, steps: Mapping[str, Plan]) -> str:
    """Returns the C header of the bundle `name`, with one function for each of the decoded `steps`.

    Raises:
        ValueError: Two declarations would have the same C name.
    """
    template = resources.files(__package__).joinpath("header.h.in").read_text(encoding="utf-8")
    check_unique_names(name, steps, template)
    return _HeaderGenerator(name, steps).generate_text(template)


class _HeaderGenerator:
    def __init__(self, name: str, steps: Mapping[str, Plan]) -> None:
        self.name = name
        self.steps = steps
        self.launches = [launch for plan in steps.values() for launch in plan.launches]
        self.kernels = list(dict.fromkeys(launch.variant for launch in self.launches))
        values = [value for launch in self.launches for value in launch.field_values]
        self.fault_messages = list(dict.fromkeys(value.message for value in values if isinstance(value, Fault)))
        self.constants_by_operand = {
            (plan, operand): _make_constant(plan, operand) for plan in steps.values() for operand in plan.constants
        }
        self.constants = list(dict.fromkeys(self.constants_by_operand.values()))

    def generate_text(self, template: str) -> str:
        # A fault's code is its index in `formats`; 0 means no fault.
        formats = ["no fault (%lld)", *(_to_printf_format(message) for message in self.fault_messages)]
        loads = [line for index in range(len(self.kernels)) for line in self._generate_kernel_load(index)]
        loads += [line for index in range(len(self.constants)) for line in self._generate_constant_load(index)]
        return string.Template(template).substitute(
            name=self.name,
            # C has no empty arrays.
            kernel_count=max(len(self.kernels), 1),
            constant_count=max(len(self.constants), 1),
            max_argument_count=max([1, *(len(launch.arguments) for launch in self.launches)]),
            # With a buffer smaller than a tensor map, GCC warns about the copy of one, although it is unreachable.
            max_parameter_bytes=max([TENSOR_MAP_BYTES, *(_list_offsets(launch)[-1] for launch in self.launches)]),
            messages=", ".join(map(format_string, formats)),
            loads="".join(f"{line}\n" for line in indent_lines(loads)),
            steps="".join(self._generate_step(step, plan) for step, plan in self.steps.items()),
        )

    def _generate_kernel_load(self, index: int) -> list[str]:
        kernel = self.kernels[index]
        shared_bytes = max(
            get_maximum(launch.shared_bytes, size_class.counts)
            for plan in self.steps.values()
            for size_class in list_size_classes(plan)
            for launch in size_class.value
            if launch.variant == kernel
        )
        entry = format_string(kernel.kernel)
        words = _format_words(compiler.get_cubin(kernel))
        return format_guarded_block(
            f"static const uint64_t cubin[] ={format_long_initializer(words)};",
            f"error = {self.name}_load_kernel_(bundle, {index}, cubin, {entry}, {shared_bytes});",
        )

    def _generate_constant_load(self, index: int) -> list[str]:
        return format_guarded_block(
            f"static const int32_t values[] ={format_long_initializer(self.constants[index].values)};",
            f"error = {self.name}_upload_constant_(bundle->constants + {index}, values, sizeof values);",
        )

    def _generate_step(self, step: str, plan: Plan) -> str:
        function = f"{self.name}_{step}"
        parameters = f"const {self.name}_bundle *bundle, const {function}_operands *operands"
        body = [f"CUresult error = {self.name}_check_state_(bundle, stream, {plan.waits:d});", "(void)operands;"]
        token_count = "0"
        if isinstance(plan, VariablePlan):
            token_count = "token_count"
            parameters += ", int64_t token_count"
            body.append(
                f"if (token_count < 0 || token_count > {function}_MAX_TOKEN_COUNT) return CUDA_ERROR_INVALID_VALUE;"
            )
        for operand, spec in plan.variable_operands.items():
            arguments = f"operands->{operand}, {function}_{operand}_BYTES_AT({token_count}), {_get_alignment(spec)}"
            body.append(f"if (!error) error = {self.name}_check_address_({arguments});")
        body += self._generate_size_classes(plan)
        body.append("return error ? error : cuStreamSynchronize(stream);" if plan.waits else "return error;")
        signature = f"static inline CUresult {function}(\n    {parameters}, CUstream stream) {{"
        return "\n".join(["", *declare_step(self.name, step, plan), "", signature, *indent_lines(body), "}", ""])

    def _generate_size_classes(self, plan: Plan) -> Iterator[str]:
        size_classes = list_size_classes(plan)
        for index, size_class in enumerate(size_classes):
            lines = [line for launch in size_class.value for line in self._generate_launch(launch, plan)]
            if len(size_classes) == 1:
                yield from lines
                return
            condition = " && ".join(format_expression(each, self.name) for each in size_class.conditions)
            yield ("} else " if index else "") + (f"if ({condition}) {{" if condition else "{")
            yield from indent_lines(lines)
        yield "}"

    def _generate_launch(self, launch: Launch, plan: Plan) -> list[str]:
        offsets = _list_offsets(launch)
        map_lines: list[str] = []
        field_lines = []
        for name, offset, value in _list_fields(launch, offsets):
            map_address = "NULL"
            if isinstance(value, TensorMap):
                map_name = f"tensor_map_{len(map_lines)}"
                map_lines.append(f"const {self.name}_tensor_map_ {map_name} ={self._format_tensor_map(value)};")
                map_address = f"&{map_name}"
            byte_count = _get_byte_count(value)
            # A scalar of more than a word takes an entry for each.
            for index, word in enumerate(self._format_value(value, plan)):
                start = WORD_BYTES * index
                members = [offset + start, min(byte_count - start, WORD_BYTES), word, map_address]
                field_lines.append(f"    {format_initializer(members)}, {format_comment(name)}")
        launch_members = [
            self.kernels.index(launch.variant),
            self._format_sizes(launch.grid, "unsigned"),
            self._format_sizes(launch.block, "unsigned"),
            self._format_size(launch.cluster, "unsigned"),
            self._format_size(launch.shared_bytes, "unsigned"),
            int(launch.dependent_launch),
            len(field_lines),
            len(launch.arguments),
            format_initializer(offsets),
        ]
        return format_guarded_block(
            *map_lines,
            f"const {self.name}_launch_ launch ={format_long_initializer(launch_members)};",
            f"const {self.name}_field_ fields[] = {{",
            *(field_lines or ["    {0, 0, 0, NULL},"]),
            "};",
            f"error = {self.name}_launch_kernel_(bundle, &launch, fields, stream);",
        )

    def _format_value(self, value: FieldValue, plan: Plan) -> list[str]:
        """The field's 64-bit words, as C expressions."""
        match value:
            case Pointer(operand, offset) | TensorMap(operand, offset=offset):
                addend = "" if get_expression(offset) == 0 else f" + {self._format_size(offset, 'cuuint64_t')}"
                return [self._format_address(operand, plan) + addend]
            case StatusWord():
                return ["(uintptr_t)bundle->status"]
            case Fault(message):
                return [str(self.fault_messages.index(message) + 1)]
            case SymbolicScalar(_, symbol):
                return [self._format_size(symbol, "cuuint64_t")]
            case _:
                return _format_words(value.tobytes())

    def _format_address(self, operand: str, plan: Plan) -> str:
        constant = self.constants_by_operand.get((plan, operand))
        if constant is None:
            return f"operands->{operand}"
        row_offset = f" + (cuuint64_t)token_count * {constant.row_bytes}" if constant.row_bytes else ""
        return f"bundle->constants[{self.constants.index(constant)}]{row_offset}"

    def _format_tensor_map(self, tensor_map: TensorMap) -> str:
        data_type, lengths, strides, box, swizzle = tensor_map.for_driver()
        arrays = [self._format_sizes(sizes, "cuuint64_t") for sizes in (lengths, strides)]
        return format_long_initializer([data_type, len(box), *arrays, self._format_sizes(box, "cuuint32_t"), swizzle])

    def _format_size(self, size: Any, c_type: str) -> str:
        """C++ needs the cast in an initializer."""
        code = format_expression(get_expression(size), self.name)
        return f"({c_type}){code}" if type(size) is Symbol else code

    def _format_sizes(self, sizes: Iterable[Any], c_type: str) -> str:
        return format_initializer(self._format_size(size, c_type) for size in sizes)


def _make_constant(plan: Plan, operand: str) -> _Constant:
    """A step cannot upload values, since it may be captured, so it indexes a table."""
    values = plan.constants[operand]
    if not list_symbols(values):
        return _Constant(values)
    counts = list_counts(plan)
    row_bytes = round_up(len(values) * I32.itemsize, VECTOR_BYTES)
    table = np.zeros((counts.size, row_bytes // I32.itemsize), I32)
    for column, value in enumerate(values):
        table[:, column] = evaluate_counts(get_expression(value), counts)
    return _Constant(tuple(table.ravel().tolist()), row_bytes)


def _list_offsets(launch: Launch) -> list[int]:
    """Each argument's offset in one buffer, and then that buffer's size."""
    sizes = (round_up(_get_byte_count(argument), WORD_BYTES) for argument in launch.arguments)
    return list(itertools.accumulate(sizes, initial=0))


def _list_fields(launch: Launch, offsets: list[int]) -> Iterator[StructField]:
    """The values of all arguments, at their offsets in that buffer."""
    for index, argument in enumerate(launch.arguments):
        if isinstance(argument, Struct):
            yield from (field._replace(offset=offsets[index] + field.offset) for field in argument.fields)
        else:
            yield StructField(f"argument {index}", offsets[index], argument)


def _get_byte_count(argument: Argument) -> int:
    match argument:
        case Struct():
            return argument.size
        case TensorMap():
            return TENSOR_MAP_BYTES
        case Pointer() | StatusWord():
            return WORD_BYTES
        case Fault():
            return FAULT_CODE_BYTES
        case _:
            return argument.dtype.itemsize


def _get_alignment(spec: ArraySpec) -> int:
    return VECTOR_BYTES if spec.aligned else spec.dtype.itemsize


def _format_words(data: bytes) -> list[str]:
    return [f"{word:#x}u" for word in np.frombuffer(data + bytes(-len(data) % WORD_BYTES), "<u8").tolist()]


def _to_printf_format(fault_message: str) -> str:
    return fault_message.replace("%", "%%").format(value="%lld")
