"""Writing files so that a kill never leaves half of one, reading them back, and fingerprints."""

import csv
import hashlib
import io
import json
import os
import pickle
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from cleo_seg.cleo import FORMAT
from cleo_seg.data import InputError
from cleo_seg.errors import out_of_memory

PRIVATE = 0o600  # the mode of a file that only its owner may read
DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, LookupError)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file to write to, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # unique, as jobs may share a folder
    try:
        partial.touch(mode)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps a full disk
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"cannot write {path} ({cause.strerror or cause})") from None
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    write(path, as_json(content))


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # the mark tells Excel that it is UTF-8


def read_json(path: Path, limit: int = 2**30, **options: Any) -> Any:
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {limit:,} bytes")
    try:
        return json.loads(path.read_bytes(), **options)
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of 32 levels") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8: {error}") from None


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Empty if the file is missing, or holds something else."""
    record = read_json(path) if path.exists() else {}
    return record if isinstance(record, dict) else {}


def save(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        dump(content, file)


def dump(content: dict[str, Any], file: IO[bytes]) -> None:
    torch.save({**content, "format": FORMAT}, file)


def load(path: Path) -> dict[str, Any]:
    """A file from `save`, in the format that it was written in."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not look at the checksums
                raise zipfile.BadZipFile
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (OSError, *DAMAGE) as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged or no checkpoint: restore it") from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"{path} is not one of this program's checkpoints: give a METHOD/taskN.pt of a run")
    if content["format"] not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {content['format']!r}, and this release reads up to {FORMAT}: upgrade it")
    return content


def digest(content: Any) -> str:
    """A fingerprint of a file, given its path, of bytes, or of anything that JSON can hold."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    encoded = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:32]


def stamp(path: Path) -> list[int]:
    """What changes when a file does, without reading it."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cache_folder() -> Path:
    """Outside the dataset, which may be read-only. It holds the user's photos, so it is closed to all others."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cleo-seg")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder
