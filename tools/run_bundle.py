"""Builds run_bundle.c for a bundle, and runs its steps on host arrays."""

import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib
from numpy.typing import NDArray

from cudrv.export.manifest import read_manifest

SOURCE = Path(__file__).with_suffix(".c")
COMPILERS = {"c99": ("cc", "-x", "c", "-std=c99"), "c++17": ("c++", "-x", "c++", "-std=c++17")}
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Werror"
RESULT_PREFIX = "run "

type Arrays = Mapping[str, NDArray[Any]]


class Run(NamedTuple):
    """One call of a step, on fresh copies of the operands. `byte_ranges` selects a part of any of them.

    If `call_count` is not 0, a graph of that many calls, which rotate over `set_count` copies, is then timed.
    """

    token_count: int = 0
    byte_ranges: Mapping[str, range] = {}
    digested: Collection[str] = ()
    set_count: int = 1
    call_count: int = 0


class RunResult(NamedTuple):
    """`digests` are in the header's order, and `us` is the time of one call."""

    digests: list[int]
    us: float


class StepOutput(NamedTuple):
    """`operands` have their values after the last run. `messages` has a line for each invalid input."""

    operands: Arrays
    messages: str
    results: list[RunResult]


class BundleProgram:
    """The C program of one bundle, built in `build_directory`."""

    def __init__(self, bundle: Path, build_directory: Path) -> None:
        self._step_names = [step["name"] for step in read_manifest(bundle)["steps"]]
        self._path = build_directory / f"run_{bundle.name}"
        link_flags = ["-x", "none", str(load_nvidia_dynamic_lib("cuda").abs_path), "-o", str(self._path)]
        subprocess.run([*make_compile_command("c99", SOURCE), *make_bundle_flags(bundle), *link_flags], check=True)

    def run_step(self, step: str, operands: Arrays, runs: Sequence[Run] = (Run(),)) -> StepOutput:
        """Makes all `runs` in one process. `operands` are contiguous, and in the header's order."""
        with tempfile.TemporaryDirectory() as directory:
            paths = {name: Path(directory, f"{name}.bin") for name in operands}
            for name, path in paths.items():
                operands[name].tofile(path)
            command = [self._path, str(self._step_names.index(step)), *paths.values()]
            script = "".join(_format_run(run, operands) for run in runs)
            lines = subprocess.check_output(list(map(str, command)), input=script, text=True).splitlines(keepends=True)
            arrays = {name: np.fromfile(paths[name], a.dtype).reshape(a.shape) for name, a in operands.items()}
        rows = [line.split()[1:] for line in lines if line.startswith(RESULT_PREFIX)]
        messages = "".join(line for line in lines if not line.startswith(RESULT_PREFIX))
        return StepOutput(arrays, messages, [RunResult(list(map(int, row[:-1])), float(row[-1])) for row in rows])


def make_compile_command(language: str, source: Path) -> list[str]:
    return [*COMPILERS[language], "-O2", *WARNINGS, f"-isystem{find_nvidia_header_directory('cudart')}", str(source)]


def make_bundle_flags(bundle: Path) -> list[str]:
    """The flags for a source file that includes run_bundle.h."""
    name = bundle.name
    calls = [
        f"CALL_STEP({name}_{step['name']}, {'token_count, ' if 'size_classes' in step else ''}stream)"
        for step in read_manifest(bundle)["steps"]
    ]
    macros = [f'-DHEADER="{name}.h"', f"-DBUNDLE={name}", f"-DSTEPS={' '.join(calls)}"]
    return [f"-I{bundle}", f"-I{SOURCE.parent}", *macros]


def run_in_c(bundle: Path, step: str, operands: Arrays, token_count: int = 0) -> tuple[Arrays, str]:
    """Builds the program and runs `step` once. Returns the operands' new values, and the status messages."""
    with tempfile.TemporaryDirectory() as directory:
        output = BundleProgram(bundle, Path(directory)).run_step(step, operands, [Run(token_count)])
    return output.operands, output.messages


def compute_digest(data: NDArray[np.uint8]) -> int:
    """A weighted sum of the whole 64-bit words. The weights are odd, so a change in any one word changes it."""
    words = data[: data.size // 8 * 8].view(np.uint64)
    return int(np.dot(words, np.arange(1, 2 * words.size, 2, dtype=np.uint64)))


def _format_run(run: Run, operands: Arrays) -> str:
    numbers = [run.token_count, run.set_count, run.call_count]
    for name, array in operands.items():
        byte_range = run.byte_ranges.get(name, range(array.nbytes))
        numbers += byte_range.start, len(byte_range), int(name in run.digested)
    return " ".join(map(str, numbers)) + "\n"
