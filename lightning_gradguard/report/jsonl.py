"""The files in the log folder, above all the findings: one JSON object a line."""

import json
import re

import fsspec

from lightning_gradguard.findings import Finding, to_plain

FILE_NAME = "gradguard.jsonl"
FORMAT_VERSION = 1
# A protocol, or a chain of them such as `simplecache::s3://`.
_URL = re.compile(r"(?!file://)([\w+.-]+::)*[\w+.-]+://")


def line_of(finding: Finding) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **to_plain(finding)}, allow_nan=False).encode() + b"\n"


def write_file(folder: str, name: str, data: bytes, appends: bool = False) -> None:
    """Write and close a file, so that a crash cannot lose it. `folder` is any `fsspec` path, and is made if need be."""
    # fsspec would read a `::` in a local path as a chain of file systems.
    filesystem, path = fsspec.core.url_to_fs(folder) if _URL.match(folder) else (fsspec.filesystem("file"), folder)
    filesystem.makedirs(path, exist_ok=True)
    path = f"{path.rstrip('/')}/{name}"
    if appends and "file" in filesystem.protocol:
        with filesystem.open(path, "ab") as file:
            file.write(data)
    else:
        # Object stores cannot append, and some overwrite when asked to.
        filesystem.pipe_file(path, filesystem.cat_file(path) + data if appends and filesystem.exists(path) else data)
