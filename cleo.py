"""CLEO: learn a segmentation model whose classes split over time, score it after every task, and use it.

examples:
  python cleo.py --exp demo --method finetune moon
  python cleo.py --exp cs_ex1 --method all --data /path/to/cityscapes
  python cleo.py --exp farm --data my_folder --check
  python cleo.py --exp farm2 --method cleave --data new --checkpoint runs/farm/cleave/task1.pt
  python cleo.py --predict photos --checkpoint runs/farm/cleave/task1.pt --out masks
"""

import argparse
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING or not __package__:  # run from a checkout
    from hierarchy import InputError, printable
    from recipe import CHOICES
else:  # installed, or copied into a package
    from .hierarchy import InputError, printable
    from .recipe import CHOICES


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see --help")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    job = parser.add_mutually_exclusive_group(required=True).add_argument
    job("--exp", help="cs_ex1, cs_ex2, voc_ex1 to voc_ex3, voc_15_5, mv_ex1, mv_ex2, demo, or one of your own")
    job("--predict", type=Path, metavar="PHOTOS", help="write masks for a photo or a folder, with --checkpoint")
    flag = parser.add_argument
    flag("--method", nargs="+", help="finetune, joint, mib, plop, rcil, moon (default), cleave; several, or all")
    flag("--data", type=Path, metavar="FOLDER", help="the dataset, as it unpacks")
    flag("--hierarchy", type=Path, metavar="FILE", help="default: hierarchy.json in --data, then the built-in ones")
    flag("--checkpoint", type=Path, metavar="FILE", help="a trained model to go on from, to score or to predict with")
    flag("--check", action="store_true", help="check the data and print the plan; train nothing")
    flag("--out", type=Path, default=Path("runs"), metavar="FOLDER", help="default: runs")
    flag("--device", help="cpu, cuda or cuda:N; default: CUDA if present")
    flag("--float32", action="store_true", help="never use bfloat16")
    flag = parser.add_argument_group("recipe (defaults: the experiment's own)").add_argument
    flag("--backbone", choices=CHOICES["backbone"])
    flag("--weights", help="the backbone's: imagenet, none or a file")
    flag("--epochs", type=int, help="per task")
    flag("--batch-size", type=int, help="the total over all processes")
    flag("--crop", type=int, help="side of a training crop, in pixels")
    flag("--lr", type=float, nargs=2, metavar=("FIRST", "LATER"), help="learning rates of task 0 and of later tasks")
    flag("--score", choices=CHOICES["score"], help="score whole images, or their central crop")
    flag("--seed", type=int)
    args = parser.parse_args(argv)
    if args.predict and not args.checkpoint:
        parser.error("--predict needs --checkpoint")
    return args


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not end a run on a narrow console
    try:
        args = parse(argv)
        # torch takes seconds to import, which --help and a mistyped flag should not wait for.
        if TYPE_CHECKING or not __package__:
            import commands
        else:
            from . import commands
        commands.run(args)
    except InputError as error:
        stop(2, *error.args)
    except OSError as error:
        stop(2, f"{error}: check the path, its permissions and the free space")
    except FloatingPointError as error:
        stop(1, f"{error}. Finished tasks are kept: go on with --checkpoint, a lower --lr and another --out")
    except KeyboardInterrupt:
        stop(130, "interrupted. The same command goes on from the last finished epoch")


def stop(status: int, *lines: str) -> NoReturn:
    print("\n".join(f"error: {printable(line)}" for line in lines), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
