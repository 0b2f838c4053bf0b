"""What a compiler's own dry run says that some flags stand for, here and now."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.base.files import digest, file_digest
from kernelkiln.base.tools import Probes, tool_output
from kernelkiln.model.arch import Target, merge, named

_WORD = re.compile(r'"((?:\\.|[^"\\])*)"')
_DIFFERS_EACH_TIME = re.compile(r"/null-|^-cuid=|-compilation-dir=")


def targets_of_nvcc(command: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> tuple[Target, ...]:
    """For `-arch=native`, nvcc asks the driver which GPUs this environment shows."""
    listing = tool_output([*command, "--dryrun", "-x", "cu", "-c", os.devnull], environ, cwd)
    return merge(map(named, re.findall(r"-arch[= ]((?:sm|compute)_\d+[af]?)\b", listing)))


def steps_of_clang(command: Sequence[str], cwd: Path, environ: Mapping[str, str], probes: Probes) -> tuple[str, str]:
    """The steps of a CUDA or HIP compile, and a digest of the programs and device libraries that they name."""
    listing = tool_output([*command, "-###", "-c", os.devnull], environ, cwd)
    steps = [_WORD.findall(line) for line in listing.splitlines() if line.startswith(' "')]
    programs = (shutil.which(step[0], path=environ.get("PATH")) or step[0] for step in steps)
    libraries = (word for step in steps for word in step if word.endswith(".bc"))
    files = [str(path) for name in dict.fromkeys([*programs, *libraries]) if (path := cwd / name).is_file()]
    contents = probes.recall(("contents", files), str, lambda: (digest(list(map(file_digest, files))), files))
    words = (word for step in steps for word in step if not _DIFFERS_EACH_TIME.search(word) and word != str(cwd))
    return " ".join(words), contents
