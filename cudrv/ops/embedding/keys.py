"""The keys of the embedding's tables: ids and positions, as TableKeys of kernels_cu/embedding/table_keys.cuh."""

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import INDEX_TYPES
from cudrv.core.plan import Fault, Pointer
from cudrv.core.plan_builder import PlanBuilder
from cudrv.ops.embedding.spec import HostStart, normalize_start

# The first position of all sequences, or the operand `start`, which has one for each sequence.
type Start = int | ArraySpec


def declare_start(builder: PlanBuilder, host_start: HostStart, table_name: str) -> Start:
    """Validates the start against the position table, and makes differing host starts a constant operand."""
    ids = builder.get_input("ids")
    # With a start on the device, `host_start` is 0: a sequence that does not fit from 0 fits from no start.
    start = normalize_start(host_start, ids.shape, table_name, builder.get_optional_input(table_name))
    if builder.has_operand("start"):
        return builder.get_buffer("start", ids.shape[0], INDEX_TYPES)
    return builder.declare_constant("start", start) if isinstance(start, tuple) else start


def make_id_keys(op_name: str, ids: ArraySpec, row_count: int) -> dict[str, object]:
    return {
        "values": Pointer("ids"),
        "sequence_stride": ids.strides[0],
        "start": 0,
        "value_bytes": ids.dtype.itemsize,
        "is_position": False,
        "row_count": row_count,
        "fault": Fault(f"{op_name}: an id must be a row of the token table; found {{value}}"),
    }


def make_position_keys(op_name: str, start: Start, row_count: int) -> dict[str, object]:
    return {
        "values": Pointer("start") if isinstance(start, ArraySpec) else None,
        "sequence_stride": 1,
        "start": 0 if isinstance(start, ArraySpec) else start,
        "value_bytes": start.dtype.itemsize if isinstance(start, ArraySpec) else 0,
        "is_position": True,
        "row_count": row_count,
        "fault": Fault(f"{op_name}: a position must be a row of the position table; found {{value}}"),
    }
