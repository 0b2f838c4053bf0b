"""Running the project's SCons build from another entry point."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.base.errors import KilnError

_NAMES = ("SConstruct", "Sconstruct", "sconstruct", "SConstruct.py", "Sconstruct.py", "sconstruct.py")
_DEFAULT = Path(__file__).parents[1] / "scons" / "SConstruct"


def scons_command(root: Path, variables: Mapping[str, str]) -> list[str]:
    own = any((root / name).is_file() for name in _NAMES)
    words = [f"{name}={value}" for name, value in variables.items()]
    return [sys.executable, "-m", "SCons", "-Q", *([] if own else ["-f", str(_DEFAULT)]), *words]


def run_scons(root: Path, variables: Mapping[str, str], aside: bool = False) -> None:
    """With `aside`, its output goes to standard error."""
    sys.stdout.flush()
    result = subprocess.run(
        scons_command(root, variables), cwd=root, stdin=subprocess.DEVNULL, stdout=2 if aside else None
    )
    if result.returncode:
        raise KilnError("the build failed; the lines above say why")
