"""A C++ file, compiled in place of another tool's g++."""

import os

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.model.action import Action, Graph, Load, Product, StepFailed, Turn
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.sharing.preprocess import names_a_folder, read_bytes_as_text, without_line_markers
from kernelkiln.sharing.twins import Twins


class _HostFile:
    """The object is made from the source, so that the messages are g++'s own. The text only names it among twins."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._source = assignment, assignment.sources[0].path
        self._output, self._text = member_object(assignment.scratch, 0), f"{assignment.scratch}/unit.ii"
        self._twins = Twins(assignment.steps.twin_folder, self._output)
        self._began_ns, self._preprocessor_messages = os.stat(assignment.scratch).st_ctime_ns, ""
        self.product = Product(when_made=self._leave_for_twins)

    def _preprocess(self, turn: Turn) -> str:
        depfile = f"{self._text}.d"
        files = ["-E", "-fpch-preprocess", self._source, "-o", self._text, "-MD", "-MF", depfile]
        self._preprocessor_messages = turn.run([*self._assignment.command, *files])
        text = read_bytes_as_text(self._text)
        if "#pragma GCC pch_preprocess" in text:
            raise StepFailed(1, "it uses a precompiled header\n")
        self.product.inputs.update(read_inputs([depfile]))
        self.product.headers[0] = headers_in(text)
        self.product.names_folder = names_a_folder(without_line_markers(text), self._assignment.movable_folders)
        return ""

    def _leave_for_twins(self, messages: str) -> None:
        """The compiler has read the files again, and so may have seen another text."""
        paths = self.product.inputs
        self._twins.leave(messages, all(os.path.exists(p) and os.stat(p).st_ctime_ns < self._began_ns for p in paths))

    def actions(self) -> list[Action]:
        def look_for_twin(turn: Turn) -> str:
            return self._twins.look([self._text], self._preprocessor_messages, turn)

        command = [*self._assignment.command, "-c", self._source, "-o", self._output]
        environ = self._assignment.steps.environ or {}
        actions = [Action(outputs=["text"], load=Load.PREPROCESSOR, member=0, perform=self._preprocess)]
        if self._assignment.steps.twin_folder:
            actions.append(
                Action(inputs=["text"], outputs=["no twin"], load=Load.TWIN, member=0, perform=look_for_twin)
            )
        return [*actions, Action(command, environ, ["text", "no twin"], load=Load.WHOLE, member=0)]


def host_graph(assignment: Assignment) -> Graph:
    file = _HostFile(assignment)
    return Graph(file.actions(), [file.product])
