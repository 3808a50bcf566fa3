"""Records the ops called on a dry run, and writes them as a bundle."""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cudrv._version import __version__
from cudrv.core.plan import DeviceProperties
from cudrv.core.token_range import MAX_TOKEN_COUNT
from cudrv.core.validation import check_identifier, to_count
from cudrv.export import manifest
from cudrv.export.decode import decode_step
from cudrv.export.encode import encode_step
from cudrv.export.header import generate_header
from cudrv.export.storage import write_bundle
from cudrv.runtime import compiler
from cudrv.runtime.dry_run import DryRun

DEFAULT_PROPERTIES = DeviceProperties()
MAX_MULTIPROCESSORS = 1024
MAX_PORTABLE_CLUSTER_SIZE = 8
MAX_FILE_STEM_LENGTH = 64
MAX_COMPILER_THREADS = 8


@contextlib.contextmanager
def export_bundle(
    directory: str | os.PathLike[str],
    name: str,
    *,
    max_token_count: int | None = None,
    multiprocessors: int = DEFAULT_PROPERTIES.sm_count,
    max_cluster_size: int = DEFAULT_PROPERTIES.max_cluster_size,
) -> Iterator[DryRun]:
    """Records ops, and on exit writes them to `directory/name` as cubins, a manifest and a C header. Needs no GPU.

    A previous bundle in that directory is replaced. Concurrent exports and loads are safe.

    Args:
        directory: The parent of the bundle's directory. It is created if missing.
        name: The bundle's name and C prefix: a C identifier of up to 63 characters that starts with a letter.
        max_token_count: From 1 to 2**20. A step whose operands depend on `stream.token_count` then takes any count
            from 0 to this one at run time.
        multiprocessors: The SM count to tune for, from 1 to 1024. It affects speed only.
        max_cluster_size: The most blocks in a cluster, from 1 to 8. Lower it for a small green-context partition.

    Yields:
        The `stream` to pass to the ops, and to `cudrv.empty` for their operands. It runs nothing.
        `stream.name_next_step(name)` names a step.

    Raises:
        ValueError: An argument is out of range, no op was called, or two steps would have the same C name.
        TypeError: `max_token_count`, `multiprocessors` or `max_cluster_size` is not an integer.
        FileExistsError: `directory/name` holds anything but an unmodified bundle.
    """
    check_identifier("name", name)
    properties = DeviceProperties(
        sm_count=to_count("multiprocessors", multiprocessors, MAX_MULTIPROCESSORS),
        max_cluster_size=to_count("max_cluster_size", max_cluster_size, MAX_PORTABLE_CLUSTER_SIZE),
    )
    if max_token_count is not None:
        max_token_count = to_count("max_token_count", max_token_count, MAX_TOKEN_COUNT)
    dry_run = DryRun(properties, max_token_count)
    yield dry_run
    if not dry_run.steps:
        raise ValueError(f"no op was called on the stream of the export {name!r}")
    if dry_run.next_step_name is not None:
        raise ValueError(f"the step name {dry_run.next_step_name!r} was given, but no op was called after it")
    write_bundle(Path(directory, name), _build_files(name, dry_run))


def _build_files(name: str, dry_run: DryRun) -> dict[str, bytes]:
    variants = dict.fromkeys(launch.variant for _, plan in dry_run.steps for launch in plan.launches)
    cubin_files = {variant: _make_cubin_name(index, variant.kernel) for index, variant in enumerate(variants)}
    # A step of many size classes has many variants, and NVRTC releases the GIL.
    with ThreadPoolExecutor(MAX_COMPILER_THREADS) as pool:
        files = dict(zip(cubin_files.values(), pool.map(compiler.get_cubin, variants), strict=True))
    steps = [encode_step(step, plan, cubin_files) for step, plan in dry_run.steps]
    # The header is generated from the manifest's entries, so the two cannot differ.
    header = generate_header(name, {step["name"]: decode_step(step, files) for step in steps})
    files[f"{name}.h"] = header.encode()
    fields = {
        "name": name,
        "cudrv": __version__,
        "nvrtc": "{}.{}".format(*compiler.get_nvrtc_version()),
        "arch": compiler.ARCH,
        "multiprocessors": dry_run.properties.sm_count,
        "max_cluster_size": dry_run.properties.max_cluster_size,
        "files": {file_name: manifest.compute_file_checksum(file_name, data) for file_name, data in files.items()},
        "steps": steps,
    }
    return files | {manifest.FILE_NAME: manifest.serialize_manifest(fields)}


def _make_cubin_name(index: int, entry: str) -> str:
    """A mangled entry name can be longer than a file name."""
    stem = re.sub(r"\W", "_", entry, flags=re.ASCII)[:MAX_FILE_STEM_LENGTH]
    return f"{index}_{stem}.cubin"
