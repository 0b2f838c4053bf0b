"""The time by which a build must end, on the pool's clock."""

from dataclasses import dataclass

from kernelkiln.plan.costs import Cost

# A job is started only if it could take this much longer than predicted.
CAUTION_RATIO = 1.2
# What runs at the deadline is nearly done, so it gets this share of the whole time more.
GRACE_SHARE, LEAST_GRACE_SECONDS = 0.1, 5.0


@dataclass
class Deadline:
    """Jobs must be predicted to end by `ends_at`, and are stopped at `stops_at`."""

    ends_at: float
    stops_at: float
    # Until a job has ended, neither caution nor a first guess is a reason to start nothing: no run would get further.
    has_progress: bool = False

    @classmethod
    def after(cls, seconds: float, spent_seconds: float) -> "Deadline":
        ends_at = seconds - spent_seconds
        return cls(ends_at, ends_at + max(seconds * GRACE_SHARE, LEAST_GRACE_SECONDS))

    def most_members(self, cost: Cost, now: float) -> int:
        """Of a unit that starts now."""
        seconds = (self.ends_at - now) / (CAUTION_RATIO if self.has_progress else 1)
        most = max(cost.most_in(seconds), 0)
        return most or int(seconds > 0 and not cost.measured and not self.has_progress)
