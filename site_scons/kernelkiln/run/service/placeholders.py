"""What a shard gives the build in place of other shards' objects, so that it goes on to its remaining compiles.

Nothing can link, load or run a placeholder, and it is older than any source. So one that a kill leaves behind fails
loudly, or is built again.
"""

import contextlib
import os
from pathlib import Path

from kernelkiln.base.files import replacing
from kernelkiln.compilers.arguments import OPERAND, given
from kernelkiln.frontends.commands.invocation import Invocation

_TEXT = "This stands for a file that another shard of `kernelkiln run` compiles. Build again without shard=.\n"
_LONG_AGO_SECONDS = 1


class Placeholders:
    """One run's, with the archives that hold some."""

    def __init__(self) -> None:
        self._paths: set[str] = set()

    def give(self, path: str, must_not_be_packed: bool = False) -> None:
        """An installer would put a file into its wheel, and fails on a link that leads nowhere."""
        with replacing(Path(path)) as partial:
            if must_not_be_packed:
                partial.symlink_to("another shard compiles this")
            else:
                partial.write_text(_TEXT)
                os.utime(partial, (_LONG_AGO_SECONDS, _LONG_AGO_SECONDS))
        self.note(path)

    def note(self, path: str) -> None:
        self._paths.add(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))

    def are_read_by(self, link: Invocation) -> bool:
        if not self._paths:
            return False
        folders, libraries = given(link.opened, "-L"), given(link.opened, "-l")
        found = [f"{folder}/lib{name}{end}" for folder in folders for name in libraries for end in (".a", ".so")]
        paths = (os.path.join(link.cwd, name) for name in (*given(link.opened, OPERAND), *found))
        return any(os.path.realpath(path) in self._paths or _leads_nowhere(path) for path in paths)

    def remove_all(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _leads_nowhere(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)
