"""The flags with which nvcc optimises device code less."""

import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag, has
from kernelkiln.compilers.nvcc import flags

_FOR_A_TOOL = re.compile(r"(?<![\w-])(?:--?(?:Ofc|Ofast-compile)[= ](?:min|mid|max)|(?:-O|--opt-level)[= ]?[01])\b")


def reduced_optimisation(parsed: Sequence[Flag]) -> str:
    """The flag that does so, or nothing."""
    if (level := flags.last_value(parsed, "-Ofc")) not in (None, "0"):
        return f"-Ofc={level}"
    if has(parsed, "-G") and flags.last_value(parsed, "-dopt") != "on":
        return "-G"
    for tool in ("-Xcicc", "-Xptxas"):
        words = (word for flag in parsed if flag.name == tool for word in flags.tool_words(flag.value or ""))
        if found := _FOR_A_TOOL.search(" ".join(words)):
            return f"{tool} {found[0]}"
    return ""
