"""Putting an item's object where a build tool asked for it. Nothing else is written."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import mtime_ns, replacing, write_atomic
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.plan import Ready
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, LOCATION
from kernelkiln.store.receipts import read_log


class Depfile(NamedTuple):
    """Where a rule for Make is wanted, and for which target. With `has_phony_targets`, each header gets one too."""

    path: Path
    target: str
    has_phony_targets: bool = False


def _escaped(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")


def depfile_text(depfile: Depfile, source: str, paths: Iterable[str]) -> str:
    others = [_escaped(path) for path in dict.fromkeys(paths) if path != source]
    rule = " \\\n    ".join([f"{_escaped(depfile.target)} : {_escaped(source)}", *others]) + "\n"
    return rule + "".join(f"\n{path}:\n" for path in others) if depfile.has_phony_targets else rule


def deliver(workspace: Workspace, ready: Ready, path: Path, depfile: Depfile | None = None) -> str:
    """Returns the compiler's messages."""
    receipt, real = ready.stored.receipt, workspace.places.real
    inputs = {**(workspace.input_sets.get(receipt.inputs) or {}), **receipt.own_inputs}
    if depfile:
        read = (real(name) for name, state in inputs.items() if name != LOCATION and state != ABSENT)
        write_atomic(depfile.path, depfile_text(depfile, ready.item.source, read))
    edited = [mtime_ns(real(name)) for name, state in inputs.items() if state == CHANGED_MEANWHILE]
    with replacing(path) as partial:
        shutil.copyfile(ready.stored.object, partial)
        # A file that was edited during the compile stays newer than the object, so the next build compiles it again.
        if edited_ns := min(filter(None, edited), default=None):
            os.utime(partial, ns=(edited_ns - 1, edited_ns - 1))
    return read_log(ready.stored)
