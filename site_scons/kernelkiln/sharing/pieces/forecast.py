"""Whether pieces would end sooner than the whole compile that is running. Nothing tells how far that has come."""

from typing import NamedTuple

from kernelkiln.model.task import MANY_CORES, Offer

# Pieces replace the whole only if the build is then to take at most this share of the time.
GAIN_RATIO = 0.8
# With so many idle cores, or with one of many, the whole goes on beside its pieces, and the quicker wins.
RACING_CORES = 3
# A kernel is presumed to take this share of the survey's time, within these bounds: heavy headers have dear kernels.
KERNEL_SHARE, LEAST_KERNEL_SECONDS, MOST_KERNEL_SECONDS = 0.25, 0.4, 1.2
# Yet all together are not presumed to take more than this many times what they have been seen to take.
MOST_PRESUMED_RATIO = 8
# With few idle cores, a survey waits until the whole has probably been parsed.
LEAST_SECONDS, PARSED_BYTES_PER_SECOND = 0.3, 4e6


class Whole(NamedTuple):
    """How long it has run. Its `kernels` are known once its front end has ended."""

    seconds: float
    kernels: int | None = None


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


def seconds_left(offer: Offer, whole: Whole, survey: Survey) -> float:
    """Idle cores are spent on little evidence: as long again as the kernels have had, or what so many may take."""
    seen = max(whole.seconds - survey.seconds, 0)
    if offer.seconds_left or not offer.idle_cores:
        return max(seen * offer.doubt, offer.seconds_left)
    each = min(max(survey.seconds * KERNEL_SHARE, LEAST_KERNEL_SECONDS), MOST_KERNEL_SECONDS)
    return max(seen, min(survey.kernels * each, seen * MOST_PRESUMED_RATIO) - seen)


def forecast(offer: Offer, whole: Whole, survey: Survey) -> Forecast | None:
    """None if the whole should go on by itself. Cores that nothing else needs are all taken."""
    left = seconds_left(offer, whole, survey)
    race = offer.idle_cores >= (1 if offer.all_cores >= MANY_CORES else RACING_CORES)
    own_seconds, most = max(whole.seconds - survey.seconds, 0) + left, min(offer.cores - race, survey.kernels)
    if most < 2:
        return None

    def each_seconds(pieces: int) -> float:
        return survey.repeated_seconds + own_seconds / pieces

    def build_seconds(pieces: int) -> float:
        return max(each_seconds(pieces), offer.others_seconds + each_seconds(pieces) * pieces / offer.all_cores)

    best, undivided = (
        min(range(2, most + 1), key=build_seconds),
        max(left, offer.others_seconds + left / offer.all_cores),
    )
    pieces = most if race and offer.others_seconds < left / 2 else best
    pays = build_seconds(pieces) < undivided * (1 if race else GAIN_RATIO)
    return Forecast(pieces, each_seconds(pieces), race) if pays else None


def is_worth_a_survey(offer: Offer, whole: Whole, text_bytes: int) -> bool:
    """One on an idle core costs the build no time. Otherwise pieces must promise to pay when it has ended."""
    if whole.kernels is not None and whole.kernels < 2:
        return False
    if offer.idle_cores:
        parse_seconds = 0 if offer.idle_cores >= RACING_CORES else text_bytes / PARSED_BYTES_PER_SECOND
        return whole.seconds >= max(LEAST_SECONDS, parse_seconds)
    seconds = min(offer.fixed_seconds, whole.seconds / 2)
    survey = Survey(whole.kernels or offer.cores, seconds, seconds)
    if not forecast(offer._replace(others_seconds=0), whole, survey):
        return False
    later = offer._replace(others_seconds=max(offer.others_seconds - seconds, 0))
    return bool(forecast(later, whole._replace(seconds=whole.seconds + seconds), survey))
