"""The plan of `route`."""

from cudrv.core.parameters import build_parameters
from cudrv.core.plan import Fault, Launch, Pointer, StatusWord
from cudrv.core.plan_builder import PlanBuilder
from cudrv.ops.common.bucket_sort import BucketSort
from cudrv.ops.fp8.group_spec import to_alignment
from cudrv.ops.fp8.launch_fields import Fields, make_float_array_fields
from cudrv.ops.moe.spec import DROPPED_ID, check_route_operands, make_routing_specs, to_expert_offset

MAX_INT64 = 2**63 - 1


def plan_route(
    builder: PlanBuilder,
    num_experts: int,
    alignment: int,
    out_alignment: int | None,
    expert_offset: int | None,
    invalid_destination: int = DROPPED_ID,
) -> list[Launch]:
    """`out_alignment` is None unless the caller gave `out`. A slot with an invalid id gets `invalid_destination`."""
    ids = builder.get_input("expert_ids")
    weights = builder.get_optional_input("weights")
    check_route_operands(ids, weights)
    specs = make_routing_specs(ids.shape, num_experts, alignment, weights is not None)
    if out_alignment not in (None, alignment):
        raise ValueError(f"out.alignment is {out_alignment}; this call needs {alignment}")
    builder.declare_results(specs, out_alignment is not None)
    expert_count = specs["sizes"].size
    sort = BucketSort(ids.size, expert_count)
    if sort.histogram_bytes:
        builder.declare_workspace(sort.histogram_bytes)

    parameters = build_parameters(
        "route",
        router=make_router_fields(builder, expert_count, expert_offset),
        sort=sort.make_fields(builder.get_pointer("workspace")),
        alignment=to_alignment(alignment),
        invalid_destination=invalid_destination,
        row_weight_count=0 if weights is None else specs["row_weights"].size,
        sizes=Pointer("out.sizes"),
        starts=Pointer("out.starts"),
        source_rows=Pointer("out.source_rows"),
        destinations=Pointer("out.destinations"),
        row_weights=None if weights is None else Pointer("out.row_weights"),
    )
    return sort.make_launches("route", parameters)


def make_router_fields(builder: PlanBuilder, expert_count: int, expert_offset: int | None) -> Fields:
    """RouterOutput, in kernels_cu/moe/router_output.cuh."""
    ids = builder.get_input("expert_ids")
    weights = builder.get_optional_input("weights")
    expert_offset = to_expert_offset(expert_offset)
    return {
        "ids": Pointer("expert_ids"),
        "id_bytes": ids.dtype.itemsize,
        "id_row_stride": ids.strides[0],
        "weights": make_float_array_fields(builder, "weights"),
        "weight_row_stride": 0 if weights is None else weights.strides[0],
        "top_k": ids.shape[1],
        "expert_count": expert_count,
        "first_id": expert_offset or 0,
        "max_id": expert_count - 1 if expert_offset is None else MAX_INT64,
        "status": StatusWord(),
        "invalid_id_fault": Fault("route: an expert id must be -1 or below num_experts; found {value}"),
    }
