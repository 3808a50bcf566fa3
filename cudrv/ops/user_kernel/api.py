"""Compiles and launches a user's CUDA C++ kernel."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudrv.core.errors import CompileError
from cudrv.core.symbolic import to_index
from cudrv.core.validation import check_class
from cudrv.ops.user_kernel import signature
from cudrv.ops.user_kernel.arguments import ArgumentEncoder, Arguments
from cudrv.ops.user_kernel.plan import make_planner
from cudrv.runtime.creation import is_on_device
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.user_source import get_user_cubin


class Kernel:
    """A CUDA C++ kernel, compiled to an sm_90a cubin through the disk cache. Needs no GPU. Create it once.

    Args:
        source: C++20 text. It may include cudrv's common headers, and those of CUDA's installed wheels.
        entry: The name of an `extern "C" __global__` function in `source`.
        defines: Macros, each an integer, a finite float or one line of text.

    Raises:
        CompileError: `source` does not compile, and the message has NVRTC's log, or it does not define `entry`.
        TypeError: An argument or a macro's value is of another type.
        ValueError: `entry` or a macro's name is not an identifier.
    """

    __slots__ = ("_compiled", "_planner")

    def __init__(self, source: str, entry: str, defines: Mapping[str, int | float | str] | None = None) -> None:
        if not isinstance(source, str) or "\0" in source:
            raise TypeError(f"source is {reprlib.repr(source)}; it must be CUDA C++ text, with no null character")
        if not isinstance(defines, Mapping | None):
            raise TypeError(f"defines is {reprlib.repr(defines)}; it must be a dictionary")
        _check_cpp_identifier("entry", entry)
        macros = tuple(sorted(_format_macro(name, value) for name, value in (defines or {}).items()))
        self._compiled = _compile_kernel(source, entry, macros)
        self._planner = make_planner(self._compiled)

    @property
    def entry(self) -> str:
        return self._compiled.cubin.kernel

    def __repr__(self) -> str:
        return f"Kernel({self.entry!r})"


@exclude_from_tracing
def launch_kernel(
    kernel: Kernel,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Arguments = (),
    outputs: Sequence[Any] = (),
    shared_bytes: int = 0,
    cluster: int = 1,
    dependent_launch: bool = False,
    stream: StreamLike,
) -> None:
    """Queues a user's kernel, with the lifetimes, capture and export of a built-in op.

    Args:
        kernel: The kernel.
        grid: The blocks along x, y and z. With a length of 0, nothing is launched.
        block: The threads along x, y and z.
        arguments: One for each parameter, in order: a device array, None for a null pointer, a `TensorMap`, a number,
            or a dictionary, list or tuple of a struct's members. As a dictionary, its keys name the operands.
        outputs: The arrays of `arguments` that the kernel writes. They must not overlap any other array.
        shared_bytes: The dynamic shared memory of a block.
        cluster: The blocks of a cluster, along x. It must divide `grid[0]`.
        dependent_launch: Whether the kernel may start early. It must then call `wait_grid_dependency()`.
        stream: The stream to launch on.

    Raises:
        TypeError: The count of `arguments`, or the size or type of one, differs from the kernel's parameters.
        ValueError: `grid`, `block`, `shared_bytes`, `cluster`, an integer or a tensor map is invalid, an output is
            read-only or overlaps, or `dependent_launch` is set for a kernel that never waits.
    """
    check_class("kernel", kernel, Kernel)
    encoder = ArgumentEncoder()
    forms = encoder.encode_arguments(kernel.entry, kernel._compiled.parameters, arguments)
    dispatch_op(
        kernel._planner,
        stream,
        encoder.operands,
        _to_dimensions("grid", grid),
        _to_dimensions("block", block),
        _to_integer("shared_bytes", shared_bytes),
        _to_integer("cluster", cluster),
        dependent_launch,
        forms,
        tuple(encoder.values),
        encoder.get_output_names(outputs),
    )


def _compile_kernel(source: str, entry: str, macros: tuple[tuple[str, str], ...]) -> signature.CompiledKernel:
    file_name = f"{entry}.cu"
    try:
        code = get_user_cubin(signature.append_probe(source, entry), file_name, macros)
    except CompileError as error:
        if signature.PROBE_FILE_NAME not in str(error):
            raise
    else:
        return signature.read_compiled_kernel(code, entry)
    # This raises the source's own errors, without those that they caused in the probe.
    get_user_cubin(source, file_name, macros)
    raise signature.make_missing_entry_error(entry)


def _check_cpp_identifier(name: str, value: object) -> None:
    if not (isinstance(value, str) and value.isascii() and value.isidentifier()):
        raise ValueError(f"{name} is {value!r}; it must be a C++ identifier")


def _format_macro(name: str, value: object) -> tuple[str, str]:
    _check_cpp_identifier("a key of defines", name)
    if isinstance(value, int | np.integer | np.bool_):
        return name, str(int(value))
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return name, repr(float(value))
    if isinstance(value, str) and value.isprintable():
        return name, value
    raise TypeError(f"defines[{name!r}] is {value!r}; it must be an integer, a finite float or one line of text")


def _to_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not hasattr(value, "__index__") or is_on_device(value):
        raise TypeError(f"{name} has the value {value!r}; it must be an integer on the host")
    return to_index(value)


def _to_dimensions(name: str, lengths: Any) -> tuple[int, ...]:
    if isinstance(lengths, tuple | list):
        return tuple([_to_integer(name, length) for length in lengths])
    return (_to_integer(name, lengths),)
