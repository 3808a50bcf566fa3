"""The `cudrv` command."""

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path

import cuda.bindings
import cuda.core

import cudrv
from cudrv import demo, quantize_command
from cudrv.export import command as export_command
from cudrv.export.write import DEFAULT_PROPERTIES
from cudrv.formats.block_fp8 import SelectionOptions
from cudrv.runtime import compiler
from cudrv.runtime.context import get_driver_version


def print_info() -> int:
    """Show the GPUs, the driver, the compiler and the cache."""
    print(
        f"cudrv    {cudrv.__version__} (cuda.core {cuda.core.__version__}, cuda.bindings {cuda.bindings.__version__})"
    )
    try:
        print("driver   CUDA {}.{}".format(*get_driver_version()))
        for device in cuda.core.Device.get_all_devices():
            print(f"GPU {device.device_id}    {_describe_device(device)}")
    except cudrv.GpuUnavailableError as error:
        print(f"GPU      none: {error}")
    print("NVRTC    {}.{}, for {}".format(*compiler.get_nvrtc_version(), compiler.ARCH))
    directory = compiler.get_cache_directory()
    sizes = [path.stat().st_size for path in directory.glob("entries/*/*")]
    print(f"cache    {directory} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)")
    return 0


def _describe_device(device: cuda.core.Device) -> str:
    try:
        cudrv.require_gpu(device.device_id)
    except cudrv.GpuUnavailableError as error:
        return f"not usable: {error}"
    return f"{device.name}, sm_{device.arch}, {device.properties.multiprocessor_count} multiprocessors"


def _add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_directory", type=Path, metavar="MODEL_DIRECTORY", help="holds config.json and safetensors weights"
    )
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY", help="must not exist")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave the tensors with matching names unquantized, with * and ? as in a shell; may be repeated",
    )
    parser.add_argument(
        "--partial-blocks",
        action="store_true",
        help="also quantize sizes that are not multiples of 128; transformers cannot dequantize them",
    )
    parser.add_argument(
        "--fused-experts",
        action="store_true",
        help="keep 3-D expert tensors 3-D, and quantize them for any model type; transformers cannot dequantize them",
    )


def _run_quantize(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    options = SelectionOptions(arguments.skip, arguments.partial_blocks, arguments.fused_experts)
    try:
        quantize_command.quantize_model(arguments.model_directory, arguments.output_directory, options)
    except ModuleNotFoundError as error:
        parser.exit(1, f"cudrv quantize: {error}; install cudrv with its extra 'checkpoint': safetensors and tqdm\n")
    except (MemoryError, OSError, ValueError, cudrv.GpuUnavailableError) as error:
        parser.exit(1, f"cudrv quantize: {error}\n")
    except KeyboardInterrupt:
        parser.exit(128 + signal.SIGINT, "cudrv quantize: interrupted\n")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line `arguments`, by default the process's, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="cudrv", description=cudrv.__doc__)
    parser.add_argument("--version", action="version", version=cudrv.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("demo", demo.run), ("info", print_info)):
        commands.add_parser(name, help=command.__doc__).set_defaults(command=command)
    quantize = commands.add_parser("quantize", help="Write a model as a block-FP8 checkpoint that transformers loads.")
    _add_quantize_arguments(quantize)
    export = commands.add_parser(
        "export",
        help="Write ops as cubins, a manifest and a C header. With no op, write a sample of each family.",
        epilog=export_command.GRAMMAR,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    export.add_argument("tokens", nargs="*", metavar="OP [NAME=VALUE ...]")
    export.add_argument("--out", type=Path, required=True, metavar="DIR", help="the bundle goes to DIR/NAME")
    export.add_argument("--name", help="the bundle's directory name and the prefix in C (default: the first op)")
    export.add_argument(
        "--max-token-count",
        type=int,
        metavar="N",
        help="the largest value of T in shapes; a step that uses T takes the count at run time",
    )
    export.add_argument(
        "--multiprocessors",
        type=int,
        default=DEFAULT_PROPERTIES.sm_count,
        metavar="N",
        help="the SM count to tune for (default: %(default)s)",
    )
    export.add_argument(
        "--max-cluster-size",
        type=int,
        default=DEFAULT_PROPERTIES.max_cluster_size,
        metavar="N",
        help="the most blocks in a cluster; lower it for a small green-context partition (default: %(default)s)",
    )

    # `parse_args` would take only the tokens before the first option.
    parsed, remaining_tokens = parser.parse_known_args(arguments)
    if "model_directory" in parsed:
        return _run_quantize(quantize, parser.parse_args(arguments))
    if "command" in parsed:
        return int(parser.parse_args(arguments).command())
    try:
        export_command.export_ops(
            [*parsed.tokens, *remaining_tokens],
            parsed.out,
            parsed.name,
            max_token_count=parsed.max_token_count,
            multiprocessors=parsed.multiprocessors,
            max_cluster_size=parsed.max_cluster_size,
        )
    except (OSError, TypeError, ValueError) as error:
        export.exit(1, f"cudrv export: {error}\n")
    return 0
