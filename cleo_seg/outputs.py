"""The one rule for outputs: a file is replaced only if this product wrote it, from the same inputs, and nobody has
changed it since. For each, a receipt in a hidden folder beside it holds fingerprints of its content and its inputs.
"""

from itertools import count
from pathlib import Path
from typing import Any

from cleo_seg import files
from cleo_seg.data import InputError
from cleo_seg.errors import printable


def receipt_of(path: Path) -> Path:
    return path.parent / ".cleo-seg" / files.digest(path.name)


def sources_of(path: Path) -> list[str]:
    """Fingerprints of the inputs that have given this very content. There are none for anyone else's."""
    if not (path.is_file() and receipt_of(path).is_file()):
        return []
    content, lines = files.digest(path), receipt_of(path).read_text(errors="replace").splitlines()
    return [line.removeprefix(f"{content} ") for line in lines if line.startswith(content)]


def check(path: Path, inputs: Any = None, redo: bool = False) -> None:
    """Refuse to write to `path` if that would lose anything. With `redo`, what came of other inputs may go."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if not (sources := sources_of(path)):
        what = "was changed since it was written" if receipt_of(path).exists() else "exists"
        raise InputError(f"{path} {what}, and would be lost: move it away, or write elsewhere")
    if files.digest(inputs) not in sources and not redo:
        raise InputError(f"{path} came of other inputs, and would be lost: write elsewhere, or replace it with --redo")


def write(path: Path, content: bytes, inputs: Any = None) -> None:
    """The receipt comes first and is only added to, so that a kill leaves a known file, old or new."""
    receipt_of(path).parent.mkdir(parents=True, exist_ok=True)
    with receipt_of(path).open("a") as receipt:
        print(files.digest(content), files.digest(inputs), file=receipt)
    files.write(path, content)


def refresh(path: Path, content: bytes) -> None:
    """Write one of a run's tables or figures. They never stop it: one that someone has changed is set aside."""
    try:
        if path.is_file() and path.read_bytes() == content:
            return
        if path.exists() and not sources_of(path):
            names = (path.with_suffix(f".kept{number}{path.suffix}") for number in count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            print(printable(f"{path} may have been edited, and is kept as {kept.name}"))
        write(path, content)
    except OSError as error:
        print(printable(f"{path} is out of date, as it may be open elsewhere: {error}. The same command renews it"))
