"""Measured timings, and their CSV format: a row for each problem and kernel config."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cudrv.core.plan import DeviceProperties


class Measurement(NamedTuple):
    """The microseconds of each kernel config, by label, for one problem on one GPU."""

    problem: Any
    properties: DeviceProperties
    times_us: dict[str, float]


def write_measurements(path: Path, problem_type: Any, measurements: Iterable[Measurement]) -> None:
    """Writes each measurement as it arrives, so that an interrupted run leaves a usable file."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_list_columns(problem_type))
        for problem, properties, times_us in measurements:
            writer.writerows([*problem, *properties, label, f"{us:.6g}"] for label, us in times_us.items())
            file.flush()


def read_measurements(path: Path, problem_type: Any) -> list[Measurement]:
    """Raises ValueError if the file has other columns, no rows, or a row without a positive time."""
    columns = _list_columns(problem_type)
    field_count = len(problem_type._fields)
    times_by_key: dict[tuple[Any, DeviceProperties], dict[str, float]] = defaultdict(dict)
    with path.open(newline="") as file:
        reader = csv.reader(file)
        if (header := next(reader, [])) != columns:
            raise ValueError(f"{path} has the columns {header}; they must be {columns}")
        for row in reader:
            if len(row) != len(columns) or not 0 < float(row[-1]) < math.inf:
                raise ValueError(
                    f"{path} line {reader.line_num} is {row}; it must have {len(columns)} fields and a positive `us`"
                )
            *key_fields, label, us = row
            problem = problem_type._make(int(text) if text.isdigit() else text for text in key_fields[:field_count])
            properties = DeviceProperties._make(map(int, key_fields[field_count:]))
            times_by_key[problem, properties][label] = float(us)
    if not times_by_key:
        raise ValueError(f"{path} has no timings")
    return [Measurement(*key, times_us) for key, times_us in times_by_key.items()]


def _list_columns(problem_type: Any) -> list[str]:
    return [*problem_type._fields, *DeviceProperties._fields, "config", "us"]
