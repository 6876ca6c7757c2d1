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
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cleo_seg import cleo, data, errors
from cleo_seg.reading import hierarchy

RECIPE = "--backbone resnet18 --crop 128 --batch-size 8 --epochs 10"
RATES = (0.001, 0.003, 0.01)  # the candidates of every trained method
BASELINES = ["plop", "mib", "rcil", "finetune"]
TRAINED = {"voc_ex2": ["moon", *BASELINES], "voc_15_5": BASELINES}  # from the background, MoOn is MiB
TUNED_ON = {f"voc_ex{n}": "voc_ex2" for n in (1, 2, 3)} | {"voc_15_5": "voc_15_5", "voc_15_1": "voc_15_5"}
SEEDS = {"voc_ex2": [0, 1, 2]}
JOINT = "joint@epochs=40"
SAME_JOINT = ["voc_15_1"]  # it ends with the classes of voc_15_5
# What changes if task 0 trains as long as joint training does, and the later tasks longer, at the papers' rate?
LONGER_FLAGS = ["--epochs", "40"]
LONG_BASELINES = [f"{name}@lr=0.001@epochs=100" for name in ("plop", "mib", "rcil")]
LONGER = {exp: ["cleave"] for exp in TUNED_ON} | {
    "voc_ex2": ["cleave", "moon@lr=0.001", "joint@epochs=80", "joint@epochs=160"],
    "voc_15_5": ["cleave", *LONG_BASELINES, *(f"{LONG_BASELINES[0]}@weight={weight}" for weight in (0.25, 4))],
    "voc_15_1": ["cleave", *LONG_BASELINES],
}


class Job(NamedTuple):
    exp: str
    method: str
    seed: int = 0

    def first_task(self) -> tuple[object, ...]:
        """The same for jobs that share their task 0."""
        return self.exp, self.seed, self.method.startswith("rcil"), self.method.startswith("joint") and self.method


class Runner(NamedTuple):
    data: Path
    out: Path
    flags: list[str]
    at_once: int

    def run(self, job: Job, first: Future[cleo.Results] | None) -> cleo.Results:
        if first:
            first.result()
        own = ["--exp", job.exp, "--method", job.method, "--seed", job.seed, "--data", self.data, "--out", self.out]
        if status := start([*map(str, own), *RECIPE.split(), "--workers", "0", *self.flags]):
            raise SystemExit(status)
        every = (json.loads(path.read_bytes()) for path in (self.out / job.exp).glob(f"**/{job.method}/results.json"))
        return next(each for each in every if each["settings"]["seed"] == job.seed)

    def run_all(self, jobs: Iterable[Job]) -> dict[Job, cleo.Results]:
        """Side by side. Of the jobs that share a task 0, the first goes alone."""
        pool, firsts, futures = ThreadPoolExecutor(self.at_once), dict[object, Future[cleo.Results]](), {}
        for job in sorted(jobs, key=lambda job: job.seed):
            futures[job] = pool.submit(self.run, job, firsts.get(job.first_task()))
            firsts.setdefault(job.first_task(), futures[job])
        try:
            return {job: future.result() for job, future in futures.items()}
        finally:
            pool.shutdown(cancel_futures=True)


def start(flags: list[str]) -> int:
    """Run cleo.py on one core. Returns its exit status."""
    print(end=f"python cleo.py {shlex.join(flags)}\n", flush=True)  # in one write, or the jobs' lines would mix
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, cleo.__file__, *flags], env=one_core, stdout=subprocess.DEVNULL).returncode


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


def figures(results: cleo.Results) -> list[float | None]:
    lost = cleo.forgetting(results["tasks"], hierarchy.find(results["experiment"], None, None)[0])
    return [*results["groups"].values(), results["all"], cleo.mean(lost.values())]


def show(title: str, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n{cleo.Table(title, '', [['experiment', 'method', *header], *lines], 2)}\n", flush=True)


def choose_rates(runner: Runner) -> dict[str, list[str]]:
    """For each experiment of TRAINED, its methods with the rate that is best on held-out training photos."""
    hold_out(runner.data, runner.out / "rates/data")
    runner = runner._replace(data=runner.out / "rates/data", out=runner.out / "rates")
    rows = {(exp, name): [Job(exp, f"{name}@lr={rate}") for rate in RATES] for exp in TRAINED for name in TRAINED[exp]}
    score = {job: results["all"] for job, results in runner.run_all(chain(*rows.values())).items()}
    lines = [[*row, *(cleo.cell(score[job]) for job in jobs)] for row, jobs in rows.items()]
    show("Rates, on held-out training photos", [*map(str, RATES)], lines)
    return {exp: [max(rows[exp, name], key=score.__getitem__).method for name in TRAINED[exp]] for exp in TRAINED}


def measure(title: str, runner: Runner, methods: dict[str, list[str]], seeds: dict[str, list[int]]) -> None:
    """Both are by experiment. One that has no `seeds` gets seed 0."""
    rows = {(exp, name): [Job(exp, name, n) for n in seeds.get(exp, [0])] for exp in methods for name in methods[exp]}
    results = runner.run_all(chain(*rows.values()))
    lines = [[*row, *cleo.across(figures(results[job]) for job in jobs)] for row, jobs in rows.items()]
    show(title, ["unsplit", "split", "retained", "all", "forgetting"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to cleo.py, and beat the recipe.")
    parser.add_argument("data", type=Path, help="a VOC folder")
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    parser.add_argument("--jobs", type=int, default=cleo.cores(), help="at a time; default: one for each core")
    args, flags = parser.parse_known_args(argv)

    runner = Runner(args.data, args.out, flags, args.jobs)
    best = choose_rates(runner)
    methods = {exp: [*[JOINT] * (exp not in SAME_JOINT), "cleave", *best[TUNED_ON[exp]]] for exp in TUNED_ON}
    measure("All methods", runner, methods, SEEDS)
    measure("With longer training", runner._replace(out=args.out / "longer", flags=LONGER_FLAGS + flags), LONGER, {})


if __name__ == "__main__":
    with errors.reported():
        main()
