"""Make the VOC tables of docs/results.md from any VOC folder: choose the later tasks' rates, run, and print.

Each run is a command of cleo.py, which is printed as it starts. Stop at any time: the same call goes on.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cleo_seg import cleo, data, errors
from cleo_seg.reading import hierarchy

RECIPE = "--backbone resnet18 --crop 128 --batch-size 8 --epochs 10"
RATES = (0.001, 0.003, 0.01)  # the candidates of every trained method
TRAINED = ("moon", "plop", "mib", "rcil", "finetune")
JOINT = "joint@epochs=40"
SEEDS = {"voc_ex1": [0], "voc_ex2": [0, 1, 2], "voc_ex3": [0], "voc_15_5": [0], "voc_15_1": [0]}
# What changes if task 0 trains as long as joint training does, and the later tasks longer, at the papers' rate?
LONGER_FLAGS = ["--epochs", "40"]
LONGER = {exp: ["cleave"] for exp in SEEDS} | {
    "voc_ex2": ["cleave", "moon@lr=0.001", "joint@epochs=80"],
    "voc_15_5": ["cleave", *(f"{name}@lr=0.001@epochs=100" for name in ("plop", "mib", "rcil"))],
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


type Rows = list[list[Job]]  # of a table


def start(flags: list[str]) -> int:
    """Run cleo.py on one core. Returns its exit status."""
    print(end=f"python cleo.py {shlex.join(flags)}\n", flush=True)  # in one write, or the jobs' lines would mix
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, cleo.__file__, *flags], env=one_core, stdout=subprocess.DEVNULL).returncode


def run_all(rows: Rows, voc: Path, out: Path, flags: list[str], at_once: int) -> None:
    """Side by side. Of the jobs that share a task 0, the first goes alone."""

    def run(job: Job, first: Future[None] | None) -> None:
        if first:
            first.result()
        own = ["--exp", job.exp, "--method", job.method, "--seed", str(job.seed), "--data", str(voc), "--out", str(out)]
        if status := start([*own, *RECIPE.split(), "--workers", "0", *flags]):
            raise SystemExit(status)

    pool, firsts, futures = ThreadPoolExecutor(at_once), dict[object, Future[None]](), []
    for job in sorted(chain(*rows), key=lambda job: job.seed):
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


def trials(exp: str) -> Rows:
    """Each method's candidates, on the experiment that stands for this one. From the background, MoOn is MiB."""
    splits = exp.startswith("voc_ex")
    names = [name for name in TRAINED if splits or name != "moon"]
    return [[Job("voc_ex2" if splits else "voc_15_5", f"{name}@lr={rate}") for rate in RATES] for name in names]


def figures(results: cleo.Results) -> list[float | None]:
    lost = cleo.forgetting(results["tasks"], hierarchy.find(results["experiment"], None, None)[0])
    return [*results["groups"].values(), results["all"], cleo.mean(lost.values())]


def show(title: str, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n{cleo.Table(title, '', [['experiment', 'method', *header], *lines], 2)}\n", flush=True)


def choose_rates(voc: Path, out: Path, flags: list[str], at_once: int) -> dict[str, list[str]]:
    """For each experiment, the trained methods, each with the rate that is best on held-out training photos."""
    rows = list({jobs[0]: jobs for exp in SEEDS for jobs in trials(exp)}.values())
    hold_out(voc, out / "data")
    run_all(rows, out / "data", out, flags, at_once)
    score = {job: job.results(out)["all"] for job in chain(*rows)}
    lines = [[jobs[0].exp, jobs[0].method.partition("@")[0], *(cleo.cell(score[job]) for job in jobs)] for jobs in rows]
    show("Rates, on held-out training photos", [*map(str, RATES)], lines)
    return {exp: [max(jobs, key=score.__getitem__).method for jobs in trials(exp)] for exp in SEEDS}


def measure(title: str, rows: Rows, voc: Path, out: Path, flags: list[str], at_once: int) -> None:
    """A row's jobs are one method's seeds."""
    run_all(rows, voc, out, flags, at_once)
    lines = [[jobs[0].exp, jobs[0].method, *cleo.across(figures(job.results(out)) for job in jobs)] for jobs in rows]
    show(title, ["unsplit", "split", "retained", "all", "forgetting"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to cleo.py, and beat the recipe.")
    parser.add_argument("data", type=Path, help="a VOC folder")
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    parser.add_argument("--jobs", type=int, default=cleo.cores(), help="at a time; default: one for each core")
    args, flags = parser.parse_known_args(argv)

    trained = choose_rates(args.data, args.out / "rates", flags, args.jobs)
    rows = [[Job(exp, name, seed) for seed in SEEDS[exp]] for exp in SEEDS for name in (JOINT, "cleave", *trained[exp])]
    measure("All methods", rows, args.data, args.out, flags, args.jobs)
    rows = [[Job(exp, name)] for exp in SEEDS for name in LONGER[exp]]
    measure("With longer training", rows, args.data, args.out / "longer", LONGER_FLAGS + flags, args.jobs)


if __name__ == "__main__":
    with errors.reported():
        main()
