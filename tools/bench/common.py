"""Types and helpers for the benchmark suites."""

import csv
import functools
import importlib.util
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cuda.core import Stream

from cudrv import timing
from cudrv.core.dtypes import BF16, F16, F32

RECORDED_DIRECTORY = Path(__file__).parent.parent / "recorded"
DTYPES = {"bf16": BF16, "fp16": F16, "fp32": F32, "f16": F16, "f32": F32}

type Row = dict[str, Any]
type Suite = Callable[[BenchmarkContext], Iterable[Row]]


class BenchmarkContext(NamedTuple):
    """The GPU model, the command-line options and the stream that a suite runs with."""

    card: str
    case_pattern: re.Pattern[str]
    with_peers: bool
    stream: Stream

    def is_selected(self, case: Iterable[object]) -> bool:
        """Whether `--only` matches the comma-separated fields of `case`."""
        return bool(self.case_pattern.search(",".join(map(str, case))))

    def has_peer(self, package: str) -> bool:
        """Whether `package` is installed and `--no-peers` is not set."""
        return self.with_peers and importlib.util.find_spec(package) is not None

    def read_recorded_times(self, file_name: str, case_type: Any) -> dict[Any, float]:
        """Maps each case in tools/recorded/`file_name`, as a `case_type`, to its microseconds on this card."""
        times = {}
        with (RECORDED_DIRECTORY / file_name).open(newline="") as file:
            for row in csv.DictReader(file):
                values = (int(row[key]) if row[key].isdigit() else row[key] for key in case_type._fields)
                times[case_type._make(values)] = float(row[self.card])
        return times


@functools.cache
def measure_limit_us(read_bytes: int, written_bytes: int, stream: Stream) -> float:
    """Times a kernel that only reads `read_bytes` and writes `written_bytes`."""
    return timing.streaming_limit_us(read_bytes, written_bytes, stream=stream)


def check_result(is_correct: object, case: object, result_name: str) -> None:
    """Exits with an error unless `is_correct`, so that a wrong result is never timed."""
    if not is_correct:
        raise SystemExit(f"{case}: {result_name} differs from the reference")
