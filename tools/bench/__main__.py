"""Times a family of kernels against the streaming limit and other libraries."""

import argparse
import csv
import importlib
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import cudrv
from cudrv.ops.registry import FAMILIES
from tools.bench.common import BenchmarkContext, Row, Suite

CROSS_FAMILY_MODULES = "linear", "moe_layer", "host", "exported", "sweep"


def load_suites() -> dict[str, Suite]:
    """Merges the `SUITES` of tools/bench/<family name>.py, for every family, and of the cross-family modules."""
    suites: dict[str, Suite] = {}
    for module_name in (*(family.name for family in FAMILIES), *CROSS_FAMILY_MODULES):
        suites |= importlib.import_module(f"tools.bench.{module_name}").SUITES
    return suites


def list_columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def print_summary(rows: list[Row]) -> None:
    rows_by_op = defaultdict(list)
    for row in rows:
        rows_by_op[row["op"]].append(row)
    for op, op_rows in rows_by_op.items():
        for column in list_columns(op_rows):
            if column.endswith("_us"):
                ratios = [row[column] / row["us"] for row in op_rows if column in row]
                print(f"{op}: {column} / us has geometric mean {geometric_mean(ratios):.2f}, minimum {min(ratios):.2f}")


def main() -> None:
    suites = load_suites()
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--csv", type=Path, help="also write the rows to this file")
    parser.add_argument("--only", type=re.compile, default="", help="time the cases that match this regular expression")
    parser.add_argument("--no-peers", action="store_true", help="do not time other libraries, even if installed")
    arguments = parser.parse_args()
    try:
        device = cudrv.require_gpu()
    except cudrv.GpuUnavailableError as error:
        parser.exit(1, f"{error}\n")
    device.set_current()
    card = "H200" if "H200" in device.name else "H100"
    print(device.name)

    context = BenchmarkContext(card, arguments.only, not arguments.no_peers, device.create_stream())
    rows: list[Row] = []
    printed_columns: list[str] = []
    for row in suites[arguments.suite](context):
        if list(row) != printed_columns:
            printed_columns = list(row)
            print(*printed_columns, sep=",")
        rounded = {column: round(value, 3) if isinstance(value, float) else value for column, value in row.items()}
        print(*rounded.values(), sep=",", flush=True)
        rows.append({"card": card} | rounded)
    if not rows:
        parser.exit(1, f"no case matches {arguments.only.pattern!r}\n")
    print_summary(rows)
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list_columns(rows))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
