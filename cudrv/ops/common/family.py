"""The declaration of a family of ops, which the command line, the variant tests and the benchmarks read."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import DType
from cudrv.core.plan import Variant
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import empty
from cudrv.runtime.dry_run import DryRun

BOOLEANS = False, True
VECTOR_SIZES = 1, 2, 4, 8


class Family(NamedTuple):
    """`export_samples` maps a bundle's name to its `cudrv export` arguments.

    `list_variants` gives every variant of the family's kernels that a plan can choose, or a sample that covers
    each option where there are thousands.
    """

    name: str
    ops: tuple[Callable[..., Any], ...]
    export_samples: Mapping[str, str]
    list_variants: Callable[[], Iterable[Variant]]


def make_placeholder(stream: DryRun, shape: Shape, dtype: DType, aligned: bool = True) -> DeviceArray:
    """A contiguous array of a dry run. Unless `aligned`, it starts one element past a 16-byte boundary."""
    storage = empty((2, *shape), dtype, stream=stream)
    if aligned:
        return storage[0]
    return storage.reshape(-1)[1 : 1 + storage.size // 2].reshape(shape)


def get_launched_variants(stream: DryRun) -> set[Variant]:
    """The variants that the ops called on a dry run would launch."""
    launches = (launch for _, plan in stream.steps for launch in plan.launches)
    return {launch.variant for launch in launches if isinstance(launch.variant, Variant)}
