"""What a tuning run measured. It is saved after each shape, so that a run can resume."""

from pathlib import Path
from typing import Literal

import msgspec

from kernelkiln.base.files import write_atomic
from kernelkiln.frontends.manifest.models import Scalar

TUNE_FOLDER = "tune"


class Measured(msgspec.Struct):
    """One shape: each candidate's time, or the reason why it refused."""

    shape: dict[str, Scalar]
    microseconds: dict[str, float] = {}
    refused: dict[str, str] = {}


class Results(msgspec.Struct):
    """`fingerprint` covers the candidates' code, the GPU and the way of measuring. `dropped` gives reasons.

    A candidate that is wrong, hangs or crashes on one shape is dropped for all: any shape may be sent to it.
    """

    format: Literal[1]
    family: str
    gpu: str
    fingerprint: str
    shapes: list[Measured] = []
    dropped: dict[str, str] = {}
    kept: list[str] = []

    def times(self, measured: Measured) -> dict[str, float]:
        return {name: time for name, time in measured.microseconds.items() if name not in self.dropped}

    def save(self, build: Path) -> None:
        write_atomic(build / TUNE_FOLDER / f"{self.family}.json", msgspec.json.encode(self))


def read_results(build: Path) -> list[Results]:
    """A damaged file is passed over: its shapes are timed again."""
    found = []
    for path in sorted((build / TUNE_FOLDER).glob("*.json")):
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=Results))
        except msgspec.DecodeError:
            continue
    return found
