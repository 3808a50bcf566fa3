"""Each example exports a bundle, builds and runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

import cudrv
from cudrv.core.dtypes import BF16, F32, I32
from tests.helpers import ROOT, assert_same_bits, make_normal_array
from tools.run_bundle import WARNINGS

pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="CMake is not installed")

PROGRAM_NAMES = {"cmake": "quantize", "moe_layer": "moe_layer"}


def build_example(name, build_directory, driver_library, *definitions):
    # The build runs in its own directory, where a checkout would not be importable.
    search_path = [str(Path(cudrv.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    definitions = [
        f"-DPython3_EXECUTABLE={sys.executable}",
        f"-DCUDA_DRIVER_LIBRARY={driver_library}",
        f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}",
        *definitions,
    ]
    configure_arguments = ["-S", ROOT / "examples" / name, "-B", build_directory, *definitions]
    for arguments in configure_arguments, ["--build", build_directory]:
        subprocess.run(["cmake", *arguments], env=environment, check=True)
    return build_directory / PROGRAM_NAMES[name]


@pytest.mark.parametrize(
    ("name", "bundle_name", "steps"),
    [("cmake", "fp8", ["quantize"]), ("moe_layer", "moe", ["quantize_gate_up", "quantize_down", "forward"])],
)
def test_an_example_builds_without_a_driver(tmp_path, name, bundle_name, steps):
    empty_library = tmp_path / "libempty.a"
    empty_library.write_bytes(b"!<arch>\n")
    link_flags = "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--unresolved-symbols=ignore-all"
    assert build_example(name, tmp_path / "build", empty_library, link_flags).is_file()
    assert list(cudrv.load_bundle(tmp_path / "build/bundles" / bundle_name).steps) == steps


@pytest.mark.gpu
def test_the_quantize_example_runs(tmp_path):
    program = build_example("cmake", tmp_path, load_nvidia_dynamic_lib("cuda").abs_path)
    # A block's largest magnitude becomes 448, whose code is 0x7e.
    assert subprocess.check_output([program], text=True).splitlines() == [
        "1 tokens: 128 padded rows, last code 0x7e",
        "300 tokens: 384 padded rows, last code 0x7e",
        "4096 tokens: 4096 padded rows, last code 0x7e",
    ]


def write_arrays(directory, arrays):
    directory.mkdir(exist_ok=True)
    for name, array in arrays.items():
        array.tofile(directory / f"{name}.bin")


def make_batch(token_count):
    """Some slots are dropped."""
    return {
        "x": make_normal_array((token_count, 256), seed=token_count),
        "expert_ids": np.random.default_rng(token_count).integers(-1, 8, (token_count, 2), I32),
        "routing_weights": make_normal_array((token_count, 2), F32, seed=token_count + 1),
    }


@pytest.mark.gpu
def test_the_layer_example_gives_the_bits_of_python_and_names_invalid_input(stream, tmp_path):
    def run_program(*batch_names):
        return subprocess.run([program, "weights", *batch_names], cwd=tmp_path, capture_output=True, text=True)

    program = build_example("moe_layer", tmp_path / "build", load_nvidia_dynamic_lib("cuda").abs_path)
    weights = {"gate_up": make_normal_array((8, 256, 256)), "down": make_normal_array((8, 256, 128), seed=1)}
    batches = {str(token_count): make_batch(token_count) for token_count in (1024, 0, 1, 37, 300)}
    for name, arrays in {"weights": weights, **batches}.items():
        write_arrays(tmp_path / name, arrays)
    result = run_program(*batches)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [f"{name}: {name} tokens" for name in batches]

    gate_up, down = (
        cudrv.group_quantize(cudrv.to_device(weight, stream=stream), block="2d", stream=stream)
        for weight in weights.values()
    )
    for name, batch in batches.items():
        operands = {key: cudrv.to_device(array, stream=stream) for key, array in batch.items()}
        expected = cudrv.moe_forward(**operands, gate_up=gate_up, down=down, stream=stream).numpy(stream=stream)
        assert np.isfinite(expected.astype(F32)).all()
        assert_same_bits(np.fromfile(tmp_path / name / "y.bin", BF16).reshape(expected.shape), expected, name)

    invalid_batches = {
        "found 8": make_batch(1) | {"expert_ids": np.array([[0, 8]], I32)},
        "expert_ids.bin has 4 bytes; it must have 8": make_batch(1) | {"expert_ids": np.zeros(1, I32)},
        "has 1025 tokens; the maximum is 1024": make_batch(1025),
    }
    for message, batch in invalid_batches.items():
        write_arrays(tmp_path / "invalid", batch)
        result = run_program("invalid")
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr
        assert not (tmp_path / "invalid/y.bin").exists()
