"""The disk cache of cubins."""

import shutil
import subprocess
import sys

import pytest

from cudrv import timing
from cudrv.core import kernel_source
from cudrv.core.kernel_source import KERNEL_DIRECTORY
from cudrv.runtime import compiler
from tests.helpers import ROOT

VARIANT, OTHER = (timing.make_streaming_variant(reads, 2) for reads in (2, 4))
PRINT_CUBIN = f"""
from cudrv.runtime.compiler import Variant, get_cubin
print(get_cubin({VARIANT!r}).hex())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDRV_CACHE_DIR", str(tmp_path / "kernel cache"))
    return tmp_path / "kernel cache"


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_variant = [], compiler.compile_variant
    monkeypatch.setattr(compiler, "compile_variant", lambda variant: seen.append(variant) or compile_variant(variant))
    return seen


def test_each_variant_compiles_once(cache, compilations):
    first, other, again = map(compiler.get_cubin, (VARIANT, OTHER, VARIANT))
    assert first.startswith(b"\x7fELF")
    assert first == again != other
    assert compilations == [VARIANT, OTHER]


def test_processes_that_race_on_a_cold_cache_all_succeed(cache, compilations):
    command = [sys.executable, "-c", PRINT_CUBIN]
    processes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert {process.communicate()[0].strip() for process in processes} == {compiler.get_cubin(VARIANT).hex()}
    assert not compilations


@pytest.mark.parametrize(
    "damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])], ids=["cut", "empty", "flipped"]
)
def test_a_damaged_entry_is_rebuilt(cache, compilations, damage):
    good = compiler.get_cubin(VARIANT)
    (entry,) = cache.glob("entries/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.get_cubin(VARIANT), compiler.get_cubin(VARIANT)] == [good, good]
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(cache):
    cache.write_text("a file where the directory should be")
    assert compiler.get_cubin(VARIANT) == compiler.compile_variant(VARIANT)
    assert cache.read_text() == "a file where the directory should be"


@pytest.fixture
def kernel_directory(tmp_path, monkeypatch):
    """An editable copy of the kernels."""
    monkeypatch.setattr(kernel_source, "KERNEL_DIRECTORY", shutil.copytree(KERNEL_DIRECTORY, tmp_path / "kernels"))
    kernel_source.read_kernel_source.cache_clear()
    yield tmp_path / "kernels"
    kernel_source.read_kernel_source.cache_clear()


@pytest.mark.parametrize(
    ("file_name", "compilation_count"),
    [("timing/stream_bytes.cu", 2), ("common/ptx.cuh", 2), ("common/wgmma.cuh", 1)],
    ids=["the kernel", "an included header", "another header"],
)
def test_the_key_covers_exactly_the_included_files(cache, compilations, kernel_directory, file_name, compilation_count):
    compiler.get_cubin(VARIANT)
    with (kernel_directory / file_name).open("a") as file:
        file.write("constexpr int kEdited = 1;\n")
    kernel_source.read_kernel_source.cache_clear()
    compiler.get_cubin(VARIANT)
    assert len(compilations) == compilation_count


def test_a_header_in_the_working_directory_is_not_included(cache, tmp_path, monkeypatch):
    expected = compiler.compile_variant(VARIANT)
    for path in (tmp_path / "ptx.cuh", tmp_path / "common" / "ptx.cuh"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("#error from the working directory\n")
    monkeypatch.chdir(tmp_path)
    kernel_source.read_kernel_source.cache_clear()
    assert compiler.get_cubin(VARIANT) == expected


def test_line_info_names_the_original_files_and_is_cached_apart(cache, monkeypatch):
    plain = compiler.get_cubin(VARIANT)
    monkeypatch.setenv("CUDRV_LINE_INFO", "1")
    with_line_info = compiler.get_cubin(VARIANT)
    assert b"ptx.cuh" in with_line_info
    assert b"ptx.cuh" not in plain
