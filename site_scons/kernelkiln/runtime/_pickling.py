"""Copying and pickling a package's objects, which hold native code, in the way that Python treats functions."""

from __future__ import annotations

import operator
import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class Global:
    """An attribute of the generated package. A copy is the object itself, and a pickle holds only its name."""

    def export_as(self, package: str, attribute: str) -> None:
        """pickle and `torch.serialization.safe_globals` read these two."""
        self.__module__, self.__qualname__ = package, attribute

    def __reduce__(self) -> str:
        return self.__qualname__


class _Call:
    """Unpickles as the result of this call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def load_in_child_processes(variant: Path, classes: Iterable[type]) -> None:
    """The hub's loader gives a package a name that cannot be imported. So a spawned process calls that loader first."""
    load = getattr(sys.modules.get("kernels"), "get_local_kernel", None)
    if load is None:
        return
    from multiprocessing.reduction import ForkingPickler

    def reduce(held: object) -> tuple[Any, ...]:
        return operator.getitem, ([_Call(load, variant), _Call(pickle.loads, pickle.dumps(held))], 1)

    for each in classes:
        ForkingPickler.register(each, reduce)
