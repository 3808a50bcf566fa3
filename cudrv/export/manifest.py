"""A bundle's manifest.json, and the checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any

from cudrv.core.errors import BundleError

WRITTEN_FORMAT = 3
READABLE_FORMATS = 1, 2, 3
FILE_NAME = "manifest.json"

type Json = dict[str, Any]


def compute_file_checksum(file_name: str, data: bytes) -> str:
    """Returns the SHA-256 of a bundle's file. In the C header CRLF counts as LF, since Git may convert line ends."""
    if file_name.endswith(".h"):
        data = data.replace(b"\r\n", b"\n")
    return hashlib.sha256(data).hexdigest()


def serialize_manifest(fields: Json) -> bytes:
    """Returns the contents of manifest.json: `fields`, with the format number and the checksum added."""
    manifest = {"format": WRITTEN_FORMAT, **fields}
    return json.dumps(manifest | {"checksum": _compute_manifest_checksum(manifest)}, indent=1).encode() + b"\n"


def read_manifest(bundle_directory: Path) -> Json:
    """Returns the parsed manifest in `bundle_directory`, without its checksum.

    Raises:
        BundleError: The manifest is missing, corrupt or of an unknown format.
    """
    path = bundle_directory / FILE_NAME
    try:
        manifest = json.loads(path.read_bytes())
        format_number = manifest["format"]
        checksum = manifest.pop("checksum", None)
    except (OSError, ValueError, LookupError, RecursionError, TypeError) as error:
        raise BundleError(f"{path} cannot be read as a bundle's manifest: {error!r}") from error
    if format_number not in READABLE_FORMATS:
        formats = ", ".join(map(str, READABLE_FORMATS))
        raise BundleError(f"{path} has format {format_number!r}; this release of cudrv reads formats {formats}")
    if checksum != _compute_manifest_checksum(manifest):
        raise BundleError(f"{path} is corrupt: it does not match its checksum")
    return dict(manifest)


def _compute_manifest_checksum(manifest: Json) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
