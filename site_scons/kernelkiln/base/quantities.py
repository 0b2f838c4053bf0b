"""Sizes, durations and counts, as people type and read them."""

import re
from collections.abc import Sequence

from kernelkiln.base.errors import KilnError

MIB = 2**20
GIB = 2**30
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:([kmgt])i?)?(b?)", re.IGNORECASE)
_DURATION = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *", re.I
)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_size(text: str) -> int:
    """Bytes in `12G`, `1.5 GiB` or `800MB`. Every unit is a power of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise KilnError(f"'{text}' is not a size; write one like 12G or 800M")
    number, unit, says_bytes = match.groups()
    size = int(float(number) * 1024 ** (" kmgt".index(unit.lower()) if unit else 0))
    if size <= 0:
        raise KilnError(f"'{text}' leaves no room; write a size like 12G or 800M")
    if not unit and not says_bytes and size < MIB:
        raise KilnError(f"'{text}' has no unit; write {number}G or {number}M")
    return size


def parse_seconds(text: str) -> float:
    """Seconds in `5h`, `1h30m`, `90 min` or `45s`."""
    if not re.fullmatch(rf"(?:{_DURATION.pattern})+", text, re.IGNORECASE):
        raise KilnError(f"'{text}' is not a duration; write one like 5h, 1h30m or 90s")
    seconds = sum(float(number) * _SECONDS[unit[0].lower()] for number, unit in _DURATION.findall(text))
    if seconds <= 0:
        raise KilnError(f"'{text}' leaves no time; write a duration like 5h, 1h30m or 90s")
    return seconds


def show_size(size_bytes: float) -> str:
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    return f"{size_bytes / MIB:.0f} MiB" if size_bytes >= 10 * MIB else f"{size_bytes / 1024:.0f} KiB"


def show_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
