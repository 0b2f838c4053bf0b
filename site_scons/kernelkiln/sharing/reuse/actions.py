"""nvcc's steps as actions: each has the command and the bytes that its tools are given."""

import os
import re
from collections.abc import Mapping, Sequence

from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.gcc.flags import parse_host, with_host_paths
from kernelkiln.model.action import Action
from kernelkiln.model.assignment import Assignment
from kernelkiln.sharing.steps import HOST_CODE_SUFFIX

# With several architectures, nvcc puts each one's name into those of its files.
_ARCH_IN_NAME = re.compile(r"\.(?:compute|sm)_\w+(?=\.)")


def file_name(path: str) -> str:
    """What a step's file is called in an action, wherever the compile keeps it. The text names the source."""
    if path.endswith(HOST_CODE_SUFFIX):
        return HOST_CODE_SUFFIX
    return _ARCH_IN_NAME.sub("", os.path.basename(path))


def action_of(
    commands: Sequence[Sequence[str]],
    inputs: Mapping[str, str],
    outputs: Sequence[str],
    job: Assignment,
    paths: PathMap,
) -> Action:
    """`inputs` has the digests of the files that the compile writes for these commands, by their paths."""

    def portable(command: Sequence[str]) -> list[str]:
        program, *words = command
        own = (
            file_name(word) if word.startswith(f"{job.scratch}/") or word.endswith(".stub.c") else word
            for word in words
        )
        return [paths.portable(program), *with_host_paths(parse_host(own), paths.portable)]

    return Action(
        commands=list(map(portable, commands)),
        inputs={file_name(path): content for path, content in inputs.items()},
        outputs=list(map(file_name, outputs)),
        platform={"compilers": job.caching.platform},
    )
