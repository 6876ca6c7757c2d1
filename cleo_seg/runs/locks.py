"""Who is at work in a folder. The system frees these locks when their job ends, however it ends."""

import errno
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    import msvcrt

    def set_lock(file: IO[bytes], held: bool) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
else:
    import fcntl

    def set_lock(file: IO[bytes], held: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)


def take(path: Path, locks: ExitStack, wait: bool = False) -> bool | None:
    """Hold a lock for as long as `locks` is open. Returns False if another job has it, and None if there are none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = locks.enter_context(path.open("ab"))
    while True:
        try:
            set_lock(file, True)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):  # some network file systems have no locks
                return None
            if not wait:
                return False
            time.sleep(0.05)
        else:
            locks.callback(set_lock, file, False)  # closing is not enough while a forked worker has the file
            return True
