"""ArraySignature: all that the plan cache needs to know of an array."""

import functools

from cudrv.core.array_spec import ArraySpec
from cudrv.core.plan import CACHED_PLANS


class ArraySignature:
    """An array without its address. It is hashed by identity, and `get_signature` interns it."""

    __slots__ = ("_byte_range", "readonly", "spec")

    def __init__(self, spec: ArraySpec, readonly: bool) -> None:
        self.spec = spec
        self.readonly = readonly
        self._byte_range: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def byte_range(self) -> tuple[int, int]:
        if self._byte_range is None:
            self._byte_range = self.spec.get_byte_range()
        return self._byte_range


@functools.lru_cache(maxsize=4 * CACHED_PLANS)
def get_signature(spec: ArraySpec, readonly: bool) -> ArraySignature:
    return ArraySignature(spec, readonly)
