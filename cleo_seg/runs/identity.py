"""Keeping unlike runs out of one folder: run.json says whose it is, and a lock says that they are at work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout  # comes with torch

from cleo_seg import errors, files
from cleo_seg.errors import InputError
from cleo_seg.runs import checkpoints, states
from cleo_seg.runs.run import Run, contents

Record = dict[str, Any]
FINGERPRINTS = {"hierarchy": "hierarchy", "training": "data for training", "checkpoint": "checkpoint"}


def record_in(folder: Path) -> Record:
    record = files.read_json(folder / "run.json") if (folder / "run.json").exists() else {}
    return record if isinstance(record, dict) else {}


def home_of(folder: Path, seed: int, several: bool) -> Path:
    """Where a seed's methods go: one seed straight into the experiment's folder, several into seedN."""
    own = folder / f"seed{seed}"
    return own if own.exists() or (several and record_in(folder).get("seed") != seed) else folder


def claim(folder: Path, runs: list[Run], float32: bool, locks: ExitStack) -> None:
    """Make the folder these runs', for as long as `locks` is open. What it holds stays if they are refused."""
    if runs[0].machine.rank > 0:
        if not (folder / "run.json").exists():
            raise InputError(f"this machine cannot see {folder}: give --out a folder that all machines share")
        return
    if any(run.must_learn(run.tasks[0]) and run.start is None for run in runs):
        checkpoints.backbone_weights(runs[0].recipe)

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".claim"):  # so that two jobs that start together take turns
        wanted = identities(folder, runs, float32)
        before = {place: earlier_record(place, folder, runs[0]) for place in wanted}
        for place, identity in wanted.items():
            compare(place, before[place], identity, may_shrink=(folder / ".out-of-memory").exists())
        for run in runs:
            lock(run.folder, locks)
            run.check_files()
        if before[folder].get("format") == 1:
            migrate(folder, runs[0])
        for place, identity in wanted.items():
            files.write_json(place / "run.json", before[place] | identity | {"format": checkpoints.FORMAT})


def identities(folder: Path, runs: list[Run], float32: bool) -> dict[Path, Record]:
    """What each folder's work depends on. From a checkpoint, methods share no task 0, and so no settings."""
    wanted: dict[Path, Record] = {}
    for run in runs:
        settings = run.shared_recipe._asdict() | {"float32": float32}
        if not run.trains:
            settings = {key: settings[key] for key in ("crop", "score", "float32")}
        if run.start is None and run.recipe.weights not in ("imagenet", "none"):
            settings["weights"] = files.digest(Path(run.recipe.weights))
        shared = {"score": run.recipe.score} if run.start else {key: settings[key] for key in settings if key != "seed"}
        wanted.setdefault(folder, shared | run.inputs)
        wanted.setdefault(run.home, {}).update({} if run.start else {"seed": run.recipe.seed})
        code = {"code": {states.RELEASE: states.code_of(run.method)}}
        wanted[run.folder] = (settings if run.start else {}) | {"checkpoint": run.source} | code
    return wanted


def earlier_record(place: Path, top: Path, run: Run) -> Record:
    """The record of the work that a folder holds or that is under way in it. With none, the folder is free."""
    has_work = any(place.glob("**/*.pt")) or any(place.glob("**/task*.json"))
    if not has_work and not any(map(is_held, place.glob("**/.lock"))):
        return {}
    record = record_in(place)
    if not record:
        raise InputError(f"{place} holds a run without its run.json: choose another --out, or move that folder away")
    if record.get("format") == 1:  # its settings were all at the top, with one fingerprint for both splits
        record = record_in(top) | record
        if record.pop("data", None) not in (None, files.digest(list(map(contents, run.data.as_given)))):
            record["training"] = "other"
    return record


def migrate(folder: Path, run: Run) -> None:
    """Format 1's scores do not say which validation split they are of: the one that its record has just matched."""
    for path in folder.glob("*/task*.json"):
        files.write_json(path, {"validation": files.digest(contents(run.data.as_given[1]))} | files.read_json(path))


def compare(place: Path, before: Record, now: Record, may_shrink: bool) -> None:
    changed = []
    for key, value in now.items():
        if key not in before or files.digest(before[key]) == files.digest(value):
            continue
        if key == "batch_size" and may_shrink and value < before[key]:
            now[key] = before[key]  # each task records its own
        elif key == "code":
            if before[key].keys() == value.keys():
                changed.append("code for this method")
        else:
            changed.append(FINGERPRINTS.get(key) or f"{key} ({before[key]}, now {value})")
    if changed:
        raise InputError(
            f"{place} holds a run with other {', '.join(changed)}: choose another --out, or move that folder away"
        )


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def lock(folder: Path, locks: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        locks.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise InputError(f"another job is at work in {folder}: wait for it, or choose another --out") from None


@contextmanager
def short_of_memory(run: Run) -> Iterator[None]:
    """Say what to do when memory runs out, and let the folder go on with a smaller batch."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (errors.out_of_memory(error) and run.is_training):
            raise
        top = run.home.parent if run.home.name == f"seed{run.recipe.seed}" else run.home
        (top / ".out-of-memory").touch()
        smaller = max(run.recipe.batch_size // 2, 2 * run.machine.processes)
        if smaller < run.recipe.batch_size:
            advice = f"run the same command with --batch-size {smaller}, which keeps the finished tasks"
        else:
            advice = "free some, or start anew with a smaller --crop or --backbone. Finished tasks are kept"
        raise InputError(f"{run.name} ran out of memory: {advice}") from None
