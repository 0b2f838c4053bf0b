"""What a build tool gets of a compiled item: its object, and what the compiler would have told it."""

import os
import shutil
from pathlib import Path

from kernelkiln.base.files import mtime_ns, replacing
from kernelkiln.compilers.nvcc.depfile import with_paths
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.plan import Ready
from kernelkiln.store.inputs import CHANGED_MEANWHILE, HEADERS, Inputs
from kernelkiln.store.receipts import read_log


def _inputs(workspace: Workspace, ready: Ready) -> Inputs:
    receipt = ready.stored.receipt
    return {**(workspace.input_sets.get(receipt.inputs) or {}), **receipt.own_inputs}


def headers_of(workspace: Workspace, ready: Ready) -> str:
    """The headers for its depfile. Only a workspace that stands in for nvcc has them."""
    return with_paths(_inputs(workspace, ready)[HEADERS], workspace.places.respelled)


def messages_of(workspace: Workspace, ready: Ready) -> str:
    return workspace.places.respelled_messages(read_log(ready.stored))


def time_to_give_ns(workspace: Workspace, ready: Ready) -> int | None:
    """A file that was edited during the compile stays newer than the object, so the next build compiles it again."""
    edited = (name for name, state in _inputs(workspace, ready).items() if state == CHANGED_MEANWHILE)
    edited_ns = min(filter(None, (mtime_ns(workspace.places.real(name)) for name in edited)), default=None)
    return edited_ns and edited_ns - 1


def deliver(workspace: Workspace, ready: Ready, path: Path) -> None:
    with replacing(path) as partial:
        shutil.copyfile(ready.stored.object, partial)
        if time_ns := time_to_give_ns(workspace, ready):
            os.utime(partial, ns=(time_ns, time_ns))
