"""An action, which is what tools are given, and its result. Both are plain data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelkiln.base.files import digest

Inputs = Mapping[str, str]
"""The state of each thing that a result depends on, by its name. See `cache/inputs.py`."""


class Action(NamedTuple):
    """Commands that run one after another, with every path in its portable form.

    `inputs` has the digest of each file that is known beforehand. What else the commands read is observed while they
    run. `platform` identifies the compilers and the machine.
    """

    commands: Sequence[Sequence[str]]
    inputs: Inputs
    outputs: Sequence[str]
    environ: Mapping[str, str] = {}
    platform: Mapping[str, str] = {}

    @property
    def digest(self) -> str:
        tables = (sorted(table.items()) for table in (self.inputs, self.environ, self.platform))
        return digest(list(map(list, self.commands)), list(self.outputs), *tables)


class Result(NamedTuple):
    """The blob of each output, what the commands printed, and `notes` for whoever uses the result."""

    outputs: Mapping[str, str]
    messages: str
    notes: Mapping[str, Any]


class Candidate(NamedTuple):
    """One line of a manifest: the keys of a blob of inputs, and of a result."""

    inputs: str
    result: str


class Hit(NamedTuple):
    """A result in the cache, of the action with that digest."""

    action: str
    candidate: Candidate
    inputs: Inputs
    result: Result
