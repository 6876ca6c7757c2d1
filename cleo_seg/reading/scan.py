"""Reading every file once before learning: to find all that is wrong, and which values each mask holds."""

import json
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cleo_seg import files
from cleo_seg.data import VOID, Size, Table, Value
from cleo_seg.errors import InputError, a_few
from cleo_seg.reading import images
from cleo_seg.reading.layouts import Found, Pair
from cleo_seg.reading.samples import Checked
from cleo_seg.speed.machine import cores


class Facts(NamedTuple):
    """What a pair's files hold, whatever the hierarchy says."""

    size: Size
    peak: int | None  # of a 16-bit photo
    look: str | None
    mode: str  # the mask's, or "grey palette" or "shapes"
    census: list[tuple[int, str | None, int]]
    digests: tuple[str, str]
    stamps: list[list[int]]


class Scan:
    """A folder's facts. They are remembered until a file changes; problems are added to `found.problems`."""

    def __init__(self, root: Path, found: Found, own_data: bool) -> None:
        self.found, self.own_data = found, own_data
        memory = files.cache_folder() / files.digest(["scan", str(root.resolve()), own_data])
        known, fresh = {}, {}
        with suppress(OSError, ValueError):
            known = json.loads(memory.read_bytes())

        def facts_of(pair: Pair) -> Facts | str:
            try:
                stamps = [files.stamp(pair.photo), files.stamp(pair.mask)]
                key = files.digest([str(pair.photo), str(pair.mask), stamps])
                fresh[key] = known.get(key) or inspect(pair, own_data, stamps)
            except (InputError, OSError) as error:
                return str(error)
            return Facts(*fresh[key])

        self.facts: dict[str, list[tuple[Pair, Facts]]] = {}
        with ThreadPoolExecutor(min(cores(), 16)) as pool:  # Pillow and hashlib release the interpreter's lock
            for split, pairs in found.splits.items():
                results = list(zip(pairs, pool.map(facts_of, pairs), strict=True))
                found.problems += [result for _, result in results if isinstance(result, str)]
                self.facts[split] = [(pair, result) for pair, result in results if isinstance(result, Facts)]
        if fresh.keys() != known.keys():
            with suppress(OSError):
                files.write_json(memory, fresh, indent=None)

    def bits(self) -> int | None:
        """How many bits the 16-bit training photos use, if there are any."""
        peaks = [facts.peak for _, facts in self.facts["train"] if facts.peak is not None]
        return next(bits for bits in (8, 10, 12, 14, 16) if max(peaks) < 2**bits) if peaks else None

    def raw_values(self) -> list[set[Value]]:
        """Each mask's values when no hierarchy says how to read them: numbers, unless there is a colour mask."""
        every = [facts for split in self.facts.values() for _, facts in split]
        colours = (rgb for facts in every if facts.mode == "RGB" for _, rgb, _ in facts.census)
        table: Table = {"#000000": 0} if None in map(images.grey_of, colours) else {0: 0}
        return [set(self.values(*item, table).values()) for split in self.facts.values() for item in split]

    def samples(self, table: Table, bits: int | None) -> tuple[list[Checked], list[Checked]]:
        """The samples for training and for validation, for masks with the values of `table`."""
        splits: dict[str, list[Checked]] = {"train": [], "val": []}
        colours: dict[int, tuple[str | None, Path]] = {}
        for split, items in self.facts.items():
            for pair, facts in items:
                try:
                    sample = self.sample(pair, facts, table, bits or 16)
                    if self.own_data and "palette" in facts.mode and reads_numbers(table):
                        check_palette(pair.mask, facts, table, colours)
                    splits[split].append(sample)
                except InputError as error:
                    self.found.problems.append(str(error))
        return splits["train"], splits["val"]

    def sample(self, pair: Pair, facts: Facts, table: Table, bits: int) -> Checked:
        if facts.peak is not None and (problem := images.misfit(facts.peak, bits)):
            raise InputError(f"{pair.photo} has 16 bits, but {problem}")
        values, pixels = self.values(pair, facts, table), Counter[Value]()
        for code, _, count in facts.census:
            pixels[values[code]] += count
        if stray := [value for value in pixels if value not in table]:
            if pair.drawing:
                stray = [f"{values[code]} ({name})" for code, name, _ in facts.census if values[code] in stray]
            raise InputError(
                f'{pair.mask} holds the undeclared value {a_few(stray)}: fix the mask, or add it to a class or "ignore"'
            )
        return Checked(
            photo=pair.photo,
            mask=pair.mask,
            size=(facts.size[0], facts.size[1]),
            pixels=dict(pixels),
            drawing=pair.drawing,
            values=values,
            upright=self.own_data,
            bits=bits,
            look=facts.look,
            digests=(facts.digests[0], facts.digests[1]),
            stamps=facts.stamps,
        )

    def values(self, pair: Pair, facts: Facts, table: Table) -> dict[int, Value]:
        """What each code in a mask stands for: its number, or its colour if that is how the classes are given."""
        if facts.mode == "shapes":
            assert self.found.classes is not None
            return {code: self.found.classes.values.get(str(name), str(name)) for code, name, _ in facts.census}
        if facts.mode == "RGB":
            if any(isinstance(value, str) for value in table):
                return {code: str(colour) for code, colour, _ in facts.census}
            if any(images.grey_of(colour) is None for _, colour, _ in facts.census):
                raise InputError(f'{pair.mask} is a colour mask: give the classes their colours, as "#rrggbb"')
            return {code: code & 255 for code, _, _ in facts.census}
        if facts.mode == "I" or reads_numbers(table):
            return {code: code for code, _, _ in facts.census}
        # Void may be a number even so.
        return {code: code if code in table and rgb not in table else str(rgb) for code, rgb, _ in facts.census}


def reads_numbers(table: Table) -> bool:
    return any(isinstance(value, int) and label != VOID for value, label in table.items())


def inspect(pair: Pair, upright: bool, stamps: list[list[int]]) -> Facts:
    photo = images.inspect_photo(pair.photo, upright)
    if pair.drawing:
        size, mode, digest = pair.drawing.size or photo["size"], "shapes", pair.drawing.digest()
        census = pair.drawing.census(size) if size == photo["size"] else []
    else:
        mask = images.read_mask(pair.mask, upright)
        size, mode, digest = mask.size, mode_of(mask), files.digest(pair.mask)
        census = images.census(mask, pair.mask)
    if size != photo["size"]:
        sizes = "{}x{}, but its photo {} is {}x{}".format(*size, pair.photo.name, *photo["size"])
        raise InputError(
            f"{pair.mask} is {sizes}: export the labels at the size and way up in which the photo is shown"
        )
    return Facts(**photo, mode=mode, census=census, digests=(files.digest(pair.photo), digest), stamps=stamps)


def mode_of(mask: Image.Image) -> str:
    if mask.mode != "P":
        return mask.mode
    palette = mask.getpalette() or []
    return "grey palette" if palette[0::3] == palette[1::3] == palette[2::3] else "palette"


def check_palette(path: Path, facts: Facts, table: Collection[Value], seen: dict[int, tuple[str | None, Path]]) -> None:
    """Indices are values only if they mean the same in every file. `seen` gathers each one's colour."""
    if facts.mode == "grey palette":  # PNG optimisers turn a grey mask into a palette of its greys, under new indices
        greys = {index: images.grey_of(colour) for index, colour, _ in facts.census}
        if all(grey in table for grey in greys.values()) and any(g not in (0, 255, i) for i, g in greys.items()):
            raise InputError(f"{path} has a palette whose indices and greys could both be meant: save it as grey")
        if all(grey == index for index, grey in greys.items()):
            return
    for index, colour, _ in facts.census:
        first, other = seen.setdefault(index, (colour, path))
        if first != colour:
            raise InputError(
                f"index {index} is {colour} in {path}, but {first} in {other}: if colours mark the classes, give them "
                'as "#rrggbb" in the hierarchy; if indices do, save the masks with one palette'
            )
