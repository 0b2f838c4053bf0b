"""Files that are compiled in place of another tool's gcc or clang: C and C++, and clang's CUDA and HIP."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from kernelkiln.compilers.gcc.depfile import parse_depfile
from kernelkiln.compilers.gcc.flags import FOLDER_FLAGS, parse_host
from kernelkiln.compilers.gcc.unit_ids import ASKING_FLAGS, flags_for_same_id
from kernelkiln.compilers.nvcc.depfile import USER, headers_in
from kernelkiln.model.action import Action, Graph, Load, Product, StepFailed, Turn
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.sharing.alone import note_whole_compile
from kernelkiln.sharing.folders import NamedFolders, as_latin_1
from kernelkiln.sharing.preprocess import places_named_in, read_bytes_as_text, without_line_markers
from kernelkiln.sharing.reuse.keys import text_key
from kernelkiln.sharing.reuse.shelf import Kept, Shelf, TwinLock
from kernelkiln.sharing.reuse.texts import TextDigest

_FOR_THE_TEXT = ("-D", "-U", *FOLDER_FLAGS)
# A comment that moves no later token of its line.
_CLOSING_COMMENT = re.compile(rb'//[^\n"*]*(?=\n)')


def _depfile_flags(assignment: Assignment) -> list[str]:
    return ["-MD" if assignment.steps.lists_system_headers else "-MMD", "-MF", f"{assignment.scratch}/unit.d"]


def _note_depfile(product: Product, assignment: Assignment) -> None:
    listed = parse_depfile(os.fsdecode(Path(assignment.scratch, "unit.d").read_bytes()))
    product.inputs.update(listed)
    product.headers[0] = [f"{USER} {path}" for path in listed]


class _HostFile:
    """The object is made from the source, so that the messages are the compiler's own. The text only gives its key."""

    def __init__(self, assignment: Assignment, shelf: Shelf) -> None:
        self._assignment, self._source, self._shelf = assignment, assignment.sources[0].path, shelf
        self._output, self._folders = member_object(assignment.scratch, 0), NamedFolders(assignment)
        self._began_ns, self._twins = os.stat(assignment.scratch).st_ctime_ns, TwinLock(shelf)
        self._key = self._exact_text = ""
        self._kept: Kept | None = None
        self.product = Product()

    def _columns(self, headers: list[str]) -> str:
        """The text keeps no columns. Debug information has them, and clang's has a checksum of each file too."""
        has_checksums = self._shelf.shelving.heeds_positions and not self._assignment.steps.host_is_gcc
        found = hashlib.sha256()
        for path in dict.fromkeys([self._source, *(line[2:] for line in headers if line[0] == USER)]):
            with contextlib.suppress(OSError):
                contents = Path(path).read_bytes()
                found.update(contents if has_checksums else _CLOSING_COMMENT.sub(b"", contents).rstrip())
        return found.hexdigest()

    def _name_the_step(self, text: str, headers: list[str], said: str) -> None:
        digest, is_gcc = TextDigest(self._folders).plus(text), self._assignment.steps.host_is_gcc
        has_columns = self._shelf.shelving.heeds_positions or not is_gcc or digest.asks_where
        flags = [flag.words for flag in parse_host(self._assignment.command[1:]) if flag.name not in _FOR_THE_TEXT]
        if not digest.reads_files:
            self._exact_text = digest.exact
            self._key = self._shelf.key(
                [self._folders.without_any(as_latin_1(" ".join(words))) for words in flags],
                text_key(digest, self._assignment),
                digest.listing_names,
                os.path.basename(self._source),
                self._folders.without_fleeting(as_latin_1(said)),
                has_columns and self._columns(headers),
            )

    def _preprocess(self, turn: Turn) -> str:
        assignment, text_file = self._assignment, f"{self._assignment.scratch}/unit.ii"
        own_flag = "-fpch-preprocess" if assignment.steps.host_is_gcc else "-Qunused-arguments"
        said = turn.run(
            [*assignment.command, "-E", own_flag, self._source, "-o", text_file, *_depfile_flags(assignment)]
        )
        text = read_bytes_as_text(text_file)
        if "#pragma GCC pch_preprocess" in text:
            raise StepFailed(1, "it uses a precompiled header\n")
        headers = headers_in(text)
        _note_depfile(self.product, assignment)
        self.product.inputs.update(line[2:] for line in headers if not assignment.steps.lists_system_headers)
        self.product.named_places = places_named_in(text, without_line_markers(text), assignment)
        if self._shelf.is_open:
            self._name_the_step(text, headers, said)
        return ""

    def _look(self, turn: Turn) -> str:
        if self._key:
            self._twins.take(self._key, turn)
            kept = self._shelf.get(self._key)
            # Messages name lines, so they are those of one exact text.
            self._kept = kept if kept and (not kept.notes["said"] or kept.notes["text"] == self._exact_text) else None
        return ""

    def _has_read_the_same(self) -> bool:
        """The compiler has read the files again, and so may have seen another text."""
        return all(os.path.exists(path) and os.stat(path).st_ctime_ns < self._began_ns for path in self.product.inputs)

    def _compile(self, turn: Turn) -> str:
        product, output = self.product, Path(self._output)
        if self._kept:
            output.write_bytes(self._kept.files["object"])
            product.reused_steps, product.named_places = 1, set(self._kept.notes["places"])
            return os.fsdecode(self._folders.respelled(self._kept.notes["said"]).encode("latin-1"))
        said = turn.run([*self._assignment.command, "-c", self._source, "-o", self._output])
        made, product.has_compiled = output.read_bytes(), True
        product.named_places |= self._folders.named_in(made.decode("latin-1"))
        if self._key and self._has_read_the_same():
            portable, places = self._folders.without_fleeting(as_latin_1(said)), sorted(product.named_places)
            self._shelf.put(self._key, {"object": made}, said=portable, text=self._exact_text, places=places)
        return said

    def actions(self) -> list[Action]:
        environ = self._assignment.steps.environ or {}
        return [
            Action(outputs=["text"], load=Load.PREPROCESSOR, member=0, perform=self._preprocess),
            Action(inputs=["text"], outputs=["kept"], load=Load.LOOK, member=0, perform=self._look),
            Action(environ=environ, inputs=["kept"], load=Load.WHOLE, member=0, perform=self._compile),
        ]


def host_graph(assignment: Assignment, shelf: Shelf) -> Graph:
    file = _HostFile(assignment, shelf)
    return Graph(file.actions(), [file.product])


def offloading_graph(assignment: Assignment) -> Graph:
    """clang runs a pass for the host and one for each GPU. Its depfile is one pass's, so each lists its headers too."""
    product, source, log = Product(), assignment.sources[0], f"{assignment.scratch}/headers"

    def compile_whole(turn: Turn) -> str:
        unit_id = flags_for_same_id(source.path, turn.run([*source.asked_as, *ASKING_FLAGS]))
        Path(log).write_bytes(b"")
        files = ["-c", source.path, "-o", member_object(assignment.scratch, 0), *_depfile_flags(assignment)]
        said = turn.run([*assignment.command, *unit_id, *files])
        product.inputs.update(os.fsdecode(Path(log).read_bytes()).splitlines())
        return said

    def list_headers(turn: Turn) -> str:
        """A pass that lists its headers puts the system's into its depfile too."""
        if not assignment.steps.lists_system_headers:
            only_host = ["--cuda-host-only", "-Qunused-arguments", "-w", "-MM", "-MF", f"{assignment.scratch}/unit.d"]
            turn.run([*assignment.command, *only_host, source.path])
        _note_depfile(product, assignment)
        note_whole_compile(product, assignment)
        return ""

    environ = {"CC_PRINT_HEADERS": "1", "CC_PRINT_HEADERS_FILE": log}
    whole = Action(environ=environ, outputs=[log], load=Load.WHOLE, member=0, perform=compile_whole)
    return Graph([whole, Action(inputs=[log], member=0, perform=list_headers)], [product])
