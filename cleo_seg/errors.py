"""How a run ends when it cannot go on: a short message with the cause and the remedy, and an exit status."""

import io
import json
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch
from PIL import Image

from cleo_seg.data import InputError


def printable(text: str) -> str:
    """A user's text with control characters spelled out, so that it cannot steer a terminal or break a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spelled(key: str) -> str:
    return "--" + key.replace("_", "-")


def a_few(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def refuse(problems: list[str], every: bool = False) -> None:
    """Raise the problems, if there are any: the first three, or `every` one."""
    if len(problems) > 3 and not every:
        raise InputError(*problems[:3], f"and {len(problems) - 3} more problems: --check lists them all")
    if problems:
        raise InputError(*problems)


def out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "out of memory", "could not create a primitive", "ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def reported() -> Iterator[None]:
    """For the command line alone: turn what can go wrong into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not end a run on a narrow console
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
            warnings.filterwarnings("ignore", module="PIL")  # about tags that are not used
            yield
    except InputError as error:
        stop(2, *(line.rpartition("InputError: ")[2].strip() for line in error.args))  # less a worker's traceback
    except OSError as error:
        stop(2, f"{error}: check the path, its permissions and the free space. Finished work is kept")
    except FloatingPointError as error:
        stop(1, f"{error}. Finished tasks are kept: go on with --checkpoint, --method, a lower --lr and another --out")
    except KeyboardInterrupt:
        stop(130, "interrupted. The same command goes on from the last finished epoch")
    except (MemoryError, RuntimeError) as error:
        if out_of_memory(error):
            stop(2, "out of memory: free some, or use a larger machine. Finished work is kept")
        if "DataLoader worker" in str(error):
            stop(2, "a loader process was killed, probably for lack of memory: run again with fewer --workers")
        if "WORLD_SIZE" in os.environ and "by peer" in str(error):
            stop(2, "another process has stopped")
        raise


def stop(status: int, *lines: str) -> NoReturn:
    message = "\n".join(f"error: {printable(line)}" for line in lines)
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(5)  # most errors strike every process: torchrun ends this one once the first has spoken
    if summary := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's report then ends with the cause
        facts = {"message": message, "extraInfo": {"py_callstack": message, "timestamp": str(int(time.time()))}}
        Path(summary).write_text(json.dumps({"message": facts}))
    print(message, file=sys.stderr)
    sys.exit(status)
