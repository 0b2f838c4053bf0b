"""The keys of nvcc's steps: a step's own flags, and what it can tell of its input."""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.assignment import Assignment
from kernelkiln.sharing.folders import NamedFolders, as_latin_1
from kernelkiln.sharing.reuse.shelf import Shelf
from kernelkiln.sharing.reuse.texts import TextDigest
from kernelkiln.sharing.steps import Steps

FATBIN_INCLUDE = re.compile(rb'#include "[^"\n]*\.fatbin\.c"')
_LINE_MARKER = re.compile(rb'^# \d+ "[^\n]*\n', re.MULTILINE)
_NAMES_A_FILE = ("--orig_src_file_name", "--orig_src_path_name", "--include_file_name", "--stub_file_name")


def text_key(text: TextDigest, assignment: Assignment) -> object:
    """clang names a lambda by its file and line, so with it they always count."""
    if assignment.shelving.heeds_positions:
        return text.exact, NamedFolders(assignment).without_fleeting(as_latin_1(os.getcwd()))
    return text.exact if text.asks_where or not assignment.steps.host_is_gcc else text.loose


class StepKeys:
    """One translation unit's. No key covers its module id, since another can be put into any result."""

    def __init__(self, steps: Steps, shelf: Shelf, source_name: str) -> None:
        self._steps, self._shelf, self._source_name = steps, shelf, source_name
        self._folders = NamedFolders(steps.assignment)
        self.module_id = b""
        self._texts: dict[str, TextDigest] = {}

    def note_text(self, path: str, text: TextDigest) -> None:
        self._texts[path] = text

    @property
    def texts(self) -> Sequence[TextDigest]:
        return list(self._texts.values())

    def text_of(self, front_end: Step) -> TextDigest:
        return next(self._texts[word] for word in front_end.command if word in self._texts)

    def _flags(self, command: Sequence[str]) -> list[str]:
        scratch, pairs = f"{self._steps.assignment.scratch}/", itertools.pairwise(command)
        words = (word for before, word in pairs if before not in _NAMES_A_FILE and not word.startswith(scratch))
        return [self._folders.without_any(as_latin_1(word)) for word in words]

    def _nameless_digest(self, data: bytes) -> str:
        return hashlib.sha256(data.replace(self.module_id, b"\0")).hexdigest()

    def stub_digest(self, stub: bytes) -> str:
        return self._nameless_digest(_LINE_MARKER.sub(b"", FATBIN_INCLUDE.sub(b"", stub)))

    def _front_end(self, step: Step) -> object:
        return self._flags(step.command), text_key(self.text_of(step), self._steps.assignment)

    def device(self, cicc: Step) -> str:
        return self._shelf.key("cicc", self._front_end(cicc))

    def assembler(self, ptxas: Step, ptx: bytes) -> str:
        return self._shelf.key("ptxas", self._flags(ptxas.command), self._nameless_digest(ptx))

    def _host(self, *more: str) -> str:
        """nvcc tells the host compiler the architectures, which matters only if the code still names their macros."""
        front_end = self._steps.listing.host_front_end
        text, flags = self.text_of(front_end), self._flags(self._steps.host_command())
        flags = [word for word in flags if text.names_arch_macro or not word.startswith("-D__CUDA_ARCH")]
        return self._shelf.key(self._front_end(front_end), text.listing_names, flags, self._source_name, more)

    def host(self, stub_digest: str) -> str:
        """For cudafe++ and the host compile together."""
        return self._host("host", stub_digest)

    def cut(self) -> str:
        """For all that a member was given of a fused unit."""
        return self._host("cut")
