"""Samples with any kind of photo and mask. A scan reads each once before learning, to find all that is wrong."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cleo_seg import __version__, cleo, files
from cleo_seg.data import VOID, Images, InputError, Plan, Sample, Table, Value, Wholes, network_size
from cleo_seg.errors import a_few
from cleo_seg.reading import classlists, hierarchy, images
from cleo_seg.reading.classlists import ClassList
from cleo_seg.reading.layouts import Found, Pair
from cleo_seg.reading.shapes import Drawing


@dataclass(frozen=True)
class Checked(Sample):
    drawing: Drawing | None
    listed: ClassList | None
    upright: bool  # turn by the EXIF tag
    stamps: list[list[int]]  # of the photo's file and the mask's
    digests: list[str]  # of the same
    look: str | None  # a fingerprint of the photo's pixels
    peak: int | None  # of a 16-bit photo
    mode: str  # the mask's, or "grey palette" or "shapes"
    census: list[tuple[int, str | None, int]]
    values: dict[int, Value] = field(default_factory=dict)  # what each of the mask's codes stands for, or its name
    bits: int = 16  # in use, should the photo have 16

    def decode(self, detail: float = 1) -> Images:
        """A JPEG may come as small as `detail` times its size, which is faster."""
        self.check_unchanged(self.photo, 0)
        photo = images.read_photo(self.photo, self.upright, self.bits, detail)
        if self.drawing:
            return photo, self.drawing.mask(self.size)
        self.check_unchanged(self.mask, 1)
        return photo, images.read_mask(self.mask, self.upright)

    def codes(self, mask: Image.Image) -> tuple[np.ndarray, dict[int, Value]]:
        return images.codes_of(mask), self.values

    def check_unchanged(self, path: Path, index: int) -> None:
        """What the scan found out holds only for the file that it saw."""
        if not path.exists() or (files.stamp(path) != self.stamps[index] and files.digest(path) != self.digests[index]):
            raise InputError(f"{path} was changed or removed during the run: mend it, and run the same command again")


class Scaled(Wholes):
    """Whole photos and their labels, both at the network's scale."""

    samples: Sequence[Checked]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample = self.samples[index]
        size = network_size(sample.size, self.recipe)
        photo, mask = sample.decode(size[0] / sample.size[0])
        labels = sample.to_labels(mask.resize(size, Image.Resampling.NEAREST), self.table)
        return np.array(photo.resize(size, Image.Resampling.BILINEAR)), labels


class Scan:
    """What a folder's files hold, which is remembered until one changes. Problems are added to `found.problems`."""

    def __init__(self, root: Path, found: Found, own_data: bool) -> None:
        self.root, self.found = root, found
        memory = files.cache_folder() / files.digest([__version__, str(root.resolve()), own_data])
        known, fresh = {}, {}
        with suppress(OSError, ValueError):
            known = json.loads(memory.read_bytes())

        def opened(pair: Pair) -> Checked | str:
            try:
                stamps = [files.stamp(pair.photo), files.stamp(pair.mask)]
                key = files.digest([str(pair.photo), str(pair.mask), stamps, pair.drawing and pair.drawing.is_clicked])
                facts = fresh[key] = known.get(key) or inspect(pair, own_data)
            except (InputError, OSError) as error:
                return str(error)
            facts["size"] = tuple(facts["size"])
            return Checked(**pair._asdict(), **facts, pixels={}, upright=own_data, stamps=stamps)

        self.splits: dict[str, list[Checked]] = {}
        with ThreadPoolExecutor(min(cleo.cores(), 16)) as pool:  # Pillow and hashlib release the interpreter's lock
            for split, pairs in found.splits.items():
                results = list(pool.map(opened, pairs))
                found.problems += [result for result in results if isinstance(result, str)]
                self.splits[split] = [result for result in results if isinstance(result, Checked)]
        self.every = self.splits["train"] + self.splits["val"]
        if fresh.keys() != known.keys():
            with suppress(OSError):
                files.write(memory, json.dumps(fresh).encode(), files.PRIVATE)

    def bits(self) -> int | None:
        """How many bits the 16-bit training photos use, if there are any."""
        peaks = [sample.peak for sample in self.splits["train"] if sample.peak is not None]
        return next(bits for bits in (8, 10, 12, 14, 16) if max(peaks) < 2**bits) if peaks else None

    def raw_values(self) -> list[set[Value]]:
        """Each mask's values when nothing says how to read them: numbers, unless there is a colour mask."""
        colours = (rgb for sample in self.every if sample.mode == "RGB" for _, rgb, _ in sample.census)
        table: Table = {"#000000": 0} if None in map(images.grey_of, colours) else {0: 0}
        return [set(values_in(sample, table).values()) for sample in self.every]

    def entry(self, experiment: str) -> hierarchy.Entry:
        """A hierarchy of the labels' own names."""
        if unnamed := next((sample for sample in self.every if not (sample.listed or sample.drawing)), None):
            advice = "put their class list beside them, or give the values in a hierarchy.json"
            raise InputError(f"nothing names the values of {unnamed.mask} and its like: {advice}")
        return classlists.entry(self.found.classes, self.names_in_use(), experiment)

    def names_in_use(self) -> Iterator[str | None]:
        for sample in self.every:
            if sample.drawing:
                yield from sample.drawing.names
            elif sample.listed:
                with suppress(InputError):  # `read` says so
                    values = values_in(sample, dict.fromkeys(sample.listed.names, 0))
                    yield from map(sample.listed.names.get, values.values())

    def read(self, plan: Plan, bits: int | None) -> tuple[Plan, list[Checked], list[Checked]]:
        """The plan with the labels' names, and the samples for training and for validation.

        This is the one way from a pixel to its class: by its name if it has one, and else by its value.
        """
        splits: dict[str, list[Checked]] = {"train": [], "val": []}
        table, names = plan.scoring_labels(plan.last), dict[str, Path]()
        meanings = {each: each.meanings(plan) for each in {sample.listed for sample in self.every} if each}
        tables = {each: {value: 0 if value in each.names else VOID for value in meanings[each]} for each in meanings}
        colours: dict[Any, dict[int, tuple[str, Path]]] = defaultdict(dict)
        for split, samples in self.splits.items():
            for sample in samples:
                try:
                    if sample.peak is not None and (problem := images.misfit(sample.peak, bits or 16)):
                        raise InputError(f"{sample.photo} has 16 bits, but {problem}")
                    if sample.drawing:
                        values: dict[int, Any] = {code: name for code, name, _ in sample.census}
                    elif listed := sample.listed:
                        values = declared_values(sample, tables[listed], colours[listed])
                        values = {code: meanings[listed][value] for code, value in values.items()}
                    else:
                        values = declared_values(sample, table, colours[None])
                except InputError as error:
                    self.found.problems.append(str(error))
                    continue
                pixels = Counter[Value]()
                for code, _, count in sample.census:
                    pixels[values[code]] += count
                names |= {name: sample.mask for name in pixels if isinstance(name, str) and name not in table}
                splits[split].append(replace(sample, pixels=dict(pixels), values=values, bits=bits or 16))
        self.found.problems += strangers(splits["train"] + splits["val"], plan, self.root)
        return hierarchy.with_names(plan, names, self.found.problems), splits["train"], splits["val"]


def declared_values(sample: Checked, table: Table, colours: dict[int, tuple[str, Path]]) -> dict[int, Value]:
    """What `values_in` gives, if it is all in the table, and a palette agrees with the `colours` so far."""
    values = values_in(sample, table)
    if stray := [value for value in values.values() if value not in table]:
        if any(len(str(value)) > len("#rrggbb") for value in stray):
            raise InputError(f"{sample.mask} {images.TRANSPARENT}")
        where = sample.listed.source if sample.listed else "a class"
        advice = f'fix the mask, or add it to {where} or to "ignore"'
        raise InputError(f"{sample.mask} holds the undeclared value {a_few(stray)}: {advice}")
    if sample.upright and "palette" in sample.mode and reads_numbers(table):  # on own data
        check_palette(sample, table, colours)
    return values


def values_in(sample: Checked, table: Table) -> dict[int, Value]:
    """What each code in a mask stands for: its number, or its colour if that is how the classes are given."""
    shown: dict[int, Any] = {code: colour for code, colour, _ in sample.census}
    if sample.mode == "RGB":
        if any(str(value).startswith("#") for value in table):
            return shown
        if None in map(images.grey_of, shown.values()):
            advice = 'give the classes their colours, as "#rrggbb"'
            advice = f"save it with the indices of {sample.listed.source}" if sample.listed else advice
            raise InputError(f"{sample.mask} is a colour mask: {advice}")
        return {code: code & 255 for code in shown}
    if sample.mode == "I" or reads_numbers(table):
        return {code: code for code in shown}
    # Void may be a number even so.
    return {code: code if code in table and rgb not in table else rgb for code, rgb in shown.items()}


def strangers(samples: list[Checked], plan: Plan, root: Path) -> Iterator[str]:
    """Masks among predicted ones that have neither their palette nor an overlay, if they may be numbered otherwise."""
    for listed in dict.fromkeys(sample.listed for sample in samples if sample.mode == "palette"):
        if not (listed and listed.is_predicted):
            continue
        folder = listed.source.parent
        has_rival = classlists.any_above(folder, root)
        for sample in (each for each in samples if each.listed is listed and each.mode != "palette"):
            by_value = ((name, plan.paths.get(plan.values.get(code, ""))) for code, name in sample.values.items())
            differs = has_rival or any(path and name not in path for name, path in by_value)
            if differs and not (folder / "overlays" / sample.mask.relative_to(folder).with_suffix(".jpg")).exists():
                advice = "keep predicted masks with their palette, and with that file in a subfolder of their own"
                yield f"{sample.mask} could be numbered as in {listed.source}, or as your own masks are: {advice}"


def reads_numbers(table: Table) -> bool:
    return any(isinstance(value, int) and label != VOID for value, label in table.items())


def inspect(pair: Pair, upright: bool) -> dict[str, Any]:
    """The fields of `Checked` that depend on the files alone."""
    photo = images.inspect_photo(pair.photo, upright)
    if pair.drawing:
        size, mode = pair.drawing.size or photo["size"], "shapes"
        digest = files.digest(repr((pair.drawing.size, pair.drawing.shapes)).encode())
        census = pair.drawing.census(size) if size == photo["size"] else []
    else:
        mask = images.read_mask(pair.mask, upright)
        size, mode, digest = mask.size, mask.mode, files.digest(pair.mask)
        census = images.census(mask, pair.mask)
        if mode == "P":
            palette = mask.getpalette() or []
            mode = "grey palette" if palette[0::3] == palette[1::3] == palette[2::3] else "palette"
    if size != photo["size"]:
        sizes = "{} is {}x{}, but its photo {} is {}x{}".format(pair.mask, *size, pair.photo.name, *photo["size"])
        raise InputError(f"{sizes}: export the labels at the size and way up in which the photo is shown")
    return photo | {"mode": mode, "census": census, "digests": [files.digest(pair.photo), digest]}


def check_palette(sample: Checked, table: Collection[Value], seen: dict[int, tuple[str, Path]]) -> None:
    """Indices are values only if they mean the same in every file. `seen` gathers each one's colour."""
    if sample.mode == "grey palette":  # PNG optimisers turn a grey mask into a palette of its greys, under new indices
        greys = {index: images.grey_of(colour) for index, colour, _ in sample.census}
        if all(grey in table for grey in greys.values()) and any(g not in (0, 255, i) for i, g in greys.items()):
            raise InputError(f"{sample.mask} has a palette whose indices and greys could both be meant: save as grey")
        if all(grey == index for index, grey in greys.items()):
            return
    for index, colour, _ in sample.census:
        colour = str(colour)[: len("#rrggbb")]
        first, other = seen.setdefault(index, (colour, sample.mask))
        if first != colour:
            raise InputError(
                f"index {index} is {colour} in {sample.mask}, but {first} in {other}: if colours mark the classes, "
                'give them as "#rrggbb" in the hierarchy; if indices do, save the masks with one palette'
            )
