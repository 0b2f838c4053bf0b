"""Scripts that stand under a compiler's name.

One that can only pass its arguments on is taken for that compiler, so its files can be compiled ahead, and it is not
run for a cache hit. Any other always runs, and the compiler that it starts is served.
"""

import contextlib
import os
import re

MAX_SCRIPT_BYTES = 4096
_PASSES_ON = re.compile(rb'#! ?/(?:usr/)?bin/(?:ba|da)?sh\n(?P<before>(?:.*\n)*?)exec /[\w/.+-]+ "\$@"\s*')
_COMMENT = re.compile(rb"^\s*#.*", re.MULTILINE)
# Before that it may note that it was called, for some commands or for all.
_NOTE = rb"""echo [\w "-]*>> ?[\w/.+-]+"""
_BRANCH = rb"""[\w "*|.+-]+\) *(?:%s)? *;;\s*""" % _NOTE
_CHANGES_NOTHING = re.compile(rb"""\s*(?:(?:%s|case "[ $*@]+" in\s+(?:%s)+esac)\n\s*)*""" % (_NOTE, _BRANCH))


def script_text(path: str) -> bytes:
    """Empty unless it is a script."""
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        if stream.read(2) == b"#!":
            return b"#!" + stream.read(MAX_SCRIPT_BYTES)
    return b""


def only_passes_on(path: str) -> bool:
    """Only those of gcc and clang ask the service."""
    found = _PASSES_ON.fullmatch(script_text(path)) if os.path.basename(path) != "nvcc" else None
    return found is not None and bool(_CHANGES_NOTHING.fullmatch(_COMMENT.sub(b"", found["before"])))
