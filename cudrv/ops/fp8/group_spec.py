"""The forms of a `group_sizes` argument, and their checks."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from typing import Any, NamedTuple, SupportsIndex

from cudrv.core.array_spec import Shape
from cudrv.core.symbolic import minimum
from cudrv.ops.fp8.spec import MAX_ROWS, TILE, count_padded_rows

ALIGNMENTS = (8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True, eq=False)
class Groups[Array]:
    """The groups of a quantized tensor. As `group_sizes`, it means that `x` is in that tensor's padded order.

    Attributes:
        sizes: int32 [groups], each group's real row count.
        starts: int32 [groups + 1], each group's first padded row, and then the total. The total is -1 if the sizes
            were invalid.
        alignment: The multiple of rows to which each group is padded. Any integer scalar is stored as an int.
    """

    sizes: Array
    starts: Array
    alignment: int = TILE

    def __post_init__(self) -> None:
        if type(self.alignment) is not int:
            object.__setattr__(self, "alignment", to_alignment(self.alignment))


@dataclasses.dataclass(frozen=True, eq=False)
class Routing[Array]:
    """Tokens grouped by expert, in token order within each expert. `route` returns one.

    As `group_sizes`, it means exactly `sizes`, `gather=source_rows` and `alignment`, whatever the arrays contain.

    Attributes:
        sizes: int32 [experts], each expert's row count.
        starts: int32 [experts + 1], each expert's first padded row, and then the total.
        source_rows: int32 [tokens * top_k], the token of each packed row, and -1 past the last row.
        destinations: int32 [tokens, top_k], the padded row of each copy of a token, or -1.
        row_weights: float32 [padded rows], the routing weights in padded order and 0 elsewhere, or None.
        alignment: The multiple of rows to which each expert is padded. Any integer scalar is stored as an int.
    """

    sizes: Array
    starts: Array
    source_rows: Array
    destinations: Array
    row_weights: Array | None
    alignment: int

    def __post_init__(self) -> None:
        if type(self.alignment) is not int:
            object.__setattr__(self, "alignment", to_alignment(self.alignment))


class HostGroups(NamedTuple):
    """The part of a `group_sizes` argument that is not in device arrays."""

    sizes: tuple[int, ...] | None = None
    input_is_padded: bool = False
    alignment: int | None = None


class Grouping(NamedTuple):
    """The groups as far as the host knows them. `sizes` is None when they are in a device array."""

    num_groups: int
    sizes: tuple[int, ...] | None = None
    input_is_padded: bool = False
    alignment: int = TILE


def to_host_sizes(group_sizes: Any) -> tuple[int, ...]:
    try:
        values = group_sizes.tolist() if hasattr(group_sizes, "tolist") else group_sizes
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"group_sizes is {group_sizes!r}; it must be a flat sequence of integers") from None


def get_default_sizes(shape: Shape) -> tuple[int, ...]:
    """The meaning of `group_sizes=None`: equal groups for a 3-D shape, and otherwise one group."""
    return (shape[1],) * shape[0] if len(shape) == 3 else shape[:1]


def make_grouping(shape: Shape, host_groups: HostGroups, device_sizes: Any, alignment: int | None) -> Grouping:
    """`device_sizes` is anything with a shape, or None."""
    alignment = resolve_alignment(alignment, host_groups.alignment)
    if device_sizes is None:
        sizes = get_default_sizes(shape) if host_groups.sizes is None else host_groups.sizes
        return Grouping(len(sizes), sizes, alignment=alignment)
    if len(device_sizes.shape) != 1:
        raise ValueError(f"group_sizes has shape {device_sizes.shape}; it must be one-dimensional")
    return Grouping(device_sizes.shape[0], None, host_groups.input_is_padded, alignment)


def to_alignment(alignment: SupportsIndex) -> int:
    """As a Python integer, since a NumPy scalar can overflow and a PyTorch scalar is mutable."""
    with contextlib.suppress(TypeError):
        if (value := operator.index(alignment)) in ALIGNMENTS:
            return value
    raise ValueError(f"alignment is {alignment!r}; it must be one of {', '.join(map(str, ALIGNMENTS))}")


def resolve_alignment(requested: int | None, group_alignment: int | None) -> int:
    """`group_alignment` is that of a Groups or a Routing."""
    if requested is None:
        return TILE if group_alignment is None else to_alignment(group_alignment)
    if group_alignment not in (None, requested):
        raise ValueError(
            f"alignment is {requested}; group_sizes was made with {group_alignment}, and the two must be equal"
        )
    return to_alignment(requested)


def compute_row_capacity(row_count: int, grouping: Grouping) -> int:
    """The padded rows that the quantized buffers must hold."""
    capacity = _compute_unchecked_capacity(row_count, grouping)
    limit = MAX_ROWS // TILE * grouping.alignment
    if capacity > limit:
        raise ValueError(f"{row_count} rows take {capacity} padded rows; the limit is {limit}")
    return capacity


def _compute_unchecked_capacity(row_count: int, grouping: Grouping) -> int:
    alignment, sizes = grouping.alignment, grouping.sizes
    if grouping.input_is_padded:
        if row_count % alignment:
            raise ValueError(
                f"x has {row_count} rows; with q.groups it is in padded order, so a multiple of {alignment}"
            )
        return row_count
    if sizes is None:
        # The worst case: as many groups as possible have one row more than a whole number of tiles.
        max_padding = (alignment - 1) * minimum(grouping.num_groups, row_count)
        return (row_count + max_padding) // alignment * alignment
    if minimum(0, *sizes) < 0:
        raise ValueError(f"group_sizes holds {min(sizes)}; sizes must not be negative")
    if sum(sizes) != row_count:
        raise ValueError(f"group_sizes adds up to {sum(sizes)}; host sizes must add up to x's {row_count} rows")
    return count_padded_rows(sizes, alignment)


def check_gather_allowed(group_sizes: object) -> None:
    if isinstance(group_sizes, Routing):
        raise ValueError("gather was given with a Routing, which has its own; pass routing.sizes to use yours")


def check_routed_tokens(x_shape: Shape, destinations_shape: Shape) -> None:
    if len(x_shape) != 2 or len(destinations_shape) != 2 or x_shape[0] != destinations_shape[0]:
        raise ValueError(
            f"x has shape {x_shape}; it must have a row for each token of the routing, {destinations_shape}"
        )
