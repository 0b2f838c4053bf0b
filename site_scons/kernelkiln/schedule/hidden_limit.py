"""A memory limit that shows itself only by killing compilers."""

from collections import deque

SAFE_SHARE = 0.9
RECENT_SECONDS = 1.0
STRAY_KILLS_FORGIVEN = 2


class HiddenLimit:
    """What the kills so far say about the limit."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._survived_bytes = 0
        self._killed_at_bytes: int | None = None
        self._strays = self._kills = 0

    @property
    def limit_bytes(self) -> int | None:
        return None if self._killed_at_bytes is None else max(int(self._killed_at_bytes * SAFE_SHARE), 1)

    @property
    def is_in_doubt(self) -> bool:
        return self._kills == 1

    def observe(self, now: float, used_bytes: int) -> None:
        self._recent.append((now, used_bytes))
        while self._recent[0][0] < now - RECENT_SECONDS:
            self._survived_bytes = max(self._survived_bytes, self._recent.popleft()[1])

    def killed(self, used_bytes: int) -> bool:
        """Whether this kill lowers the limit. One far below what the build has already used is taken for chance."""
        self._kills += 1
        level = max([used_bytes, *(used for _, used in self._recent)])
        if level < 0.7 * self._survived_bytes and self._strays < STRAY_KILLS_FORGIVEN:
            self._strays += 1
            return False
        if self._killed_at_bytes is not None and level >= self._killed_at_bytes:
            return False
        self._killed_at_bytes = level
        return True

    def survived(self, peak_bytes: int) -> None:
        """A job that finished well above the supposed limit disproves it."""
        if self._killed_at_bytes is not None and peak_bytes > 1.15 * self._killed_at_bytes:
            self._killed_at_bytes = None
