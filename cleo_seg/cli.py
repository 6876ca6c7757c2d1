"""CLEO: learn a segmentation model whose classes split over time, score it after every task, and use it.

examples:
  python cleo.py --exp demo --method finetune moon cleave
  python cleo.py --exp cs_ex1 --method all --data /path/to/cityscapes
  python cleo.py --exp cs_ex1 --method moon moon@weight=3@lr=0.003 --seed 0 1 2 --data /path/to/cityscapes
  python cleo.py --exp farm --data my_folder --check
  python cleo.py --add bus --data buses --photos all --checkpoint runs/farm/cleave/task1.pt --out model.pt
  python cleo.py --add bus --without all/17.jpg --photos all --checkpoint model.pt --out model.pt
  python cleo.py --data labelled --checkpoint model.pt
  python cleo.py --predict photos --checkpoint model.pt --out masks
  python cleo.py --export model.onnx --checkpoint model.pt
"""

from argparse import Namespace
from pathlib import Path

from cleo_seg import cleo, errors
from cleo_seg.data import InputError, Recipe
from cleo_seg.errors import spelled
from cleo_seg.runs import experiment
from cleo_seg.speed.machine import Machine
from cleo_seg.using import adding, exporting, masks, scoring

JOBS = {
    "exp": experiment.conduct,
    "add": adding.add,
    "remove": adding.remove,
    "predict": masks.predict,
    "export": exporting.export,
    "data": scoring.score,  # these two only where no flag above is given
    "checkpoint": scoring.describe,
}
NEEDS = dict.fromkeys(JOBS, ["checkpoint"]) | {"exp": [], "add": ["checkpoint", "out"], "remove": ["checkpoint", "out"]}
TAKES = {
    "exp": ["method", "data", "hierarchy", "checkpoint", "check", "out", "redo", "workers", *Recipe._fields],
    "add": ["data", "hierarchy", "photos", "without", "parent", "check", "workers", "redo"],
    "remove": ["redo"],
    "predict": ["hierarchy", "out", "redo"],
    "export": ["redo"],
    "data": ["hierarchy", "workers"],
}


def parse(argv: list[str] | None) -> Namespace:
    parser = cleo.Parser(__doc__)
    flag = parser.add_argument_group("own data and trained models").add_argument
    flag("--hierarchy", type=Path, metavar="FILE", help="your experiments; default: hierarchy.json in --data")
    flag("--check", action="store_true", help="check the data and print the plan; learn nothing")
    flag("--checkpoint", type=Path, metavar="FILE", help="a trained model: alone it is listed, and with --data scored")
    flag("--add", nargs="+", action="extend", metavar="CLASS", help="add what is painted in --data; writes --out")
    flag("--remove", nargs="+", action="extend", metavar="CLASS", help="undo an --add; writes --out")
    flag("--photos", type=Path, metavar="FOLDER", help="for --add: unpainted photos of all that the model will meet")
    flag("--without", type=Path, nargs="+", action="extend", metavar="PHOTO", help="for --add: photos that lack it")
    flag("--parent", metavar="CLASS", help="for --add: the class to split; default: found from the photos")
    flag("--predict", type=Path, metavar="PHOTOS", help="write masks for a photo or a folder, with --checkpoint")
    flag("--export", type=Path, metavar="FILE", help="write --checkpoint as FILE.onnx or FILE.pt2")
    return parser.parse_args(argv)


def job_of(args: Namespace) -> str:
    """What the flags ask for. One that would have no effect is refused."""
    given = [key for key, value in vars(args).items() if value is not None and value is not False]
    job = next((key for key in JOBS if key in given), "")
    if job == "data" and args.check:
        job = "exp"
    elif not job or (job in ("data", "checkpoint") and (not args.checkpoint or args.method)):
        raise InputError("give one of --exp, --add, --predict and --export, or --check with --data: see --help")
    if getattr(args, job) == "":
        raise InputError(f"--{job} needs a name")
    for key in NEEDS[job]:
        if key not in given and not (key == "out" and args.check):
            raise InputError(f"--{job} needs {spelled(key)}: see --help")
    alone = " and no --exp or --add" if job in ("data", "checkpoint") else ""
    for key in given:
        if key not in (job, "device", "float32", *NEEDS[job], *TAKES.get(job, [])):
            raise InputError(f"{spelled(key)} has no effect with --{job}{alone}: leave it out")
    return job


def main(argv: list[str] | None = None) -> None:
    with errors.reported():
        args = parse(argv)
        job, machine = JOBS[job_of(args)], Machine(args.device, args.float32, args.workers)
        args.out = args.out or Path("runs")
        with machine.claimed():
            job(args, machine)
