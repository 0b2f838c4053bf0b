"""Running nvcc's host preprocessor and front end once for all the units of a build that include the same headers.

cudafe++ rewrites CUDA into C++ and instantiates nothing, so its output for the headers is the same in every unit, and
it leaves plain launchers as they are. Launchers that name no macro need no preprocessor either.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelkiln.execute.worker.depfile import read_inputs
from kernelkiln.execute.worker.dryrun import Steps, value_of
from kernelkiln.execute.worker.order import Order
from kernelkiln.execute.worker.shell import Programs

_ID_SLOT = b"\0module id\0"
_FILE_SLOT = b"\0source file\0"
_CUDA_SYNTAX = re.compile(rb"<<<|__attribute__\s*\(\((?!visibility)|__nv_|\[\s*[=&]?\s*\]\s*[({]")
# `-dM` leaves out the macros that the preprocessor computes, such as __LINE__.
_MAY_EXPAND = re.compile(rb"\b(?:__(?!attribute__)|_Pragma)|#(?!line )")
_PER_UNIT_FLAGS = ("--orig_src_file_name", "--gen_c_file_name", "--stub_file_name", "--module_id_file_name")


class _Origin(NamedTuple):
    """The files that the shared part was made from, the file system's time just before, and the macros it defined."""

    inputs: list[str]
    began_ns: int
    macros: list[str]

    def is_current(self) -> bool:
        try:
            times = [os.stat(path).st_ctime_ns for path in self.inputs]
        except OSError:
            return False
        return all(time + 10**9 * (time % 10**9 == 0) < self.began_ns for time in times)


def _read(path: str) -> bytes:
    with open(path, "rb") as stream:
        return stream.read()


class SharedFrontEnd:
    def __init__(self, steps: Steps, order: Order, programs: Programs) -> None:
        self._preprocessor, self._command, self._programs = steps.host_preprocess, steps.host_front_end, programs
        self._mark, self._module_id = order.mark.encode(), order.module_id.encode()
        self._file, self._depfile = value_of(self._command, _PER_UNIT_FLAGS[0]), value_of(self._preprocessor, "-MF")
        self._quoted_file = b'"' + os.fsencode(self._file) + b'"'
        head, found, self._tail = _read(self._file).rpartition(self._mark)
        # Extended lambdas put types of their own into the output, for each use.
        self.applies = (
            bool(found) and not _CUDA_SYNTAX.search(self._tail) and "lambda" not in " ".join(self._command[:-1])
        )
        own = {self._command[-1], self._depfile, *(value_of(self._command, flag) for flag in _PER_UNIT_FLAGS)}
        words = [os.uname().nodename, *(word for word in self._preprocessor + self._command if word not in own)]
        os.makedirs(order.shared, exist_ok=True)
        self._path = os.path.join(order.shared, hashlib.sha256(os.fsencode("\0".join(words)) + head).hexdigest()[:32])
        self._preprocessed_tail: bytes | None = None

    @contextlib.contextmanager
    def _lock(self, wait: bool) -> Iterator[bool]:
        with open(self._path + ".lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield False
            else:
                yield True

    def _preprocess(self) -> bytes:
        """This unit's launchers, with their macros expanded."""
        if self._preprocessed_tail is None:
            self._programs.run(self._preprocessor)
            self._preprocessed_tail = _read(self._command[-1]).rpartition(self._mark)[2]
        return self._preprocessed_tail

    def produce(self, wait: bool) -> None:
        """Make the shared part, unless another worker has, or is at it and `wait` is false."""
        with self._lock(wait) as held:
            if not held or os.path.exists(self._path):
                return
            os.utime(self._path + ".lock")
            began_ns = os.stat(self._path + ".lock").st_ctime_ns
            if _CUDA_SYNTAX.search(self._preprocess()):
                return
            inputs = [path for path in read_inputs([self._depfile]) if path != self._file and not path.startswith("<")]
            self._programs.output_of([*self._preprocessor[:-1], self._path + ".macros", "-dM"])
            macros = re.findall(r"^#define (\w+)", _read(self._path + ".macros").decode("latin-1"), re.MULTILINE)
            self._programs.run(self._command)
            head, found, _ = _read(value_of(self._command, "--gen_c_file_name")).rpartition(self._mark.rstrip(b";"))
            if found:
                with open(self._path + ".partial", "wb") as stream:
                    stream.write(json.dumps(_Origin(inputs, began_ns, macros)).encode() + b"\n")
                    stream.write(head.replace(self._module_id, _ID_SLOT).replace(self._quoted_file, _FILE_SLOT))
                os.replace(self._path + ".partial", self._path)

    def splice(self) -> list[str] | None:
        """Write what cudafe++ would have, and return the files behind it. None if the shared part will not do."""
        if not os.path.exists(self._path):
            return None
        line, _, head = _read(self._path).partition(b"\n")
        origin, tail = _Origin(*json.loads(line)), self._tail
        if _MAY_EXPAND.search(tail) or set(re.findall(r"\w+", tail.decode("latin-1"))).intersection(origin.macros):
            tail = self._preprocess()
        if _CUDA_SYNTAX.search(tail) or not origin.is_current():
            return None
        head = head.replace(_ID_SLOT, self._module_id).replace(_FILE_SLOT, self._quoted_file)
        stub = os.fsencode(value_of(self._command, "--stub_file_name"))
        ending = b'\n# 1 "%s"\n#define _NV_ANON_NAMESPACE _GLOBAL__N_%s\n#include "%s"\n#undef _NV_ANON_NAMESPACE\n'
        with open(value_of(self._command, "--gen_c_file_name"), "wb") as stream:
            stream.write(head + self._mark + tail + ending % (stub, self._module_id, stub))
        return origin.inputs
