"""What the tuner and its worker process say to each other, as lines of JSON."""

import json

import msgspec

from kernelkiln.frontends.manifest.models import Scalar


class TensorSpec(msgspec.Struct):
    """A contiguous tensor. `element` is its DLPack code and width."""

    shape: tuple[int, ...]
    element: tuple[int, int]
    written: bool


class Prepare(msgspec.Struct, tag=True):
    """Make the tensors of one shape. `params` are the launcher's, each with its kind and width.

    `values` has the axes, and each number that is passed. Results that differ are kept in `scratch`, so that they
    outlast a worker.
    """

    library: str
    path: str
    needs_torch: bool
    params: list[tuple[str, str, int]]
    tensors: dict[str, TensorSpec]
    values: dict[str, Scalar]
    reference: str
    max_error: float | None
    scratch: str


class Check(msgspec.Struct, tag=True):
    """A request to launch one candidate, and to judge its result."""

    instance: str


class Time(msgspec.Struct, tag=True):
    """A request to time one candidate."""

    instance: str
    repeats: int


class TrialReply(msgspec.Struct):
    """Candidates whose results agree have one `result` number. With a reference, 0 is the right one.

    `error` is how far the result is from number 0. After a `fault` the worker ends.
    """

    microseconds: float = 0
    result: int = 0
    error: float = 0
    has_reference: bool = False
    refusal: str = ""
    fault: str = ""


TrialRequest = Prepare | Check | Time


def encode_request(request: TrialRequest) -> bytes:
    """By Python's own JSON, which keeps infinities and NaN. msgspec's turns them into null."""
    return json.dumps(msgspec.to_builtins(request)).encode() + b"\n"


def decode_request(line: bytes) -> TrialRequest:
    request: TrialRequest = msgspec.convert(json.loads(line), TrialRequest)
    return request
