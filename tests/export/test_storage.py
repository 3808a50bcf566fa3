"""A bundle's directory: replacement, corruption, line ends and concurrent access."""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import cudrv
from cudrv.core.dtypes import BF16, F32
from tests.export.cases import convert_to_crlf, export_case, read_tree
from tests.helpers import ROOT

WORKER_SCRIPT = """
import sys
from tests.export.test_storage import export_and_load
print("ready", flush=True)
sys.stdin.read()
for index in range(30):
    export_and_load(sys.argv[1], index)
"""


def test_an_export_replaces_only_an_unmodified_bundle(tmp_path):
    directory = tmp_path / "bündles & co"
    export_case(directory, "gqa", multiprocessors=7)
    bundle_directory = export_case(directory, "gqa")
    assert cudrv.load_bundle(bundle_directory).manifest["multiprocessors"] == 132
    assert list(directory.iterdir()) == [bundle_directory]
    for file_name in ("notes.txt", "gqa.h", "manifest.json"):
        shutil.rmtree(bundle_directory)
        (export_case(directory, "gqa") / file_name).write_text("{}")
        before = read_tree(tmp_path)
        with pytest.raises(FileExistsError, match=f"{file_name} is not an unmodified file"):
            export_case(directory, "gqa")
        assert read_tree(tmp_path) == before


@pytest.mark.parametrize("method", ["write_bytes", "rename"])
def test_a_failed_export_keeps_the_previous_bundle(tmp_path, monkeypatch, method):
    def fail_second_call(*arguments):
        if next(call_indices) == 1:
            raise OSError("no space left")
        return original(*arguments)

    export_case(tmp_path, "gqa", multiprocessors=7)
    before, original, call_indices = read_tree(tmp_path), getattr(Path, method), iter(range(99))
    monkeypatch.setattr(Path, method, fail_second_call)
    with pytest.raises(OSError, match="no space left"):
        export_case(tmp_path, "gqa")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("0_repeat_kv.cubin", lambda data: data[:-1], "is corrupt"),
        ("0_repeat_kv.cubin", None, "cannot be read"),
        ("gqa.h", lambda data: data + b" ", "is corrupt"),
        ("manifest.json", None, "cannot be read"),
        ("manifest.json", lambda data: data[:99], "cannot be read"),
        ("manifest.json", lambda data: b"[]", "cannot be read"),
        ("manifest.json", lambda data: data.replace(b'"cluster": 1', b'"cluster": 2'), "is corrupt"),
        ("manifest.json", lambda data: json.dumps(json.loads(data) | {"format": 99}).encode(), "has format 99"),
    ],
)
def test_a_corrupt_file_is_rejected_and_named(tmp_path, file_name, corrupt, message):
    path = export_case(tmp_path, "gqa") / file_name
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(cudrv.BundleError, match=f"{re.escape(str(path))} .*{message}"):
        cudrv.load_bundle(path.parent)


def test_a_bundle_with_crlf_line_ends_loads_and_is_replaceable(tmp_path):
    bundle_directory = export_case(tmp_path, "gqa")
    expected_files = read_tree(tmp_path)
    expected_manifest = cudrv.load_bundle(bundle_directory).manifest
    convert_to_crlf(bundle_directory)
    assert read_tree(tmp_path) != expected_files
    assert cudrv.load_bundle(bundle_directory).manifest == expected_manifest
    export_case(tmp_path, "gqa")
    assert read_tree(tmp_path) == expected_files


def export_and_load(directory, index):
    """Consecutive indices give bundles with different cubins and headers."""
    with cudrv.export_bundle(directory, "gqa") as stream:
        kv = cudrv.empty((1, 2, 1 + index, 64), (BF16, F32)[index % 2], stream=stream)
        cudrv.repeat_kv(kv, 4, stream=stream)
    assert list(cudrv.load_bundle(Path(directory, "gqa")).steps) == ["repeat_kv"]


def test_concurrent_exports_to_a_new_directory_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(export_and_load, [tmp_path / "build"] * 60, range(60)))
    assert os.listdir(tmp_path / "build") == ["gqa"]


def test_loads_succeed_while_processes_export(tmp_path):
    for index in range(2):
        export_and_load(tmp_path, index)
    command = [sys.executable, "-c", WORKER_SCRIPT, tmp_path]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in range(3)
        ]
        for process in processes:
            assert process.stdout.readline() == b"ready\n"
        for process in processes:
            process.stdin.close()
        while any(process.poll() is None for process in processes):
            assert list(cudrv.load_bundle(tmp_path / "gqa").steps) == ["repeat_kv"]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert os.listdir(tmp_path) == ["gqa"]


@pytest.mark.parametrize("through_symlink", [False, True])
def test_a_load_between_the_renames_of_an_export_waits_for_the_new_bundle(tmp_path, monkeypatch, through_symlink):
    load_path = export_case(tmp_path / "build", "gqa", multiprocessors=7)
    if through_symlink:
        (tmp_path / "link").symlink_to(load_path)
        load_path = tmp_path / "link"
    original_rename = Path.rename
    loads = []

    def rename_and_start_load(source, target):
        original_rename(source, target)
        if not loads:
            loads.append(pool.submit(cudrv.load_bundle, load_path))
            assert not wait(loads, timeout=0.2).done

    monkeypatch.setattr(Path, "rename", rename_and_start_load)
    with ThreadPoolExecutor(1) as pool:
        export_case(tmp_path / "build", "gqa", multiprocessors=9)
    assert loads[0].result().manifest["multiprocessors"] == 9


@pytest.mark.parametrize("parent_mode", [0o555, 0o111], ids=["read_only", "unlistable"])
def test_a_load_needs_no_write_permission(tmp_path, parent_mode):
    bundle_directory = export_case(tmp_path / "build", "gqa")
    directories = bundle_directory, bundle_directory.parent
    # Permissions do not restrict root, so the modification times are checked too.
    for directory, mode in zip(directories, (0o555, parent_mode), strict=True):
        os.utime(directory, ns=(0, 0))
        directory.chmod(mode)
    try:
        assert "repeat_kv" in cudrv.load_bundle(bundle_directory).steps
        assert [directory.stat().st_mtime_ns for directory in directories] == [0, 0]
    finally:
        for directory in directories:
            directory.chmod(0o755)


def test_an_export_works_on_a_file_system_without_flock(tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    export_and_load(tmp_path, 0)


def test_a_missing_parent_directory_is_a_bundle_error(tmp_path):
    with pytest.raises(cudrv.BundleError, match="cannot be read"):
        cudrv.load_bundle(tmp_path / "missing" / "gqa")
