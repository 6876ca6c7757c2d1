"""--predict: a mask and an overlay for each photo, with the lists that say what the masks' numbers mean."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from cleo_seg import files, outputs
from cleo_seg.data import PHOTO_TYPES, Files, InputError, Plan, files_in, named
from cleo_seg.errors import a_few, printable
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy, images
from cleo_seg.reading.classlists import PREDICTED
from cleo_seg.reports import pictures
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

LISTED = 20  # problems


def predict(args: Namespace, machine: Machine) -> None:
    """A photo that cannot be read, or whose mask must stay, is refused at the end, so that the others get theirs."""
    checkpoint, model, out = Checkpoint.load(args.checkpoint), files.digest(args.checkpoint), args.out
    plan = checkpoint.plan
    if args.hierarchy:
        own = hierarchy.find(None, args.hierarchy, None, checkpoint.classes)[0]
        plan = replace(plan, paths=plan.paths | own.paths, values=own.values)
    segmenter, colours = Segmenter(checkpoint, machine), pictures.palette(plan)
    with machine.first_process_first():
        photos = find_photos(args.predict, out, machine)
        if machine.rank == 0:
            write_lists(out, plan, photos, model, args.redo)
    problems = []
    for name, path in list(photos.items())[machine.rank :: machine.processes]:
        try:
            inputs = check_pair(out, name, path, model, args.redo)
            photo = images.read_photo(path, True, segmenter.bits)
        except (InputError, OSError) as error:
            problems.append(str(error))
            continue
        mask, (mask_path, overlay_path) = pictures.paint(segmenter(photo), colours), pair_of(out, name)
        outputs.write(overlay_path, pictures.encoded(pictures.overlay(photo, mask, plan, colours), "JPEG"), inputs)
        outputs.write(mask_path, pictures.encoded(mask), inputs)
        print(printable(str(mask_path)), flush=True)
    machine.wait()
    if len(problems) > LISTED:
        problems[LISTED:] = [f"and {len(problems) - LISTED} more photos have no new mask"]
    if problems:
        raise InputError(*problems)


def pair_of(out: Path, name: str) -> tuple[Path, Path]:
    return out / f"{name}.png", out / "overlays" / f"{name}.jpg"


def check_pair(out: Path, name: str, photo: Path, model: str, redo: bool) -> list[str]:
    """Returns what a photo's mask and overlay are made from, if both may be written."""
    inputs = [model, files.digest(photo)]
    for path in pair_of(out, name):
        outputs.check(path, inputs, redo)
    return inputs


def write_lists(out: Path, plan: Plan, photos: Files, model: str, redo: bool) -> None:
    """They speak for all masks in the folder, so those that stay must keep their meaning."""
    classes, listed = plan.channels(plan.last), out / PREDICTED
    lists = {listed: classes, out / "values.json": legend(plan)}
    present = {path: files.read_json(path) for path in lists if path.exists()}
    changed = {path: new for path, new in lists.items() if present.get(path) != new}
    for path in changed:
        outputs.check(path)
    before = present.get(listed)
    if before is None or before != classes[: len(before)]:
        if before and named(files_in(out), (".png",), []).keys() - photos.keys():
            raise InputError(f"{listed} lists other classes: choose another --out")
        for name, photo in photos.items():
            if any(map(Path.exists, pair_of(out, name))):
                check_pair(out, name, photo, model, redo)
    for path, content in changed.items():
        outputs.write(path, files.as_json(content))


def legend(plan: Plan) -> list[dict[str, object]]:
    """For each number in a predicted mask, its class and the values that this has in the user's own masks."""
    table = plan.scoring_labels(plan.last)
    return [
        {"index": index, "class": name, "values": [v for v in table if table[v] == index] if table else None}
        for index, name in enumerate(plan.channels(plan.last))
    ]


def find_photos(source: Path, out: Path, machine: Machine) -> Files:
    if out.resolve() == source.resolve():
        raise InputError(f"{out} holds the photos: choose another --out for the masks")
    listing = list(files_in(source))
    if out.resolve().is_relative_to(source.resolve()) and (out / PREDICTED).exists():
        listing = [(name, path) for name, path in listing if not path.resolve().is_relative_to(out.resolve())]
    problems: list[str] = []
    photos = {source.stem: source} if source.is_file() else named(listing, PHOTO_TYPES, problems)
    if problems or not photos:
        raise InputError(problems[0] if problems else f"no photos at {source}: give --predict a photo or a folder")
    sources = {path.resolve() for path in photos.values()}
    if both := [path for name in photos for path in pair_of(out, name) if path.resolve() in sources]:
        raise InputError(f"{both[0]} is one of the photos, and would be overwritten: choose another --out")
    if others := [name for name, _ in listing if not name.lower().endswith(PHOTO_TYPES)]:
        machine.say(f"Not read, as they are no photos by their names: {a_few(others)}")
    return photos
