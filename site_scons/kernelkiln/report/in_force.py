"""What a build was already given, and so must not be advised."""

import re
from typing import Any

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.nvcc.time_trace import FIRST_TOOLKIT
from kernelkiln.model.version import Version
from kernelkiln.settings import VARIABLES
from kernelkiln.state.journal import EntryPoint, Journal


def given(journal: Journal, name: str) -> Any:
    """The value of a variable that names no path or server. None if it was not given, or is its default."""
    try:
        return VARIABLES[name]["parse"](journal.variables[name][0]) if name in journal.variables else None
    except KilnError:
        return None


def has_toolkit(journal: Journal, least: str) -> bool:
    return all(Version(version) >= least for version in journal.cuda.split(", ") if version)


def may_add_time_trace(journal: Journal) -> bool:
    return not given(journal, "time_trace") and has_toolkit(journal, FIRST_TOOLKIT)


def is_narrowed(journal: Journal) -> bool:
    """Whether `arch=` names this machine's GPUs, or a single target. `run` does not take it from other variables."""
    text, origin = journal.variables.get("arch", ("", ""))
    is_used = journal.entry_point is EntryPoint.SCONS or origin not in VARIABLES["arch"]["also"]
    return is_used and bool(re.fullmatch(r"native|(?:sm_?|compute_)?[\d.]+[af]?(?:\+ptx|-real)?", text, re.IGNORECASE))


def executor_of(journal: Journal) -> str:
    return journal.variables.get("executor", ("local",))[0].lower()
