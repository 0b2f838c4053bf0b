"""Toolkit versions."""

import re

from kernelkiln.base.errors import KilnError

PATTERN = re.compile(r"\d{1,4}(\.\d{1,6}){0,3}")


class Version:
    """Compares with versions, strings and numbers on the parts that both give: 13.0.88 equals '13.0' and 13."""

    def __init__(self, text: object) -> None:
        if not PATTERN.fullmatch(str(text).strip()):
            raise KilnError(f"'{text}' is not a version; write one like 12.9")
        self.parts = tuple(int(part) for part in str(text).split("."))

    @property
    def major(self) -> int:
        return self.parts[0]

    @property
    def release(self) -> str:
        """Major and minor."""
        return ".".join(map(str, self.parts[:2]))

    def _compare(self, other: object) -> int:
        theirs = other if isinstance(other, Version) else Version(other)
        return next((ours - part for ours, part in zip(self.parts, theirs.parts, strict=False) if ours != part), 0)

    def __eq__(self, other: object) -> bool:
        return bool(PATTERN.fullmatch(str(other))) and self._compare(other) == 0

    def __lt__(self, other: object) -> bool:
        return self._compare(other) < 0

    def __le__(self, other: object) -> bool:
        return self._compare(other) <= 0

    def __gt__(self, other: object) -> bool:
        return self._compare(other) > 0

    def __ge__(self, other: object) -> bool:
        return self._compare(other) >= 0

    def __hash__(self) -> int:
        return self.major

    def __repr__(self) -> str:
        return ".".join(map(str, self.parts))
