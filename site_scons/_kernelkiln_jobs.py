"""Teaches the stock `scons` command `-j auto`.

SCons rejects the word before it reads any SConstruct, so a `.pth` file imports this module into every Python process.
It therefore imports nothing that costs time, and does nothing until SCons loads its option parser.

PYTEST_DONT_REWRITE: without this word, every pytest run warns that the module was imported before it.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PARSER_MODULE = "SCons.Script.SConsOptions"


class AutoJobs(int):
    """The usable cores, marked so that kernelkiln can tell `-j auto` from a number."""

    auto = True


def _accept_auto(module: Any) -> None:
    make_parser = module.Parser

    def parser(*arguments: Any) -> Any:
        result = make_parser(*arguments)
        option = result.get_option("-j")
        check = option.check_value

        def check_value(flag: str, value: str) -> Any:
            if value.lower() != "auto":
                return check(flag, value)
            has_affinity = hasattr(os, "sched_getaffinity")
            return AutoJobs(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1)

        option.check_value = check_value
        return result

    module.Parser = parser


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != PARSER_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _accept_auto(module)

        loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
