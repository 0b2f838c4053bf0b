"""nvcc's steps for one translation unit, taken from the shelf where it has them and put there where it has not.

A file's result is the PTX of each architecture, and a host object with an empty fatbin. What was cut from a fused unit
is one entry, and is used whole or not at all, so that its host code never meets PTX that was made without the cut.
"""

import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.action import Product, Turn, Work
from kernelkiln.sharing.folders import NamedFolders, as_latin_1
from kernelkiln.sharing.reuse.keys import FATBIN_INCLUDE, StepKeys
from kernelkiln.sharing.reuse.shelf import Kept, Shelf
from kernelkiln.sharing.steps import Steps

# `_SM_` in a string of the device code, which `__PRETTY_FUNCTION__` can put there.
_LISTING_NAME_AS_DATA = b"95, 83, 77, 95"


class _Found(NamedTuple):
    """The files that a step would write, by their paths, and what it would say."""

    files: Mapping[str, bytes]
    said: str


def _with_listing_names(code: bytes, old: Mapping[str, str], new: Mapping[str, str]) -> bytes:
    """In a mangled name, each stands behind its length."""
    changes = {name.encode(): new[library].encode() for library, name in old.items()}
    changes |= {b"%d%s" % (len(name), name): b"%d%s" % (len(other), other) for name, other in changes.items()}
    return re.sub(b"|".join(changes), lambda found: changes[found[0]], code)


class KeptSteps:
    """Its `keys` must have the texts and the module id before it can `look`. `said` has its steps' messages."""

    def __init__(self, steps: Steps, shelf: Shelf, product: Product, source_name: str = "") -> None:
        self._listing, self._shelf, self._product = steps.listing, shelf, product
        self._folders, self.keys = NamedFolders(steps.assignment), StepKeys(steps, shelf, source_name)
        self._devices = [chain[0] for chain in self._listing.devices]
        self._has_host_part = steps.may_patch_object and bool(source_name)
        self._found: dict[str, _Found] = {}
        self._stubs: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self.said: dict[str, str] = {}

    @property
    def _is_open(self) -> bool:
        return self._shelf.is_open and not any(text.reads_files for text in self.keys.texts)

    def _renamed(self, kept: Kept, name: str) -> bytes:
        return kept.files[name].replace(kept.notes["module"].encode(), self.keys.module_id)

    def _note(self, said: str, step: Step | None = None) -> list[str]:
        """Messages name lines, so they are those of one exact text."""
        return [self._folders.without_fleeting(as_latin_1(said)), self.keys.text_of(step).exact if step else ""]

    def _said(self, kept: Kept, note: list[str], step: Step | None = None) -> str | None:
        """None if the step must say it anew."""
        if note[0] and step and note[1] != self.keys.text_of(step).exact:
            return None
        said = self._folders.respelled(note[0]).replace(kept.notes["module"], self.keys.module_id.decode())
        return said.encode("latin-1").decode(errors="surrogateescape")

    def _put(self, key: str, files: Mapping[str, bytes], **notes: object) -> None:
        self._shelf.put(key, files, module=self.keys.module_id.decode(), **notes)

    def stub_of(self, cicc: Step) -> bytes:
        """As cicc wrote it. A fused unit asks before it changes the file."""
        with self._lock:
            if cicc.output not in self._stubs:
                self._stubs[cicc.output] = Path(cicc.value_of("--stub_file_name")).read_bytes()
            return self._stubs[cicc.output]

    def _look_for_device(self, cicc: Step) -> None:
        kept, names = self._shelf.get(self.keys.device(cicc)), self.keys.text_of(cicc).listing_names
        if kept is None or (said := self._said(kept, kept.notes["said"], cicc)) is None:
            return
        ptx, stub = self._renamed(kept, "ptx"), self._renamed(kept, "stub")
        if kept.notes["names"] != names:
            if _LISTING_NAME_AS_DATA in ptx:
                return
            ptx, stub = (_with_listing_names(code, kept.notes["names"], names) for code in (ptx, stub))
            said = _with_listing_names(said.encode(errors="replace"), kept.notes["names"], names).decode()
        stub = FATBIN_INCLUDE.sub(lambda _: f'#include "{cicc.value_of("--include_file_name")}"'.encode(), stub)
        self._stubs[cicc.output] = stub
        self._found[cicc.output] = _Found({cicc.output: ptx, cicc.value_of("--stub_file_name"): stub}, said)

    def _host_part(self, kept: Kept) -> dict[str, _Found]:
        """Empty if it will not do."""
        front_end, compile_step = self._listing.host_front_end, self._listing.host_compile
        first, second = (self._said(kept, note, front_end) for note in kept.notes["host_said"])
        if first is None or second is None:
            return {}
        made = _Found({compile_step.output: self._renamed(kept, "object")}, second)
        return {front_end.output: _Found({}, first), compile_step.output: made}

    def _host_key(self) -> str:
        return self.keys.host(self.keys.stub_digest(self.stub_of(self._devices[-1])))

    def _look_for_cut(self) -> None:
        """Its host code holds the last architecture's stub, so it will do for any list whose last has that stub."""
        kept = self._shelf.get(self.keys.cut())
        if kept is None or kept.notes["members"] > self._shelf.shelving.most_members:
            return
        passes, keys = kept.notes["passes"], list(map(self.keys.device, self._devices))
        if not passes.keys() >= set(keys) or passes[keys[-1]]["stub"] != kept.notes["stub"]:
            return
        found = self._host_part(kept)
        for cicc, key in zip(self._devices, keys, strict=True):
            said = self._said(kept, passes[key]["said"], cicc)
            if not found or said is None or passes[key]["names"] != self.keys.text_of(cicc).listing_names:
                return
            found[cicc.output] = _Found({cicc.output: self._renamed(kept, key)}, said)
        self._found, self._product.cut_from = found, kept.notes["members"]

    @property
    def first_keys(self) -> list[str]:
        """Those that `look` starts with."""
        keys = list(map(self.keys.device, self._devices)) if self._is_open else []
        return [*keys, self.keys.cut()] if keys and self._has_host_part else keys

    def look(self) -> None:
        """It may be called again, for what has been put there since."""
        if self.has_all or not self._is_open:
            return
        self._shelf.prefetch(self.first_keys)
        for cicc in filter(self.must_run, self._devices):
            self._look_for_device(cicc)
        if self._has_host_part:
            if not self.must_run(self._devices[-1]) and (kept := self._shelf.get(self._host_key())):
                self._found |= self._host_part(kept)
            if not self.has_all:
                self._look_for_cut()

    def must_run(self, step: Step) -> bool:
        return step.output not in self._found

    @property
    def has_all(self) -> bool:
        """Whether only ptxas and the fatbin are left."""
        return not any(map(self.must_run, self._listing.front_ends))

    def take(self, step: Step) -> str:
        """Write what was found of it, and return its messages."""
        found = self._found[step.output]
        for path, data in found.files.items():
            Path(path).write_bytes(data)
        self._product.reused_steps += 1
        self.said[step.output] = found.said
        return found.said

    def unless_kept(self, step: Step, work: Work) -> Work:
        """For a front end, or for the host compile with an empty fatbin."""

        def perform(turn: Turn) -> str:
            if not self.must_run(step):
                return self.take(step)
            said = self.said[step.output] = work(turn)
            self._product.has_compiled = True
            if step in self._devices and self._is_open and self._shelf.is_writable:
                files = {"ptx": Path(step.output).read_bytes(), "stub": self.stub_of(step)}
                names = self.keys.text_of(step).listing_names
                self._put(self.keys.device(step), files, said=self._note(said, step), names=names)
            return said

        return perform

    def assembler(self, ptxas: Step, ptx: str, work: Work) -> Work:
        def perform(turn: Turn) -> str:
            if not self._shelf.is_open:
                return work(turn)
            key = self.keys.assembler(ptxas, Path(ptx).read_bytes())
            if kept := self._shelf.get(key):
                if not ptxas.is_check:
                    Path(ptxas.output).write_bytes(self._renamed(kept, "cubin"))
                self._product.reused_steps += 1
                return self._said(kept, kept.notes["said"]) or ""
            said = work(turn)
            self._put(key, {} if ptxas.is_check else {"cubin": Path(ptxas.output).read_bytes()}, said=self._note(said))
            return said

        return perform

    @property
    def _keeps_host_part(self) -> bool:
        is_new = self.must_run(self._listing.host_compile)
        return is_new and self._shelf.is_writable and self._has_host_part and self._is_open

    def _host_notes(self) -> list[list[str]]:
        front_end = self._listing.host_front_end
        return [self._note(self.said[step.output], front_end) for step in (front_end, self._listing.host_compile)]

    def keep_host_part(self, host_object: bytes) -> None:
        if self._keeps_host_part:
            self._put(self._host_key(), {"object": host_object}, host_said=self._host_notes())

    def keep_cut(self, host_object: bytes, stubs: list[str], members: int) -> None:
        """`stubs` are digests of the unit's, one for each architecture. `said` must have this member's messages."""
        if self._keeps_host_part:
            files, passes = {"object": host_object}, {}
            for cicc, stub in zip(self._devices, stubs, strict=True):
                key, names = self.keys.device(cicc), self.keys.text_of(cicc).listing_names
                files[key] = Path(cicc.output).read_bytes()
                passes[key] = {"stub": stub, "names": names, "said": self._note(self.said[cicc.output], cicc)}
            notes = {"passes": passes, "stub": stubs[-1], "members": members, "host_said": self._host_notes()}
            self._put(self.keys.cut(), files, **notes)
