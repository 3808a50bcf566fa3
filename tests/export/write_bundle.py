"""Writes the stored bundle of the current format. test_stored_bundles.py says when."""

import cudrv
from cudrv.core.dtypes import E4M3, F16
from cudrv.core.plan_composer import Buffer, PlanComposer
from cudrv.export.manifest import WRITTEN_FORMAT
from cudrv.ops.fp8.group_spec import HostGroups
from cudrv.ops.fp8.quantize_plan import plan_group_quantize
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT
from cudrv.runtime.dispatch import dispatch_op
from tests.helpers import ROOT

ROW_COUNT, COLUMN_COUNT = 40, 128


def plan_quantize_last_rows(builder):
    """One kernel with a tensor map at a variable offset. The expert layer would triple the bundle's size."""
    x = builder.get_input("x")
    offset = (x.shape[0] - ROW_COUNT) * COLUMN_COUNT * F16.itemsize
    layout = cudrv.group_quantize_layout((ROW_COUNT, COLUMN_COUNT), block="2d")
    builder.declare_results(layout.buffers, given=False)
    composer = PlanComposer(builder)
    operands = {f"out.{name}": composer.get_operand(f"out.{name}") for name in layout.buffers}
    operands["x"] = Buffer("x", x._replace(shape=(ROW_COUNT, COLUMN_COUNT)), offset)
    options = HostGroups(), "2d", True, False, E4M3, False, 0.0, False, None, None, DEFAULT_SCALE_LAYOUT, layout
    composer.add_step(plan_group_quantize, operands, *options)
    return composer.finish()


def main():
    name = f"format_{WRITTEN_FORMAT}"
    assert not (ROOT / "tests/data" / name).exists(), f"{name} is stored already"
    with cudrv.export_bundle(ROOT / "tests/data", name, max_token_count=100) as stream:
        cudrv.group_quantize(cudrv.empty((ROW_COUNT, COLUMN_COUNT), F16, stream=stream), [7, 33], stream=stream)
        x = cudrv.empty((stream.token_count + ROW_COUNT, COLUMN_COUNT), F16, stream=stream)
        dispatch_op(plan_quantize_last_rows, stream, {"x": x})


if __name__ == "__main__":
    main()
