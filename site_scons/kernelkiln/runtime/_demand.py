"""Compiling an instance that was not precompiled. kernelkiln does it, in a process of its own."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ._errors import CompileError, NotBuilt

SWITCH = "KERNELKILN_ON_DEMAND"
ORIGIN = "origin.json"


def compile_instance(package: Path, instance: str, arch: str, miss: str) -> str:
    """The path of a shared object with the instance. `miss` is the dispatcher's own account."""
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "no", "false"):
        raise NotBuilt(f"{miss}. {SWITCH} turns off compiling on demand")
    if not (package / ORIGIN).exists():
        raise NotBuilt(f"{miss}. This package has no sources to compile it from")
    # uv and pipx install it into an environment of its own.
    start = [sys.executable, "-m", "kernelkiln"] if importlib.util.find_spec("kernelkiln") else ["kernelkiln"]
    if not shutil.which(start[0]):
        raise NotBuilt(
            f"{miss}. To compile it on demand, install kernelkiln from its checkout or wheel, and a CUDA toolkit: "
            "pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]'"
        )
    command = [*start, "demand", str(package), instance, arch]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise CompileError(f"{instance} could not be compiled on demand for {arch}:\n{result.stderr.strip()}")
    return str(json.loads(result.stdout.splitlines()[-1]))
