"""Running nvcc's host front end once for all the units that include the same headers.

cudafe++ rewrites CUDA into C++ and instantiates nothing, so its output for the headers is the same in every unit, and
it leaves plain launchers as they are. The shared part is found by the hash of its preprocessed text.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from kernelkiln.execute.worker.dryrun import value_of
from kernelkiln.execute.worker.shell import Programs

_ID_SLOT = b"\0module id\0"
_FILE_SLOT = b"\0source file\0"
_CUDA_SYNTAX = re.compile(rb"<<<|__attribute__\s*\(\((?!visibility)|__nv_|\[\s*[=&]?\s*\]\s*[({]")
_PER_UNIT_FLAGS = ("--orig_src_file_name", "--orig_src_path_name", "--gen_c_file_name", "--stub_file_name")


def _read(path: str) -> bytes:
    with open(path, "rb") as stream:
        return stream.read()


class SharedFrontEnd:
    def __init__(self, command: list[str], folder: str, mark: str, module_id: str) -> None:
        self._command, self._mark, self._module_id = command, mark.encode(), module_id.encode()
        self._source = b'"' + os.fsencode(value_of(command, "--orig_src_file_name")) + b'"'
        head, found, self._tail = _read(command[-1]).rpartition(self._mark)
        # Extended lambdas put types of their own into the output, for each use.
        self.applies = bool(found) and not _CUDA_SYNTAX.search(self._tail) and "lambda" not in " ".join(command[:-1])
        own = {value_of(command, flag) for flag in (*_PER_UNIT_FLAGS, "--module_id_file_name")}
        flags = "\0".join(word for word in command[:-1] if word not in own)
        key = hashlib.sha256(os.fsencode(flags) + head.replace(self._source, _FILE_SLOT)).hexdigest()[:32]
        os.makedirs(folder, exist_ok=True)
        self._path = os.path.join(folder, key)

    @contextlib.contextmanager
    def _lock(self, wait: bool) -> Iterator[BinaryIO | None]:
        with open(self._path + ".lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield None
            else:
                yield lock

    def produce(self, programs: Programs, wait: bool) -> None:
        """Make the shared part, unless another worker has, or is at it and `wait` is false."""
        with self._lock(wait) as held:
            if held is None or os.path.exists(self._path):
                return
            programs.run(self._command)
            head, found, _ = _read(value_of(self._command, "--gen_c_file_name")).rpartition(self._mark.rstrip(b";"))
            if found:
                with open(self._path + ".partial", "wb") as stream:
                    stream.write(head.replace(self._module_id, _ID_SLOT).replace(self._source, _FILE_SLOT))
                os.replace(self._path + ".partial", self._path)

    def splice(self) -> None:
        """Write what cudafe++ would have: the shared part, this unit's launchers, and the include of its stubs."""
        if not os.path.exists(self._path):
            return
        head = _read(self._path).replace(_ID_SLOT, self._module_id).replace(_FILE_SLOT, self._source)
        stub = os.fsencode(value_of(self._command, "--stub_file_name"))
        ending = b'\n# 1 "%s"\n#define _NV_ANON_NAMESPACE _GLOBAL__N_%s\n#include "%s"\n#undef _NV_ANON_NAMESPACE\n'
        with open(value_of(self._command, "--gen_c_file_name"), "wb") as stream:
            stream.write(head + self._mark + self._tail + ending % (stub, self._module_id, stub))
