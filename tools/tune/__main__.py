"""Times every kernel config of a family, and fits the constants of its cost model to those timings."""

import argparse
import importlib
import importlib.util
import math
import re
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import cudrv
from cudrv.core.plan import DeviceProperties
from cudrv.ops.registry import FAMILIES
from tools.tune.adapter import AnyAdapter
from tools.tune.fit import compute_regrets, fit_constants
from tools.tune.measure import compile_variants, draw_problems, measure_problems
from tools.tune.timings import read_measurements, write_measurements


def run_measure(adapter: AnyAdapter, arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + arguments.time_limit
    problems = draw_problems(adapter, arguments.problems, arguments.seed, arguments.only)
    if not problems:
        raise ValueError(f"--problems {arguments.problems} and --only {arguments.only!r} select no problem")
    device = cudrv.require_gpu()
    device.set_current()
    properties = DeviceProperties(device.properties.multiprocessor_count)
    variant_count = compile_variants(adapter, problems, properties)
    print(f"{device.name}: {len(problems)} problems, {variant_count} variants compiled", flush=True)
    measurements = measure_problems(adapter, problems, properties, device.create_stream(), deadline)
    write_measurements(arguments.csv, adapter.problem_type, measurements)


def run_fit(adapter: AnyAdapter, arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("scipy") is None:
        raise ValueError("fit needs SciPy: pip install '.[tune]'")
    measurements = read_measurements(arguments.csv, adapter.problem_type)
    new_constants = fit_constants(adapter, measurements)
    source = adapter.format_source(new_constants)
    if arguments.output:
        arguments.output.write_text(source, encoding="utf-8")
    else:
        print(source, end="")
    # On stderr, so that stdout is only the module.
    for name, constants in ("old", adapter.get_constants()), ("new", new_constants):
        regrets = compute_regrets(adapter, measurements, constants)
        summary = f"mean regret {statistics.mean(regrets):.1%}, worst {max(regrets):.1%}"
        print(f"{name} constants: {summary}, over {len(regrets)} problems", file=sys.stderr)


def make_parser() -> argparse.ArgumentParser:
    families = [family.name for family in FAMILIES if importlib.util.find_spec(f"tools.tune.{family.name}")]
    parser = argparse.ArgumentParser(prog="python -m tools.tune", description=__doc__)
    commands = parser.add_subparsers(required=True)

    measure = commands.add_parser("measure", help="time every kernel config of seeded problems on the GPU")
    measure.set_defaults(run_command=run_measure)
    measure.add_argument("family", choices=families)
    measure.add_argument("--csv", type=Path, required=True, metavar="FILE", help="write the timings to this file")
    measure.add_argument("--problems", type=int, default=200, metavar="COUNT", help="default: %(default)s")
    measure.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    measure.add_argument("--only", default="", metavar="REGEX", help="draw only problems whose fields match")
    measure.add_argument(
        "--time-limit",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="start no further problem after this time, which includes compilation",
    )

    fit = commands.add_parser("fit", help="fit the cost model's constants to timings; needs no GPU")
    fit.set_defaults(run_command=run_fit)
    fit.add_argument("family", choices=families)
    fit.add_argument("csv", type=Path, metavar="FILE", help="the timings that `measure` wrote")
    fit.add_argument("--output", type=Path, metavar="FILE", help="write the module of constants instead of printing it")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    adapter = importlib.import_module(f"tools.tune.{arguments.family}").ADAPTER
    try:
        arguments.run_command(adapter, arguments)
    except (cudrv.GpuUnavailableError, OSError, ValueError, re.error) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
