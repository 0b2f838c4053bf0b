"""The start of the `kernelkiln` command.

pip's build isolation hides the packages of its own Python from all that a build starts, and so from a compiler's
launcher. A script's own folder stays on the path, so this module is installed there too.
"""

import importlib.util
import os
import sys


def main() -> int:
    # A lazy program passes its own PYTHONPATH so, since that may hide modules of the standard library.
    sys.path += filter(None, os.environ.get("KERNELKILN_PYTHONPATH", "").split(os.pathsep))
    if not sys.flags.ignore_environment and not getattr(importlib.util.find_spec("kernelkiln"), "origin", None):
        os.execv(sys.executable, [sys.executable, "-E", *sys.argv])
    from kernelkiln.cli.main import main as run_command

    return run_command()
