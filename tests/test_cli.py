"""The `cudrv` command, and the errors when there is no supported GPU."""

import os

import pytest

import cudrv
from cudrv.runtime.context import check_support
from tests.helpers import run_python
from tools.bench.__main__ import load_suites

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_the_demo_without_a_gpu_says_that_no_kernel_ran(tmp_path):
    environment = NO_GPU | {"CUDRV_CACHE_DIR": str(tmp_path)}
    demo = run_python("-m", "cudrv", "demo", env=environment, check=True).stdout
    assert "Compiled fp8_quantize" in demo
    assert "No kernel ran" in demo
    info = run_python("-m", "cudrv", "info", env=environment, check=True).stdout
    assert "GPU      none: " in info
    assert f"{tmp_path} (2 kernels" in info


@pytest.mark.gpu
def test_the_demo_checks_and_times_two_routings():
    lines = run_python("-m", "cudrv", "demo", check=True).stdout.splitlines()
    assert sum("equals the reference" in line and "of the streaming limit" in line for line in lines) == 2
    assert "sm_90, " in run_python("-m", "cudrv", "info", check=True).stdout


def test_an_op_without_a_gpu_raises_one_clear_error():
    result = run_python("-c", "import cudrv; cudrv.zeros(4, 'float32', stream=0)", env=NO_GPU)
    assert "GpuUnavailableError" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [((8, 0), (13, 0), "Card is sm_80"), ((10, 0), (13, 0), "sm_100"), ((9, 0), (12, 9), "CUDA 12.9.*CUDA 13")],
)
def test_an_unsupported_gpu_or_driver_is_named(capability, driver, message):
    with pytest.raises(cudrv.GpuUnavailableError, match=message):
        check_support("Card", capability, driver)


@pytest.mark.parametrize("driver", [(13, 0), (14, 1)])
def test_any_driver_from_the_compiler_s_major_version_on_is_supported(driver):
    assert check_support("Card", (9, 0), driver) is None


def test_importing_cudrv_imports_no_framework():
    script = "import sys, cudrv.cli; print(sorted({'torch', 'cupy', 'jax', 'gguf'} & sys.modules.keys()))"
    assert run_python("-c", script, check=True).stdout == "[]\n"


def test_the_benchmark_command_finds_each_family_s_suites():
    assert {"fp8", "moe", "projection", "repeat_kv", "embedding", "host", "exported", "sweep"} <= load_suites().keys()
