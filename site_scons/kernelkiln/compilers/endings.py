"""How a compile ended, from its status and its messages."""

import re
import signal

from kernelkiln.model.outcome import Ending

# Diagnostics quote source lines, which may hold any of these words. Only a tool's own line counts.
_OWN_LINE = r"^(?![ \t])(?!.*(?:warning|note|static.assert|#error|identifier))[^\n]*?"
_EXHAUSTED = re.compile(
    _OWN_LINE + r"(?:std::bad_alloc|virtual memory exhausted|out of memory|cannot allocate memory|MemoryError"
    r"|memory allocation failure|failed to map segment)",
    re.MULTILINE | re.IGNORECASE,
)
_KILLED = re.compile(
    r"^Killed$|^\S*sh: .*Killed|" + _OWN_LINE + r"(?:died due to signal 9\b|Killed signal terminated|Killed \(program"
    r"|status 0x0*9\b|killed by signal 9\b)",
    re.MULTILINE,
)
_CRASHED = re.compile(
    _OWN_LINE + r"(?:died due to signal|Segmentation fault|internal compiler error|Internal error|LLVM ERROR"
    r"|(?-i:Aborted))",
    re.MULTILINE | re.IGNORECASE,
)
_DISK_FULL = re.compile(_OWN_LINE + r"(?:No space left on device|Disk quota exceeded)", re.MULTILINE)
_SOURCE_ERROR = re.compile(r"^\S.*?(?:\(\d+\)|:\d+:\d+): error(?: #\d+(?:-D)?)?:", re.MULTILINE)


def classify(status: int, log: str) -> Ending:
    """`status` is negative for a signal, as `subprocess` gives it."""
    if status == 0:
        return Ending.COMPILED
    tail = "\n".join(line[:500] for line in log[-20_000:].splitlines())
    if _DISK_FULL.search(tail):
        return Ending.DISK_FULL
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _KILLED.search(tail):
        return Ending.KILLED
    if status in (-signal.SIGTERM, 128 + signal.SIGTERM) or "died due to signal 15" in tail:
        # Out-of-memory daemons such as earlyoom send this first.
        return Ending.KILLED
    if _EXHAUSTED.search(_SOURCE_ERROR.sub(" ", tail)):
        return Ending.EXHAUSTED
    return Ending.CRASHED if status < 0 or 128 < status < 160 or _CRASHED.search(tail) else Ending.ERROR
