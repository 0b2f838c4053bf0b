"""What a build tool gets of a compiled item."""

import os
import shutil
from pathlib import Path

from kernelkiln.base.files import mtime_ns, replacing
from kernelkiln.cache.digests import CHANGED_MEANWHILE
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.plan import Ready


def time_to_give_ns(workspace: Workspace, ready: Ready) -> int | None:
    """A file that was edited during the compile stays newer than the object, so the next build compiles it again."""
    inputs = workspace.inputs_of(ready.stored.receipt)
    edited = (name for name, state in inputs.items() if state == CHANGED_MEANWHILE)
    edited_ns = min(filter(None, (mtime_ns(workspace.paths.real(name)) for name in edited)), default=None)
    return edited_ns and edited_ns - 1


def deliver(workspace: Workspace, ready: Ready, path: Path) -> None:
    with replacing(path) as partial:
        shutil.copyfile(ready.stored.object, partial)
        if time_ns := time_to_give_ns(workspace, ready):
            os.utime(partial, ns=(time_ns, time_ns))
