"""Values of the parameter fields that several FP8 kernels share: tensor maps and nested structs."""

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import F32, U8
from cudrv.core.kernel_source import read_constant
from cudrv.core.plan import TYPE_NAMES, Fault, Pointer, StatusWord, TensorMap
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.tma import supports_tma
from cudrv.ops.fp8.activation import Activation, get_float32_limit, get_sigmoid_coefficients
from cudrv.ops.fp8.heuristics import KernelConfig
from cudrv.ops.fp8.spec import TILE, Fp8Layout

type Fields = dict[str, object]

INVALID_GATHER_INDEX = Fault("group_quantize: a gathered row must be a row of x; found {value}")


def make_batched_view(spec: ArraySpec, batch_count: int = 1) -> ArraySpec:
    """An unquantized tensor as [batch, row, column]: a batch per group if they are uniform, and otherwise one."""
    is_3d = len(spec.shape) == 3
    row_count = spec.shape[1] if is_3d else spec.shape[0] // batch_count
    column_count = spec.shape[-1]
    # The stride of an axis of length 1 is arbitrary, but the driver validates it.
    row_stride = spec.strides[-2] if spec.shape[-2] > 1 else column_count
    batch_stride = spec.strides[0] if is_3d and batch_count > 1 else row_count * row_stride
    return ArraySpec((batch_count, row_count, column_count), spec.dtype, (batch_stride, row_stride, 1))


def can_tile_with_tma(view: ArraySpec, layout: Fp8Layout, config: KernelConfig) -> bool:
    """Whether a batched view and the codes each contain a whole box, and the view's strides increase outwards."""
    _, row_count, column_count = view.shape
    batch_stride, row_stride, _ = view.strides
    has_nested_strides = column_count <= row_stride and row_count * row_stride <= batch_stride
    has_box_rows = min(row_count, layout.padded_rows) >= config.box_rows
    has_box_columns = min(column_count, layout.column_count) >= TILE
    return supports_tma(view) and has_nested_strides and has_box_rows and has_box_columns


def make_rowwise_map(operand: str, layout: Fp8Layout, config: KernelConfig) -> TensorMap:
    return TensorMap(operand, ArraySpec.dense((1, layout.padded_rows, layout.column_count), U8), config.box_shape)


def make_group_fields(op: str, layout: Fp8Layout, sizes_operand: str, sizes: ArraySpec | None) -> Fields:
    """Groups, in kernels_cu/fp8/fp8_groups.cuh. `sizes` is None if the groups are uniform."""
    rule = "group sizes on the device must not be negative or add up to more than the rows"
    return {
        "sizes": None if sizes is None else Pointer(sizes_operand),
        "status": StatusWord(),
        "invalid_sizes_fault": Fault(f"{op}: {rule}; found {{value}}"),
        "size_bytes": 0 if sizes is None else sizes.dtype.itemsize,
        "count": layout.num_groups,
        "uniform_size": layout.row_count // max(layout.num_groups, 1),
        "input_row_count": layout.row_count,
        "input_is_padded": layout.input_is_padded,
        "tile_capacity": layout.row_tile_count,
        "tile_height_log2": layout.alignment.bit_length() - 1,
        "is_deepgemm": layout.scale_layout == "deepgemm",
    }


def make_output_fields(builder: PlanBuilder, layout: Fp8Layout | None, result: str = "out") -> Fields:
    """Outputs, in kernels_cu/fp8/fp8_output.cuh, for the operands `<result>.<key>`. `layout` is None without any."""
    element_counts = {} if layout is None else {name: spec.size for name, spec in layout.buffers.items()}
    return {
        "rowwise": builder.get_pointer(f"{result}.rowwise"),
        "rowwise_scales": builder.get_pointer(f"{result}.rowwise_scale_inv"),
        "columnwise": builder.get_pointer(f"{result}.columnwise"),
        "columnwise_scales": builder.get_pointer(f"{result}.columnwise_scale_inv"),
        "row_groups": builder.get_pointer(f"{result}.row_groups"),
        "group_sizes": builder.get_pointer(f"{result}.sizes"),
        "group_starts": builder.get_pointer(f"{result}.starts"),
        "rowwise_scale_count": element_counts.get("rowwise_scale_inv", 0),
        "columnwise_scale_count": element_counts.get("columnwise_scale_inv", 0),
    }


def make_scale_config_fields(epsilon: float, pow2_scales: bool) -> Fields:
    """ScaleConfig, in kernels_cu/common/fp8_encoder.cuh. It compares magnitudes as integers, so -0 becomes 0."""
    return {"epsilon": abs(float(epsilon)), "pow2_scales": bool(pow2_scales)}


def make_float_array_fields(builder: PlanBuilder, operand: str) -> Fields:
    """FloatArray, in kernels_cu/common/float_array.cuh, for an optional operand."""
    spec = builder.get_optional_input(operand)
    type_name = TYPE_NAMES[F32 if spec is None else spec.dtype]
    return {
        "data": builder.get_pointer(operand),
        "type": read_constant("common/float_array.cuh", f"kFloatType{type_name}"),
    }


def make_activation_fields(activation: Activation) -> Fields:
    """GatedActivation, in kernels_cu/common/activation.cuh. A bias of 0 becomes -0, the identity of addition."""
    linear, cubic = get_sigmoid_coefficients(activation)
    return {
        "is_plain": activation == Activation(),
        "limit": get_float32_limit(activation),
        "linear": linear,
        "cubic": cubic,
        "up_bias": activation.up_bias or -0.0,
    }
