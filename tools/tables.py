"""Make the VOC tables of docs/results.md from any VOC folder: choose the later tasks' rates, run, and print.

Each run is a command of cleo.py, which is printed as it starts. Stop at any time: the same call goes on.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cleo_seg import cleo, data, errors
from cleo_seg.reading import hierarchy

RECIPE = "--backbone resnet18 --crop 128 --batch-size 8 --epochs 10"
RATES = (0.001, 0.003, 0.01)  # the candidates of every trained method
TRAINED = ("moon", "plop", "mib", "rcil", "finetune")
JOINT = "joint@epochs=40"
SEEDS = {"voc_ex2": [0, 1, 2], "voc_15_5": [0], "voc_ex1": [0], "voc_ex3": [0], "voc_15_1": [0]}
# Does more training change MoOn's collapse, joint training, or the baselines' order? 0.001 is the papers' rate.
LONGER = {
    "voc_ex2": ["moon@lr=0.001", "moon@lr=0.001@epochs=50", "joint@epochs=80"],
    "voc_15_5": [f"{name}@lr=0.001{more}" for name in ("mib", "plop", "rcil") for more in ("", "@epochs=100")],
}


class Job(NamedTuple):
    exp: str
    method: str
    seed: int = 0

    def results(self, out: Path) -> cleo.Results:
        every = (json.loads(path.read_bytes()) for path in (out / self.exp).glob(f"**/{self.method}/results.json"))
        return next(each for each in every if each["settings"]["seed"] == self.seed)

    def first_task(self) -> tuple[object, ...]:
        """The same for jobs that share their task 0."""
        return self.exp, self.seed, self.method.startswith("rcil"), self.method.startswith("joint") and self.method


def start(flags: list[str]) -> int:
    """Run cleo.py on one core. Returns its exit status."""
    print(end=f"python cleo.py {shlex.join(flags)}\n", flush=True)  # in one write, or the jobs' lines would mix
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, cleo.__file__, *flags], env=one_core, stdout=subprocess.DEVNULL).returncode


def run_all(jobs: Iterable[Job], voc: Path, out: Path, flags: list[str], at_once: int) -> None:
    """Side by side. Of the jobs that share a task 0, the first goes alone."""

    def run(job: Job, first: Future[None] | None) -> None:
        if first:
            first.result()
        own = ["--exp", job.exp, "--method", job.method, "--seed", str(job.seed), "--data", str(voc), "--out", str(out)]
        if status := start([*own, *RECIPE.split(), "--workers", "0", *flags]):
            raise SystemExit(status)

    pool, firsts, futures = ThreadPoolExecutor(at_once), dict[object, Future[None]](), []
    for job in sorted(jobs, key=lambda job: job.seed):
        futures.append(pool.submit(run, job, firsts.get(job.first_task())))
        firsts.setdefault(job.first_task(), futures[-1])
    try:
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def hold_out(voc: Path, folder: Path) -> None:
    """A VOC folder that links to the training split alone, with every third photo for validation."""
    problems: list[str] = []
    pairs = data.find_pairs(voc, "voc", problems)["train"]
    errors.refuse(problems)
    for part, files in zip(("JPEGImages", "SegmentationClass"), zip(*pairs, strict=True), strict=True):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for link in filter(Path.is_symlink, (folder / part).iterdir()):
            link.unlink()
        for file in files:
            (folder / part / file.name).symlink_to(file.resolve())
    (folder / "ImageSets/Segmentation").mkdir(parents=True, exist_ok=True)
    (folder / "ImageSets/Segmentation/val.txt").write_text("\n".join(photo.stem for photo, _ in pairs[::3]))


def trials(exp: str) -> dict[str, list[Job]]:
    """Each method's candidates, on the experiment that stands for this one. From the background, MoOn is MiB."""
    splits = exp.startswith("voc_ex")
    names = [name for name in TRAINED if splits or name != "moon"]
    return {name: [Job("voc_ex2" if splits else "voc_15_5", f"{name}@lr={rate}") for rate in RATES] for name in names}


def figures(results: cleo.Results) -> list[float | None]:
    lost = cleo.forgetting(results["tasks"], hierarchy.find(results["experiment"], None, None)[0])
    return [*results["groups"].values(), results["all"], cleo.mean(lost.values())]


def show(title: str, *rows: list[str]) -> None:
    print(f"\n{cleo.Table(title, '', list(rows))}\n", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to cleo.py, and beat the recipe.")
    parser.add_argument("data", type=Path, help="a VOC folder")
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    parser.add_argument("--jobs", type=int, default=cleo.cores(), help="at a time; default: one for each core")
    args, flags = parser.parse_known_args(argv)

    tuning, tried = (
        args.out / "rates",
        {f"{jobs[0].exp}, {name}": jobs for exp in SEEDS for name, jobs in trials(exp).items()},
    )
    hold_out(args.data, tuning / "data")
    run_all((job for jobs in tried.values() for job in jobs), tuning / "data", tuning, flags, args.jobs)
    score = {job: job.results(tuning)["all"] for jobs in tried.values() for job in jobs}
    rows = ([title, *(cleo.cell(score[job]) for job in jobs)] for title, jobs in tried.items())
    show("Rates, on held-out training photos", ["method", *map(str, RATES)], *rows)

    tables = {}
    for exp, seeds in SEEDS.items():
        chosen = ["cleave", JOINT, *(max(jobs, key=score.__getitem__).method for jobs in trials(exp).values())]
        runs = {name: seeds if name in chosen else [0] for name in chosen + LONGER.get(exp, [])}
        tables[exp] = {name: [Job(exp, name, seed) for seed in own] for name, own in runs.items()}
    run_all(
        (job for table in tables.values() for jobs in table.values() for job in jobs),
        args.data,
        args.out,
        flags,
        args.jobs,
    )
    for exp, table in tables.items():
        rows = ([name, *cleo.across(figures(job.results(args.out)) for job in jobs)] for name, jobs in table.items())
        show(exp, ["method", "unsplit", "split", "retained", "all", "forgetting"], *rows)


if __name__ == "__main__":
    with errors.reported():
        main()
