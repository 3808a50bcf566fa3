"""`cudrv quantize`: converts a model directory to a block-FP8 checkpoint."""

import contextlib
import functools
import re
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cudrv
from cudrv.formats import block_fp8, model_directory, safetensors
from cudrv.formats.block_fp8 import Selection, SelectionOptions
from cudrv.formats.model_directory import CONFIG_NAME
from cudrv.formats.safetensors import TensorHeader
from cudrv.ops.fp8.reference import NAN_CODE
from cudrv.runtime.protocols import StreamLike

type Quantizer = Callable[[NDArray[Any]], tuple[NDArray[Any], NDArray[Any]]]


def quantize_model(input_directory: Path, output_directory: Path, options: SelectionOptions) -> None:
    """Writes the checkpoint, and prints a report. On any exception, nothing is left on disk."""
    model_directory.check_output_directory(output_directory, input_directory)
    shards = safetensors.read_headers(input_directory)
    headers = {name: header for shard in shards.values() for name, header in shard.items()}
    config = safetensors.read_json_object(input_directory / CONFIG_NAME)
    block_fp8.check_model(config, headers)
    selection = block_fp8.select_tensors(config, headers, options)
    skip_report = _format_skip_report(selection, headers)
    quantized_count = len(headers) - len(selection.skip_reasons)
    if quantized_count == 0:
        raise ValueError(f"no tensor of {input_directory} can be quantized.\n{skip_report}")

    paths = model_directory.list_files(input_directory)
    side_paths = [path for path in paths if not model_directory.is_weight_file(path)]
    side_bytes = sum((input_directory / path).stat().st_size for path in side_paths)
    input_bytes = sum(header.nbytes for header in headers.values())
    output_bytes = block_fp8.count_output_bytes(selection, headers)
    model_directory.check_free_space(output_directory.parent, output_bytes + side_bytes)
    quantizer = create_quantizer()

    with _exit_on_termination(), model_directory.create_directory_atomically(output_directory) as directory:
        model_directory.copy_files(side_paths, input_directory, directory)
        config["quantization_config"] = block_fp8.make_quantization_config(selection)
        safetensors.write_json_object(directory / CONFIG_NAME, config)
        weight_map = _convert_shards(list(shards), directory, selection, quantizer, input_bytes)
        safetensors.write_index(directory, weight_map, output_bytes)

    print(skip_report)
    converted_names = {safetensors.INDEX_NAME, *(path.name for path in shards)}
    omitted_names = [str(path) for path in paths if path not in side_paths and str(path) not in converted_names]
    if omitted_names:
        print(f"Other weight files, not copied: {', '.join(omitted_names)}")
    print(
        f"Wrote {output_directory}: {quantized_count} of {len(headers)} tensors quantized, "
        f"{input_bytes / 1e6:,.1f} MB to {output_bytes / 1e6:,.1f} MB"
    )


def create_quantizer() -> Quantizer:
    """Returns a function from a host weight to its host codes and scales, which runs on the GPU."""
    device = cudrv.require_gpu()
    device.set_current()
    return functools.partial(_quantize_weight, stream=device.create_stream())


def _quantize_weight(weight: NDArray[Any], stream: StreamLike) -> tuple[NDArray[Any], NDArray[Any]]:
    x = cudrv.to_device(weight, stream=stream)
    quantized = cudrv.group_quantize(x, block="2d", stream=stream)
    codes, scales = quantized.to_checkpoint(stream=stream)
    return codes.numpy(stream=stream), scales.numpy(stream=stream)


def _convert_shards(
    paths: list[Path], directory: Path, selection: Selection, quantizer: Quantizer, input_bytes: int
) -> dict[str, str]:
    """Returns the shard name of each output tensor."""
    from tqdm import tqdm

    weight_map: dict[str, str] = {}
    with tqdm(total=input_bytes, unit="B", unit_scale=True) as progress:
        for path in paths:
            progress.set_description(path.name)
            tensors: dict[str, NDArray[Any]] = {}
            for name, tensor in safetensors.iterate_tensors(path):
                tensors |= _convert_tensor(name, tensor, selection, quantizer)
                progress.update(tensor.nbytes)
            safetensors.write_shard(directory / path.name, tensors)
            weight_map |= dict.fromkeys(tensors, path.name)
    return weight_map


def _convert_tensor(name: str, tensor: NDArray[Any], selection: Selection, quantizer: Quantizer) -> safetensors.Tensors:
    if name in selection.skip_reasons:
        return {name: tensor}
    codes, scales = quantizer(tensor)
    # Exactly the non-finite values get this code. It is the largest as an int8, so the test needs no temporary.
    signed_codes = codes.view(np.int8)
    if signed_codes.max() == NAN_CODE:
        index = tuple(map(int, np.unravel_index(signed_codes.argmax(), codes.shape)))
        raise ValueError(f"the tensor {name!r} holds {tensor[index]} at index {index}; weights must be finite")
    return block_fp8.name_quantized_tensors(selection, name, codes, scales)


def _format_skip_report(selection: Selection, headers: Mapping[str, TensorHeader]) -> str:
    """Groups the tensors by reason, with * for layer and expert numbers."""
    groups = defaultdict[str, list[str]](list)
    for name, reason in sorted(selection.skip_reasons.items()):
        groups[reason].append(name)
    lines = [f"Left unquantized: {len(selection.skip_reasons)} tensors"]
    for reason, names in groups.items():
        lines.append(f"  {reason}: {sum(headers[name].nbytes for name in names) / 1e6:,.1f} MB")
        patterns = [re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names]
        example_names = dict(zip(patterns, names, strict=True))
        for pattern, count in Counter(patterns).items():
            lines.append(f"    {example_names[pattern]}" if count == 1 else f"    {pattern} ({count} tensors)")
    return "\n".join(lines)


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit, so that cleanup runs, unless they are ignored, as under nohup."""

    def raise_exit(signal_number: int, frame: object) -> None:
        raise SystemExit(128 + signal_number)

    with contextlib.ExitStack() as stack:
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, raise_exit)
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield
