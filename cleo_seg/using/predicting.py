"""--predict: a mask and an overlay for each photo, without ever replacing a file that is not an earlier prediction."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from cleo_seg import files
from cleo_seg.data import PHOTO_TYPES, Files, Plan, files_in, named
from cleo_seg.errors import InputError, a_few, printable
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy, images
from cleo_seg.reports import pictures
from cleo_seg.runs import checkpoints
from cleo_seg.speed.machine import Machine


def predict(args: Namespace, machine: Machine) -> None:
    """Photos that cannot be read are refused at the end, so that the others get their masks."""
    checkpoint, out = checkpoints.load(args.checkpoint), args.out
    plan = checkpoint.plan
    if args.hierarchy:
        own = hierarchy.find(None, args.hierarchy, None, checkpoint.classes)[0]
        plan = replace(plan, paths=plan.paths | own.paths, values=own.values)
    segmenter, colours = Segmenter(checkpoint, machine), pictures.palette(plan)
    with machine.first_process_first():
        photos = find_photos(args.predict, out, machine)
        check_output(photos, out, segmenter.classes)
        files.write_json(out / "classes.json", segmenter.classes)
        files.write_json(out / "values.json", legend(plan))
    problems = []
    for name, path in list(photos.items())[machine.rank :: machine.processes]:
        try:
            photo = images.read_photo(path, True, segmenter.bits)
        except InputError as error:
            problems.append(str(error))
            continue
        mask = pictures.paint(segmenter(photo), colours)
        pictures.save(pictures.overlay(photo, mask, plan, colours), out / "overlays" / f"{name}.jpg")
        pictures.save(mask, out / f"{name}.png")
        print(printable(str(out / f"{name}.png")), flush=True)
    machine.wait()
    if problems:
        raise InputError(*problems)


def legend(plan: Plan) -> list[dict[str, object]]:
    """For each number in a predicted mask, its class and the values that this has in the user's own masks."""
    table = plan.scoring_labels(plan.last)
    return [
        {"index": index, "class": name, "values": [v for v in table if table[v] == index] if table else None}
        for index, name in enumerate(plan.channels(plan.last))
    ]


def find_photos(source: Path, out: Path, machine: Machine) -> Files:
    if source.is_file():
        return {source.stem: source}
    if out.resolve() == source.resolve():
        raise InputError(f"{out} holds the photos: choose another --out for the masks")
    listing = list(files_in(source))
    if out.resolve().is_relative_to(source.resolve()) and (out / "classes.json").exists():
        listing = [(name, path) for name, path in listing if not path.resolve().is_relative_to(out.resolve())]
    problems: list[str] = []
    photos = named(listing, PHOTO_TYPES, problems)
    if problems or not photos:
        raise InputError(problems[0] if problems else f"no photos at {source}: give --predict a photo or a folder")
    if others := [name for name, _ in listing if not name.lower().endswith(PHOTO_TYPES)]:
        machine.say(f"Not read, as they are no photos by their names: {a_few(others)}")
    return photos


def check_output(photos: Files, out: Path, classes: list[str]) -> None:
    inputs = {path.resolve() for path in photos.values()}
    ours = (out / "classes.json").exists()
    for name in photos:
        mask, overlay = out / f"{name}.png", out / "overlays" / f"{name}.jpg"
        for path in (mask, overlay):
            if path.resolve() in inputs:
                raise InputError(f"{path} is one of the photos, and would be overwritten: choose another --out")
            if path.exists() and not (ours and overlay.exists()):
                raise InputError(f"{path} exists and is no earlier prediction: choose another --out")
    if not ours and (out / "values.json").exists():
        raise InputError(f"{out / 'values.json'} exists and is no earlier prediction's: choose another --out")
    if ours and (before := files.read_json(out / "classes.json")) != classes:
        earlier = named(files_in(out / "overlays"), (".jpg",), [])
        staying = earlier.keys() - photos.keys()  # their numbers must keep their meaning
        if not earlier or (staying and before != classes[: len(before)]):
            raise InputError(f"{out / 'classes.json'} lists other classes: choose another --out")
