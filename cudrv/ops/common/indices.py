"""Index checks for the references, which raise where a kernel would report a device-side error."""

from cudrv.ops.common.rounding import HostArray


def check_row_range(name: str, indices: HostArray, table_name: str, row_count: int) -> HostArray:
    """Returns `indices`, or raises ValueError if one of them is not in range(row_count)."""
    invalid_indices = indices[(indices < 0) | (indices >= row_count)]
    if invalid_indices.size:
        raise ValueError(f"{name} holds {invalid_indices[0]}; {table_name} has {row_count} rows")
    return indices
