"""Running nvcc's host preprocessor and front end once for all the units of a build that include the same headers.

cudafe++ rewrites CUDA into C++, so its output for the headers is the same in every unit, and it leaves plain host code
as it is. Code that names no macro needs no preprocessor either.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelkiln.compilers.nvcc.listing import Action
from kernelkiln.model.assignment import PLAIN_TAIL_MARK, Assignment
from kernelkiln.sharing.fusing.declarations import MEMORY_SPACES, Declaration, Form
from kernelkiln.sharing.fusing.headers import Headers
from kernelkiln.sharing.preprocess import Preprocessor, Text, as_latin_1, read_bytes_as_text
from kernelkiln.sharing.programs import Programs

_ID_SLOT = "\0module id\0"
_FILE_SLOT = "\0source file\0"
_CUDA_SYNTAX = re.compile(
    r"<<<|__attribute__\s*\(\((?!visibility)|\b__(?!attribute__)|\[\s*[=&]?[\w\s,&]*\]\s*[({]"
    r"|\b(?:threadIdx|blockIdx|blockDim|gridDim|warpSize)\b"
)
# `-dM` leaves out the macros that the preprocessor computes, such as __LINE__.
_NEEDS_PREPROCESSOR = re.compile(r"\b(?:__(?!attribute__)|_Pragma)|#(?!line )|/[/*]|\\")
_PER_UNIT_FLAGS = ("--orig_src_file_name", "--gen_c_file_name", "--stub_file_name", "--module_id_file_name")


class _Origin(NamedTuple):
    """The files that the shared text was made from, the file system's time just before, and the macros it defined."""

    inputs: list[str]
    began_ns: int
    macros: list[str]


def _is_on_device(declaration: Declaration) -> bool:
    words = declaration.attributes if declaration.form is Form.FUNCTION else declaration.mentions
    return not words.isdisjoint({*MEMORY_SPACES, "global"}) and "host" not in declaration.attributes


def is_plain_host_code(code: str, headers: Headers) -> bool:
    """Whether cudafe++ has nothing to rewrite or refuse: no CUDA syntax, and no name of a thing on the device."""
    _, named = headers.reached(set(re.findall(r"\w+", code)), lambda declaration: declaration.form is not Form.FUNCTION)
    return not _CUDA_SYNTAX.search(code) and not any(map(_is_on_device, named))


def _words(code: str) -> list[str]:
    """What is left of code when cudafe++ has set its own spaces, parentheses and qualifiers."""
    code = (
        re.sub(r"^\s*#.*", "", code, flags=re.MULTILINE).replace("(void)", "()").replace("__attribute__", "__attribute")
    )
    return sorted(re.findall(r"\w+|[^\s():]", code))


class SharedFrontEnd:
    """One unit's use of what the units of a build share. Each shared file is made by the first that needs it."""

    def __init__(self, preprocessor: Action, front_end: Action, assignment: Assignment, programs: Programs) -> None:
        self._preprocessor, self._front_end = preprocessor, front_end
        self._assignment, self._programs = assignment, programs
        self._quoted_file = f'"{as_latin_1(assignment.unit_file)}"'
        own = {preprocessor.output, assignment.unit_file, *map(front_end.value_of, _PER_UNIT_FLAGS)}
        words = [os.uname().nodename, *(word for word in preprocessor.command + front_end.command if word not in own)]
        key = hashlib.sha256(os.fsencode("\0".join([*words, assignment.preamble]))).hexdigest()[:32]
        os.makedirs(assignment.shared_folder, exist_ok=True)
        self._path = os.path.join(assignment.shared_folder, key)
        self._tail = ""
        self._rewritten_path = ""
        self._ran_here = False

    @contextlib.contextmanager
    def _lock(self, path: str, wait: bool) -> Iterator[bool]:
        with open(f"{path}.lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield False
            else:
                yield True

    def _store(self, path: str, text: str) -> None:
        with open(f"{path}.partial", "w", encoding="latin-1", newline="") as stream:
            stream.write(text.replace(self._assignment.module_id, _ID_SLOT).replace(self._quoted_file, _FILE_SLOT))
        os.replace(f"{path}.partial", path)

    def _load(self, path: str) -> str:
        text = read_bytes_as_text(path)
        return text.replace(_ID_SLOT, self._assignment.module_id).replace(_FILE_SLOT, self._quoted_file)

    def text(self, preprocessor: Preprocessor) -> tuple[Text, int | None] | None:
        """The host pass's input, and when its headers were read if another unit read them. None for the long way."""
        with self._lock(self._path, wait=True):
            if not os.path.exists(self._path):
                os.utime(f"{self._path}.lock")
                began_ns = os.stat(f"{self._path}.lock").st_ctime_ns
                if own := preprocessor.short_way(self._preprocessor):
                    origin = _Origin(own.inputs, began_ns, preprocessor.macros(self._preprocessor))
                    self._store(self._path, f"{json.dumps(origin)}\n{own.shared}")
                return (own, None) if own else None
        line, _, shared = self._load(self._path).partition("\n")
        origin, bodies = _Origin(*json.loads(line)), [as_latin_1(s.text) + "\n" for s in self._assignment.sources]
        code = "".join(bodies)
        names_macro = _NEEDS_PREPROCESSOR.search(code) or not set(re.findall(r"\w+", code)).isdisjoint(origin.macros)
        if names_macro or not _unchanged_since(origin.inputs, origin.began_ns):
            own = preprocessor.short_way(self._preprocessor)
            return (own, None) if own else None
        return Text(shared, [body.replace("#line ", "# ") for body in bodies], origin.inputs), origin.began_ns

    def may_splice(self, text: Text, headers: Headers) -> bool:
        """Extended lambdas put types of their own into the output, for each use."""
        self._tail = "".join(text.bodies)
        shared = text.shared.replace(self._quoted_file, "").rpartition(PLAIN_TAIL_MARK)[0]
        self._rewritten_path = f"{self._path}-{hashlib.sha256(shared.encode('latin-1')).hexdigest()[:16]}"
        return "lambda" not in " ".join(self._front_end.command[:-1]) and is_plain_host_code(self._tail, headers)

    def _spliced(self, head: str) -> str:
        stub = as_latin_1(self._front_end.value_of("--stub_file_name"))
        return (
            f'{head}{PLAIN_TAIL_MARK}\n{self._tail}\n# 1 "{stub}"\n'
            f'#define _NV_ANON_NAMESPACE _GLOBAL__N_{self._assignment.module_id}\n#include "{stub}"\n'
            "#undef _NV_ANON_NAMESPACE\n"
        )

    def produce(self, wait: bool) -> None:
        """Run cudafe++, unless another worker has, or is at it and `wait` is false.

        Its output is shared only if splicing this unit's own code gives what it gave.
        """
        with self._lock(self._rewritten_path, wait) as held:
            if not held or os.path.exists(self._rewritten_path):
                return
            self._programs.run(self._front_end.command)
            self._ran_here = True
            real = read_bytes_as_text(self._front_end.output)
            head, found, _ = real.rpartition(PLAIN_TAIL_MARK.rstrip(";"))
            agrees = found and _words(real[len(head) :]) == _words(self._spliced(""))
            self._store(self._rewritten_path, head if agrees else "")

    def finish(self) -> bool:
        """See that the front end's output is there. True if it is spliced, and false if cudafe++ wrote it."""
        self.produce(wait=True)
        if self._ran_here:
            return False
        head = self._load(self._rewritten_path)
        if not head:
            self._programs.run(self._front_end.command)
            return False
        with open(self._front_end.output, "w", encoding="latin-1", newline="") as stream:
            stream.write(self._spliced(head))
        return True


def _unchanged_since(paths: list[str], began_ns: int) -> bool:
    try:
        times = [os.stat(path).st_ctime_ns for path in paths]
    except OSError:
        return False
    return all(time + 10**9 * (time % 10**9 == 0) < began_ns for time in times)
