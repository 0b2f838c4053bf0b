"""The time left, as people are told it."""

# Once the estimate is this many times what was last told, no figure is told until it has come down to that.
OVERRUN_RATIO = 2


class Countdown:
    """It never rises. Where the estimate does, it stands still, and then says that the build takes longer."""

    def __init__(self) -> None:
        self.told_seconds: float | None = None

    def tell(self, estimate_seconds: float) -> float | None:
        if self.told_seconds is None or estimate_seconds < self.told_seconds:
            self.told_seconds = estimate_seconds
        return self.told_seconds if estimate_seconds <= self.told_seconds * OVERRUN_RATIO else None
