"""Listing files as people store them: in any letter case, and among what operating systems leave lying around."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from cleo_seg.data import Files

LOSSLESS = (".png", ".tif", ".tiff", ".bmp")
# Those that cannot be read count too: they are refused by name, and not passed over.
PHOTO_TYPES = (
    *LOSSLESS,
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".webp", ".gif", ".avif", ".jp2", ".ppm", ".pgm"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".exr", ".dcm"),
)
LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    found = list(os.scandir(folder)) if folder.is_dir() else []
    kept = (entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in LITTER)
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path, names: Collection[str] | None = None) -> list[Path]:
    """The folders in a folder, or those with one of the lower-case `names`."""
    inside = (folder / entry.name for entry in entries(folder) if entry.is_dir())
    return [path for path in inside if names is None or path.name.lower() in names]


def walk(folder: Path, deep: bool = True, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Every file in a folder and, if `deep`, below it, with its relative name."""
    for entry in entries(folder):
        if not entry.is_dir():
            yield unicodedata.normalize("NFC", prefix + entry.name), folder / entry.name
        elif deep and not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from walk(folder / entry.name, deep, f"{prefix}{entry.name}/")


def named(listing: Iterable[tuple[str, Path]], endings: tuple[str, ...], problems: list[str]) -> Files:
    """The files of a listing that have one of the lower-case `endings`, by their names without it."""
    found: Files = {}
    for name, path in listing:
        if name.lower().endswith(endings):
            stem = name[: -len(next(filter(name.lower().endswith, endings)))]
            if found.setdefault(stem, path) != path:
                problems.append(f"{found[stem]} and {path} have the same name: rename or remove one")
    return found
