"""Twins: compiles of one file that differ only in macros, and whose preprocessed texts are the same.

A build of several modules gives each its own name as a macro. So a file that was compiled ahead, or for an earlier
module, is rarely asked for with quite the same flags. Within one run, the first twin compiles and the others copy.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.model.action import AlreadyMade, Turn

# With these, the assembler reads files that the text does not hold.
_READS_FILES = (re.compile(rb"incbin"), re.compile(rb'\.include[\s\\"]'))


class Twins:
    """One member's way to the results in `folder`, which is for one set of other flags. Its object is `output`.

    Only a compile of one file `may_wait` for a twin at work. It holds no other lock, so no two wait for each other.
    """

    def __init__(self, folder: str, output: str, may_wait: bool = True) -> None:
        self._folder, self._output, self._may_wait = Path(folder), output, may_wait
        self._result: Path | None = None
        self._lock = -1

    def look(self, texts: Sequence[str], also_alike: str, turn: Turn) -> str:
        """Raises `AlreadyMade` if a twin has the object. It must have these texts, and what is `also_alike`."""
        identity = hashlib.sha256(os.fsencode(also_alike))
        for path in texts:
            text = Path(path).read_bytes()
            if any(directive.search(text) for directive in _READS_FILES):
                return ""
            identity.update(hashlib.sha256(text).digest())
        result = self._folder / identity.hexdigest()
        try:
            self._folder.mkdir(exist_ok=True)
            # The lock goes with this process, so a twin that is killed leaves the work to the next.
            self._lock = os.open(result.with_suffix(".lock"), os.O_RDWR | os.O_CREAT)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not self._may_wait:
                    return ""
                turn.pass_on()
                fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError:
            return ""
        if not result.exists():
            self._result = result
            return ""
        os.close(self._lock)
        shutil.copyfile(result, self._output)
        raise AlreadyMade(os.fsdecode(result.with_suffix(".log").read_bytes()))

    def leave(self, messages: str, is_sound: bool = True) -> None:
        """Offer the finished object to later twins. It appears last, and whole."""
        if result := self._result:
            with contextlib.suppress(OSError):
                if is_sound:
                    result.with_suffix(".log").write_bytes(os.fsencode(messages))
                    shutil.copyfile(self._output, result.with_suffix(".partial"))
                    result.with_suffix(".partial").rename(result)
            os.close(self._lock)
