"""cudafe++'s output without what the host compiler does not need. An edit of a kernel then leaves it as it is."""

import re

from kernelkiln.sharing.fusing.tokens import fragile_raw_strings

# cudafe++ keeps each device function's body in this way.
_SKIPPED = re.compile(r"\n#if 0\n(?:(?!#if|#el|#endif)[^\n]*\n)*#endif(?=\n)")
_ONLY_A_LINE = re.compile(r"\n(?:# \d+)? *(?=\n)")
_LINE_OF_MARKER = re.compile(r"\n# \d+ ")


def without_device_code(code: str, keeps_lines: bool) -> str:
    if fragile_raw_strings(code):
        return code
    if keeps_lines:
        return _SKIPPED.sub(lambda found: "\n" * found[0].count("\n"), code)
    return _LINE_OF_MARKER.sub("\n# 1 ", _ONLY_A_LINE.sub("", _SKIPPED.sub("", code)))
