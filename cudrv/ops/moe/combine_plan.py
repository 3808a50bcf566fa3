"""The plans of `combine_rows` and its backward pass."""

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec, get_vector_size
from cudrv.core.dtypes import DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Fault, Launch, Pointer, StatusWord, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.symbolic import maximum, minimum
from cudrv.ops.fp8.launch_fields import Fields, make_float_array_fields
from cudrv.ops.moe.combine_spec import check_combine_backward_operands, infer_combined_spec

LOADS_IN_FLIGHT = read_constant("moe/combine_rows.cu", "kLoadsInFlight")
# The slots whose rows a lane loads at once. With fewer, it loads more vectors of each.
SLOTS_PER_PASS = 2, 4, LOADS_IN_FLIGHT
FORWARD_WARPS = 4
MAX_WARP_COUNT = 2**31 - 1

BACKWARD_VECTORS_IN_FLIGHT = read_constant("moe/combine_rows_backward.cu", "kVectorsInFlight")
MAX_BACKWARD_THREADS = 256


def plan_combine_rows(builder: PlanBuilder, dtype: DTypeLike | None, is_layer_step: bool = False) -> list[Launch]:
    """The layer has already reported a kInvalidDestination, and its GEMM has waited for the slots' arrays."""
    rows, destinations = builder.get_input("rows"), builder.get_input("destinations")
    result = infer_combined_spec(rows, destinations, builder.get_optional_input("weights"), dtype)
    out = builder.declare_output("out", result.shape, result.dtype)
    if out.size == 0:
        return []

    token_count, column_count = out.shape
    top_k = destinations.shape[1]
    vector_size = _select_vector_size(rows, out)
    slot_count = LOADS_IN_FLIGHT
    if vector_size > 1:
        slot_count = next((count for count in SLOTS_PER_PASS if top_k <= count), LOADS_IN_FLIGHT)
    segment_count = ceil_div(column_count, 32 * vector_size * (LOADS_IN_FLIGHT // slot_count))
    warp_count = token_count * segment_count
    if warp_count > MAX_WARP_COUNT:
        raise ValueError(f"out has shape {out.shape}, which needs {warp_count} warps; the limit is {MAX_WARP_COUNT}")
    # Blocks of one warp spread a small batch over more SMs.
    block_warps = 1 if warp_count <= FORWARD_WARPS * builder.properties.sm_count else FORWARD_WARPS

    variant = Variant.from_defines(
        "combine_rows",
        DTYPE=TYPE_NAMES[rows.dtype],
        VECTOR_SIZE=vector_size,
        SLOTS=slot_count,
        THREADS=32 * FORWARD_WARPS,
    )
    parameters = build_parameters(
        variant.kernel,
        rows=Pointer("rows"),
        row_stride=rows.strides[0],
        destinations=make_destination_fields(builder, "combine_rows", rows.shape[0], reports_invalid=not is_layer_step),
        weights=_make_weight_fields(builder),
        reads_slots_early=is_layer_step,
        out=make_float_output_fields(builder, "out"),
        token_count=token_count,
        column_count=column_count,
        segment_count=segment_count,
    )
    return [Launch(variant, (ceil_div(warp_count, block_warps),), (32 * block_warps,), (parameters,))]


def plan_combine_rows_backward(builder: PlanBuilder) -> list[Launch]:
    grad_y, rows, destinations = map(builder.get_input, ("grad_y", "rows", "destinations"))
    weights = builder.get_optional_input("weights")
    check_combine_backward_operands(grad_y, rows, destinations, weights)
    grad_rows = builder.declare_output("grad_rows", rows.shape, rows.dtype)
    if weights is not None:
        builder.declare_output("grad_weights", weights.shape, weights.dtype)
    elif builder.has_operand("grad_weights"):
        raise ValueError("out has an array for grad_weights, but weights is None; pass out=(grad_rows, None)")
    if destinations.size == 0:
        return []

    column_count = rows.shape[1]
    widest_first = sorted((grad_y, rows, grad_rows), key=lambda spec: -spec.dtype.itemsize)
    vector_size = _select_vector_size(*widest_first)
    # It ignores the token count, so the summation order does too.
    single_pass_threads = round_up(ceil_div(column_count, vector_size * BACKWARD_VECTORS_IN_FLIGHT), 32)
    thread_count = minimum(maximum(single_pass_threads, 32), MAX_BACKWARD_THREADS)

    variant = Variant.from_defines(
        "combine_rows_backward",
        DTYPE=TYPE_NAMES[rows.dtype],
        GRAD_DTYPE=TYPE_NAMES[grad_y.dtype],
        VECTOR_SIZE=vector_size,
        THREADS=MAX_BACKWARD_THREADS,
    )
    parameters = build_parameters(
        variant.kernel,
        grad_y=Pointer("grad_y"),
        grad_y_stride=grad_y.strides[0],
        rows=None if weights is None else Pointer("rows"),
        row_stride=rows.strides[0],
        destinations=make_destination_fields(builder, variant.kernel, rows.shape[0], reports_invalid=True),
        weights=_make_weight_fields(builder),
        grad_rows=Pointer("grad_rows"),
        grad_row_stride=grad_rows.strides[0],
        grad_weights=make_float_output_fields(builder, "grad_weights"),
        column_count=column_count,
    )
    return [Launch(variant, (destinations.size,), (thread_count,), (parameters,))]


def make_destination_fields(builder: PlanBuilder, op: str, row_count: int, reports_invalid: bool) -> Fields:
    """Destinations, in kernels_cu/moe/slots.cuh."""
    destinations = builder.get_input("destinations")
    return {
        "data": Pointer("destinations"),
        "token_stride": destinations.strides[0],
        "top_k": destinations.shape[1],
        "row_count": row_count,
        "reports_invalid": reports_invalid,
        "status": StatusWord(),
        "fault": Fault(f"{op}: a destination must be -1 or the index of a padded row; found {{value}}"),
    }


def make_float_output_fields(builder: PlanBuilder, operand: str) -> Fields:
    """FloatOutput, in kernels_cu/moe/slots.cuh, for an optional operand."""
    return make_float_array_fields(builder, operand) | {"row_stride": _get_row_stride(builder, operand)}


def _make_weight_fields(builder: PlanBuilder) -> Fields:
    """SlotWeights, in kernels_cu/moe/slots.cuh."""
    return {"values": make_float_array_fields(builder, "weights"), "token_stride": _get_row_stride(builder, "weights")}


def _get_row_stride(builder: PlanBuilder, operand: str) -> int:
    return builder.get_input(operand).strides[0] if builder.has_operand(operand) else 0


def _select_vector_size(*specs: ArraySpec) -> int:
    """16 bytes of the first array if all arrays allow it. Otherwise 1, since other sizes would add variants."""
    full_size = VECTOR_BYTES // specs[0].dtype.itemsize
    return full_size if get_vector_size(*specs) == full_size else 1
