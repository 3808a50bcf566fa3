"""A bundle gives the same bits from C and from Python as the ops do."""

import re

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, U8
from cudrv.core.plan import DeviceProperties
from cudrv.runtime.dry_run import DryRun
from tests.export.cases import CASES, WEIGHT, X, export_case
from tests.helpers import POISON, assert_same_bits
from tools.run_bundle import BundleProgram, run_in_c

# Maps an input to the output of a previous step that produces it.
PRODUCER_OUTPUTS = {
    "group_starts": "out_starts",
    "group_sizes": "out_sizes",
    "gather": "out_source_rows",
    "destinations": "out_destinations",
}


def run_steps(bundle, inputs, run_step):
    """Runs the steps in order into poisoned outputs, and returns the bytes of all that they write."""
    available, written = dict(inputs), []
    for step, specs in bundle.steps.items():
        (entry,) = (entry for entry in bundle.manifest["steps"] if entry["name"] == step)
        uses, operands = {operand["name"]: operand["use"] for operand in entry["operands"]}, {}
        for name, spec in specs.items():
            if uses[name] == "write":
                operands[name] = np.full(spec.nbytes, POISON, U8).view(spec.dtype).reshape(spec.shape)
            else:
                operands[name] = available[
                    name if name in available else PRODUCER_OUTPUTS.get(name, name.replace("q_", "out_"))
                ]
        outputs = {name: array for name, array in run_step(step, operands).items() if uses[name] != "read"}
        available |= outputs
        written += [array.tobytes() for name, array in outputs.items() if name != "workspace"]
    return written


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_c_and_a_loaded_bundle_give_the_same_bits_as_the_ops(stream, tmp_path, name):
    def upload_arrays(arrays):
        return {key: cudrv.to_device(host, stream=stream) for key, host in arrays.items()}

    def run_in_python(step, operands):
        return {
            key: a.numpy(stream=stream) for key, a in bundle.run(step, **upload_arrays(operands), stream=stream).items()
        }

    (ops, inputs), bundle_directory = CASES[name], export_case(tmp_path, name)
    bundle = cudrv.load_bundle(bundle_directory)
    program = BundleProgram(bundle_directory, tmp_path)
    c_outputs = run_steps(bundle, inputs, lambda step, operands: program.run_step(step, operands).operands)
    assert c_outputs == run_steps(bundle, inputs, run_in_python)
    for result in ops(stream, **upload_arrays(inputs)):
        assert result.numpy(stream=stream).tobytes() in c_outputs


@pytest.mark.gpu
def test_c_reads_the_status_word_once(tmp_path):
    bundle_directory = export_case(tmp_path, "fp8")
    specs = cudrv.load_bundle(bundle_directory).steps["group_quantize"]
    operands = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
    operands["group_sizes"][1] = -7
    assert re.fullmatch(r"group_quantize: [^\n]* found -7\n", run_in_c(bundle_directory, "group_quantize", operands)[1])


@pytest.mark.gpu
def test_a_loaded_bundle_checks_its_operands(stream, tmp_path):
    kv = cudrv.zeros((2, 2, 9, 72), BF16, stream=stream)
    bundle = cudrv.load_bundle(export_case(tmp_path, "gqa"))
    cases = [
        (ValueError, "kv has shape .* the bundle was exported for", {"kv": kv[..., :64]}),
        (ValueError, "16-byte boundary", {"kv": kv.reshape(-1)[1:2305].reshape(2, 2, 9, 64)}),
        (TypeError, "kv.dtype is float16", {"kv": kv.view(np.float16)}),
        (TypeError, "kv is None", {}),
        (TypeError, "x is not an operand", {"x": kv}),
    ]
    for error, message, operands in cases:
        with pytest.raises(error, match=message):
            bundle.run("repeat_kv", **operands, stream=stream)
    with pytest.raises(ValueError, match="step is 'embed'"):
        bundle.run("embed", stream=stream)
    packing, blocks = cudrv.load_bundle(export_case(tmp_path, "decode")), cudrv.to_device(WEIGHT.blocks, stream=stream)
    with cudrv.capture(stream), pytest.raises(ValueError, match="running pack_weight is not possible"):
        packing.run("pack_weight", blocks=blocks, stream=stream)


@pytest.mark.gpu
@pytest.mark.parametrize("multiprocessors", [1, 1000])
def test_a_bundle_for_another_sm_count_is_correct(stream, tmp_path, multiprocessors):
    bundle = cudrv.load_bundle(export_case(tmp_path, "host_sizes", multiprocessors=multiprocessors))
    out = bundle.run("group_quantize", x=cudrv.to_device(X, stream=stream), stream=stream)
    assert bundle.manifest["multiprocessors"] == multiprocessors
    assert_same_bits(
        out["out_rowwise"].numpy(stream=stream), reference.group_quantize(X, [100, 0, 200], block="2d").rowwise
    )


def test_a_step_whose_clusters_exceed_the_context_s_limit_is_rejected(tmp_path):
    bundle = cudrv.load_bundle(export_case(tmp_path, "decode"))
    stream = DryRun(DeviceProperties(max_cluster_size=1))
    with pytest.raises(ValueError, match=r"clusters of \d blocks.* max_cluster_size=1"):
        bundle.run("project_heads", stream=stream)
