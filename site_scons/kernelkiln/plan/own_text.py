"""What a file's own text says of its cost. It decides only what starts first and what shares a unit."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

# Instances that one file dispatches to share more with each other than separate files' do.
SHARING_EXPONENT = 0.7
MOST_INSTANCES = 200
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_INSTANTIATION = re.compile(r"^[ \t]*template\s+(?![\s<])", re.MULTILINE)
# A call or a launch of a template that is given a number or a switch.
_CONFIGURED_CALL = re.compile(r"(?<![\w.>])(\w+\s*<[^;(){}]{0,600}>)\s*(?:\(|<<<)")
_CONSTANT = re.compile(r"[<,]\s*(?:\d+|true|false)\s*[,>]")
_GENERIC_LAMBDA = re.compile(r"\bauto\s+(\w+)\s*=\s*\[[^\]]{0,80}\]\s*\(\s*auto\b")


class OwnText(NamedTuple):
    """How many kernels a file probably asks for, and its size without comments."""

    instances: float = 1
    kilobytes: float = 0

    @classmethod
    def mean(cls, texts: Sequence["OwnText"]) -> "OwnText":
        """Rounded, so that units of like files have one price."""
        return cls(*(round(sum(values) / len(texts), 1) for values in zip(*texts, strict=True)))


def _likely_instances(code: str) -> float:
    """Each call of a generic lambda multiplies the instances within it."""
    if explicit := len(_INSTANTIATION.findall(code)):
        return min(explicit, MOST_INSTANCES)
    calls = {"".join(call.split()) for call in _CONFIGURED_CALL.findall(code) if _CONSTANT.search(call)}
    lambdas = set(_GENERIC_LAMBDA.findall(code))
    fan_out = math.prod(max(len(re.findall(rf"\b{name}\s*\(", code)), 1) for name in lambdas)
    return float(min(max(len(calls), 1) * fan_out, MOST_INSTANCES) ** SHARING_EXPONENT)


def read_own_text(text: str) -> OwnText:
    code = _COMMENT.sub(" ", text)
    return OwnText(_likely_instances(code), len(code) / 1000)
