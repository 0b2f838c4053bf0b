"""Proving that `kernelkiln run` works on this machine, with one tiny file."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.base.errors import KilnError, ToolFailed
from kernelkiln.run.intercept import without_interception
from kernelkiln.settings import Settings
from kernelkiln.state.journal import Outcome


def rehearse(nvcc: Sequence[str], settings: Settings, environ: Mapping[str, str]) -> str:
    """What was shown to work. Raises `KilnError` for what does not. It uses none of the user's cache or settings."""
    own = {name: text for name, text in without_interception(environ).items() if not name.startswith("KERNELKILN_")}
    with tempfile.TemporaryDirectory() as folder:
        own["XDG_CONFIG_HOME"] = folder
        Path(folder, "tiny.cu").write_text("__global__ void tiny(int* out) { *out = 1; }\n")
        run = [
            sys.executable,
            "-m",
            "kernelkiln",
            "run",
            "--json",
            "cache=cache",
            "build=state",
            f"tools={settings.tools}",
        ]
        for expected in (Outcome.COMPILED, Outcome.CACHED):
            command = [*run, "--", *nvcc, "-c", "tiny.cu"]
            result = subprocess.run(command, cwd=folder, env=own, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise ToolFailed("a tiny kernel does not compile under `kernelkiln run`", result.stderr)
            if expected.value not in json.loads(result.stdout or "{}").get("outcomes", ()):
                raise KilnError(
                    f"a tiny kernel was not {expected.value} under `kernelkiln run`:\n{result.stderr.strip()}"
                )
    return "compiled a tiny kernel, and then took it from the cache"
