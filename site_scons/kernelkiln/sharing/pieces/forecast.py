"""Whether pieces would end sooner than the whole compile that is running. Nothing tells how far that has come."""

import math
from typing import NamedTuple

from kernelkiln.model.task import Offer

# Pieces replace the whole only if the build is then to take at most this share of the time.
GAIN_RATIO = 0.8
# With so many idle cores, the whole goes on beside its pieces, and the quicker wins.
RACING_CORES = 3
# Kernels that have been seen to take some time are presumed to take as long each as the survey, within these bounds.
LEAST_KERNEL_SECONDS, MOST_KERNEL_SECONDS = 1.5, 4
# Pieces should end with the rest of the build even if they take this many times as long as predicted.
MARGIN_RATIO = 2
# With few cores, a survey waits until the whole has probably been parsed.
LEAST_SECONDS, PARSED_BYTES_PER_SECOND = 0.3, 4e6
PRESUMED_KERNELS = 16


class Survey(NamedTuple):
    """What the compile without any kernel's body has shown. It took `seconds`, and each piece will repeat some."""

    kernels: int
    seconds: float
    repeated_seconds: float


class Forecast(NamedTuple):
    """So many `pieces`, which take `seconds` each. With a `race`, the whole goes on."""

    pieces: int
    seconds: float
    race: bool


def seconds_left(offer: Offer, elapsed_seconds: float, survey: Survey) -> float:
    """Kernels are taken to need as long again as they have had.

    While little would be lost and cores are idle, many kernels are taken to need more: the geometric mean of what they
    have had and of what such kernels can take.
    """
    seen = max(elapsed_seconds - survey.seconds, 0)
    kernel_seconds = min(max(survey.seconds, LEAST_KERNEL_SECONDS), MOST_KERNEL_SECONDS)
    hopeful = math.sqrt(min(seen, 2 * survey.seconds + 2) * survey.kernels * kernel_seconds)
    return max(seen, offer.seconds_left, hopeful if offer.idle_cores else 0)


def forecast(offer: Offer, elapsed_seconds: float, survey: Survey) -> Forecast | None:
    """None if the whole should go on by itself."""
    left, repeated = seconds_left(offer, elapsed_seconds, survey), survey.repeated_seconds
    own_seconds, race = max(elapsed_seconds - survey.seconds, 0) + left, offer.idle_cores >= RACING_CORES
    most = min(offer.cores - race, survey.kernels)
    in_time = (n for n in range(2, most) if repeated + MARGIN_RATIO * own_seconds / n <= offer.others_seconds)
    if (pieces := next(in_time, most)) < 2:
        return None
    each_seconds = repeated + own_seconds / pieces
    divided = max(each_seconds, offer.others_seconds + each_seconds * pieces / offer.cores)
    whole = max(left, offer.others_seconds + left / offer.cores)
    return Forecast(pieces, each_seconds, race) if divided < whole * (1 if race else GAIN_RATIO) else None


def is_worth_a_survey(offer: Offer, elapsed_seconds: float, text_bytes: int) -> bool:
    """One on an idle core costs the build no time. Otherwise pieces must promise to pay for it too."""
    if offer.idle_cores:
        parse_seconds = 0 if offer.idle_cores >= RACING_CORES else text_bytes / PARSED_BYTES_PER_SECOND
        return elapsed_seconds >= max(LEAST_SECONDS, parse_seconds)
    seconds = min(offer.fixed_seconds, elapsed_seconds / 2)
    return bool(forecast(offer, elapsed_seconds, Survey(PRESUMED_KERNELS, seconds, seconds)))
