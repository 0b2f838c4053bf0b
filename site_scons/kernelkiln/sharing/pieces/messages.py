"""The messages of the whole compile, from those of its pieces."""

import re
from collections.abc import Sequence

_START = re.compile(r"^(?=\S.*\(\d+\): (?:warning|remark)\b)", re.MULTILINE)
_HEADLINE = re.compile(r"(\S.*\(\d+\)): (?:warning|remark)( #\d+)?")
_HOW_TO_SUPPRESS = re.compile(r"^Remark: The warnings can be suppressed.*\n\n?", re.MULTILINE)
# The end of a front end's message, after which the optimiser may say something.
_OTHER_LINE = re.compile(r"(?<=\n\n)(?=\S)")
# Names that are never referenced, and that are set but never used.
_UNUSED, _ONLY_SET = (" #177", " #550"), " #550-D"


def _messages(said: str) -> list[str]:
    blocks = (block for part in _START.split(_HOW_TO_SUPPRESS.sub("", said)) for block in _OTHER_LINE.split(part))
    return [line for block in blocks for line in ([block] if _HEADLINE.match(block) else block.splitlines(True))]


def _subject(message: str) -> str:
    """Equal for messages that the whole gives once. It warns of a template for its first instance alone."""
    if not (headline := _HEADLINE.match(message)):
        return message
    if headline[2] in _UNUSED:
        return headline[1] + "".join(re.findall(r'"[^"]*"', message[headline.end() :].partition("\n")[0])[:1])
    return headline[1] + (headline[2] or "") if "detected during" in message else message.partition("\n")[0]


def merged_messages(survey: str, pieces: Sequence[str]) -> str:
    """What is said with no body at all holds only if every piece says it, since any body may use an unused name."""
    messages = list(map(_messages, pieces))
    subjects = [set(map(_subject, each)) for each in messages]
    given = set(map(_subject, _messages(survey))) - set.intersection(*subjects)
    kept: list[str] = []
    for each, own in zip(messages, subjects, strict=True):
        kept += (message for message in each if _subject(message) not in given)
        given |= own
    set_by_some = {_subject(message): message for each in messages for message in each if _ONLY_SET in message}
    kept = [set_by_some.get(_subject(message), message) for message in kept]
    advice = _HOW_TO_SUPPRESS.search("".join(pieces))
    first_warning = next((number for number, message in enumerate(kept) if _HEADLINE.match(message)), None)
    if advice and first_warning is not None:
        kept.insert(first_warning + 1, advice[0])
    return "".join(kept)
