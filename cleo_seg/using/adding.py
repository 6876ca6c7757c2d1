"""--add and --remove: a checkpoint's classes changed, from a folder in which they are painted and from answers."""

import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cleo_seg import cleave, files, outputs
from cleo_seg.cleave_method.run import painted_cells, survey_share
from cleo_seg.data import BACKGROUND, PHOTO_TYPES, InputError, files_in
from cleo_seg.predict import Segmenter
from cleo_seg.reading import dataset, hierarchy, layouts
from cleo_seg.reading.scan import Checked
from cleo_seg.reports import pictures, review
from cleo_seg.runs import identity
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine
from cleo_seg.using import labelled, scoring

SUREST, DOUBTS = 3, 6  # photos in the picture


def add(args: Namespace, machine: Machine) -> None:
    start, names = Checkpoint.load(args.checkpoint), list[str]()
    for raw in args.add:
        if (name := hierarchy.parse_name(raw, [*start.classes, *start.paths, *names])) not in names:
            names.append(name)
    folder, unpainted, without, bits = read(args, names, start, machine)
    if args.check:
        return machine.say("No problems found.")
    painted, picture = folder.training if folder else [], args.out.with_suffix(".png")
    labels = folder and [folder.paths, [[folder.table[value] for value in each.pixels] for each in painted]]
    photos = list(map(identity.of_samples, (painted, unpainted, without)))
    origin = check_output(args, ["add", names, args.parent, labels, photos])
    outputs.check(picture)  # it only shows --out, so it goes where that may

    segmenter = Segmenter(replace(start, bits=bits, seen=dataset.fingerprints(painted + without, start)), machine)
    samples = painted_cells(segmenter, without, {BACKGROUND: 0}, dict.fromkeys(names, []))
    if folder:  # answers come last, as they overrule a mask
        cells = painted_cells(segmenter, painted, folder.table, {name: folder.labels_of(name) for name in names})
        samples = {name: cells[name] + samples[name] for name in names}
    parents = (hierarchy.parse_name(args.parent, start.classes),) if args.parent else ()
    with refusing():
        memory = surveyed(segmenter, unpainted)
        lessons = {name: memory.with_photos(name, samples[name], parents) for name in names}
        segmenter.memory = memory.taught(memory.lessons | lessons)
    grown = replace(segmenter.checkpoint(), origin={"checkpoint": origin})
    if machine.rank == 0:
        grown.hand_over(args.out, origin)

    held_out = report(segmenter, grown, names, folder)
    others = unpainted or held_out
    shown = {name: choose_shown(leads, others) for name, leads in leads_in(segmenter, names, others).items()}
    if machine.rank == 0:
        outputs.write(picture, pictures.encoded(review.picture(segmenter, shown, painted[:SUREST])))
    machine.say(f"The model is {args.out}. Look at {picture}.")
    if not unpainted:
        machine.say(
            "With --photos FOLDER, it shows what becomes of unpainted photos, and asks about the doubtful ones."
        )
    answered = {sample.look for sample in without}
    overruled = [sample.photo for sample in painted if sample.look in answered]  # or their masks would count again
    for name in names:
        if unpainted and (doubts := [sample.photo for sample in shown[name]["doubt"]]):
            machine.say(f"Take the photos that do show {name!r} out of this command, and run it. Paint those next.")
            machine.say(answer_command(args, name, doubts + overruled))


def remove(args: Namespace, machine: Machine) -> None:
    start = Checkpoint.load(args.checkpoint)
    names, memory = [hierarchy.parse_name(name, start.classes) for name in args.remove], start.memory()
    origin = check_output(args, ["remove", names])
    for name, lesson in memory.lessons.items():
        if name not in names and (gone := set(lesson.parents[:1]) & set(names)):
            raise InputError(f"{name!r} is split from {gone.pop()!r}: remove that class too")
    with refusing():
        memory = memory.without(*names)
    if machine.rank == 0:
        replace(start.remembering(memory), origin={"checkpoint": origin}).hand_over(args.out, origin)
    machine.say(f"The model is {args.out}, with {', '.join(memory.classes)}.")


@contextmanager
def refusing() -> Iterator[None]:
    """What cleave.py refuses, as an error of the command line."""
    try:
        yield
    except ValueError as error:
        flags = "give a survey with --photos FOLDER, or photos that lack it with --without"
        raise InputError(str(error).replace("give a survey, or photos with masks of zeros", flags)) from None


def read(
    args: Namespace, names: list[str], start: Checkpoint, machine: Machine
) -> tuple[labelled.Labelled | None, list[Checked], list[Checked], int | None]:
    """The painted folder, the unpainted photos, those without the classes, and the bits of 16-bit photos."""
    if len({*start.classes, *names}) > hierarchy.MAX_CLASSES:
        raise InputError(f"{args.checkpoint} is at the limit of {hierarchy.MAX_CLASSES} classes")
    folder = labelled.read(args.data, args.hierarchy, start, names, args.check) if args.data else None
    memory = start.memory()
    with refusing():
        added = {name: memory.lesson(name) for name in names if name in start.classes}
    for name in names:
        if folder:
            values = {value for value, label in folder.table.items() if label in folder.labels_of(name)}
            holding = sum(not values.isdisjoint(sample.pixels) for sample in folder.training)
            machine.say(f"{name!r} is painted on {holding} of {len(folder.training)} photos")
            if not holding and name not in added:
                raise InputError(f"no training mask in {args.data} shows {name!r}: paint it")
        elif name not in added or not (args.without or args.photos):
            raise InputError(f"--add needs --data, in which {name!r} is painted: see --help")
    if folder and folder.unpainted:
        folder.notes.append(f"{len(folder.unpainted)} photos are unpainted: they join the survey")
    if folder and folder.notes:
        machine.say(*folder.notes)
    bits = folder.bits if folder else start.bits
    photos = [*(find_photos(args.photos) if args.photos else []), *(folder.unpainted if folder else [])]
    without = [photo for path in args.without or [] for photo in ([path] if path.is_file() else find_photos(path))]
    unpainted = list({path.resolve(): path for path in photos}.values())
    return folder, labelled.blank(unpainted, bits), labelled.blank(without, bits), bits


def find_photos(folder: Path) -> list[Path]:
    """The photos in a folder, less the masks should it be a dataset."""
    mask = re.compile(rf"(^|/)({'|'.join(layouts.MASKS)}|segmentation[^/]*)/|_mask\.\w+$", re.IGNORECASE)
    photos = [path for name, path in files_in(folder) if name.lower().endswith(PHOTO_TYPES) and not mask.search(name)]
    if not photos:
        raise InputError(f"no photos at {folder}: check the name")
    return photos


def check_output(args: Namespace, change: list[Any]) -> str:
    """A fingerprint of what --out is made from. It may be the checkpoint itself, as that is asked for by name."""
    out, origin = args.out, files.digest([files.digest(args.checkpoint), change])
    if out.is_dir() or out.suffix == ".png":
        raise InputError(f"--out is the new checkpoint: give a file name such as {out.with_suffix('') / 'model.pt'}")
    if not (out.exists() and out.samefile(args.checkpoint)):
        outputs.check(out, origin, args.redo)
    return origin


def surveyed(segmenter: Segmenter, photos: Sequence[Checked]) -> cleave.Memory:
    """The memory with these photos in its survey. Those that are there already take no pass."""
    memory, share = segmenter.memory, survey_share(len(photos))
    known = set(memory.survey.photo.tolist()) if memory.survey else set()
    if photos:
        segmenter.machine.say(f"Surveying {len(photos)} photos")
    cells = [
        None if cleave.fingerprint(photo) in known else cleave.sample(photo, *segmenter.look(photo), share=share)
        for photo, _ in segmenter.each(photos, {BACKGROUND: 0})
    ]
    new = [each for each in segmenter.machine.gathered(cells) if each]
    return memory.surveying(new) if new else memory


def report(
    segmenter: Segmenter, grown: Checkpoint, names: list[str], folder: labelled.Labelled | None
) -> list[Checked]:
    """Say what each class has become, and how good it is. Returns the photos that this was measured on."""
    samples, notes = scoring.held_out(segmenter, folder.validation if folder else [], grown.seen)
    scores = scoring.scores(segmenter, grown, folder, samples) if folder and samples else {}
    for name in names:
        verdict = "It is unmeasured: label other photos, and score them with --data FOLDER --checkpoint alone."
        if score := scores.get(name):
            verdict = f"On {len(samples)} validation photos: {score}."
        segmenter.machine.say(*cleave.Found.of(segmenter.memory, name).summary.splitlines(), verdict, *notes)
    return samples


def leads_in(segmenter: Segmenter, names: list[str], photos: Sequence[Checked]) -> dict[str, dict[int, Tensor]]:
    """Each class's leads on the photos that it has not learned from, in one pass."""
    memory, found = segmenter.memory, []
    for photo, _ in segmenter.each(photos, {value: 0 for sample in photos for value in sample.pixels}):
        fingerprint = cleave.fingerprint(photo)
        new = [name for name in names if fingerprint not in memory.lessons[name].cells.photo]
        divided = segmenter.divide(photo, cleave.GRID) if new else ()
        found.append({name: cleave.leads(memory, name, *divided) for name in new})
    found = segmenter.machine.gathered(found)
    return {name: {index: each[name] for index, each in enumerate(found) if name in each} for name in names}


def choose_shown(leads: dict[int, Tensor], photos: Sequence[Checked]) -> dict[str, list[Checked]]:
    doubts = cleave.by_doubt(leads)[:DOUBTS]
    claims = {index: float(each.relu().sum()) for index, each in leads.items() if index not in doubts}
    surest = sorted(filter(claims.get, claims), key=claims.__getitem__, reverse=True)[:SUREST]
    return {"sure": [photos[index] for index in surest], "doubt": [photos[index] for index in doubts]}


def answer_command(args: Namespace, name: str, doubts: list[Path]) -> str:
    """The next command, for a shell. It names --data again, to be measured again and to keep its unpainted photos."""
    program = ["cleo-seg"] if Path(sys.argv[0]).stem == "cleo-seg" else ["python", "cleo.py"]
    words = [*program, *([f"--add={name}"] if name.startswith("-") else ["--add", name]), "--without"]
    given = {f"--{key}": getattr(args, key) for key in ("data", "hierarchy", "photos") if getattr(args, key)}
    flags = given | {"--checkpoint": args.out, "--out": args.out}
    for word in (*doubts, *(each for pair in flags.items() for each in pair)):
        words.append(f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word))
    return shlex.join(words)
