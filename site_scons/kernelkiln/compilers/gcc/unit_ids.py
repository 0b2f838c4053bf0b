"""The id by which clang names the private symbols of a CUDA or HIP file: a hash of its path and its command."""

import hashlib
import os
import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import OPERAND
from kernelkiln.compilers.gcc.flags import parse_host

# With these, clang runs nothing, and prints the id and the arguments as it has hashed them.
ASKING_FLAGS = ("-frecord-command-line", "-###")


def _hashed(source: str, arguments: Sequence[str]) -> str:
    digest = hashlib.md5(os.fsencode("".join([os.path.realpath(source), *arguments])), usedforsecurity=False).digest()
    return f"{int.from_bytes(digest[:8], 'little'):x}"


def flags_for_same_id(source: str, listing: str) -> list[str]:
    """From the answer to a command with the `ASKING_FLAGS`, what gives another command the id that it has without them.

    Those flags are hashed too. Where the hash cannot be retraced, the id with them is as unique.
    """
    told = re.search(r'"-cuid=(\w+)"', listing)
    if told is None:
        return []
    recorded = re.findall(r'"-record-command-line" "((?:\\.|[^"\\])*)"', listing)
    line = re.sub(r"\\(.)", r"\1", "".join(recorded[-1:]))
    words = [re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?:\\.|[^\\ ])+", line)]
    arguments = [" ".join(flag.words) for flag in parse_host(words[1:]) if flag.name != OPERAND]
    if _hashed(source, arguments) != told[1]:
        return [f"-cuid={told[1]}"]
    return [f"-cuid={_hashed(source, [each for each in arguments if each not in ASKING_FLAGS])}"]
