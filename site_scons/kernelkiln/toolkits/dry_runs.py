"""What a compiler's own dry run says that some flags stand for, here and now."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.base.tools import tool_output
from kernelkiln.model.arch import Target, merge, named


def targets_of_nvcc(command: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> tuple[Target, ...]:
    """For `-arch=native`, nvcc asks the driver which GPUs this environment shows."""
    listing = tool_output([*command, "--dryrun", "-x", "cu", "-c", os.devnull], environ, cwd)
    return merge(map(named, re.findall(r"-arch[= ]((?:sm|compute)_\d+[af]?)\b", listing)))


def nvcc_accepts(program: str, words: Sequence[str], cwd: str, environ: Mapping[str, str]) -> bool:
    dry_run = subprocess.run(
        [*words, "--dryrun"], executable=program, cwd=cwd, env=environ, stdin=subprocess.DEVNULL, capture_output=True
    )
    return not dry_run.returncode
