"""Writing files so that a kill never leaves half of one, and fingerprints."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write to, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # unique, as jobs may share a folder
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n")


def digest(content: Any) -> str:
    """A fingerprint of a file, given its path, or of anything that JSON can hold."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
