"""A file whose compiler runs its steps itself."""

import os
from pathlib import Path

from kernelkiln.cache.naming import named_by_whole_compile
from kernelkiln.compilers.gcc.depfile import parse_depfile
from kernelkiln.compilers.nvcc.depfile import headers_in_rule, listed_headers
from kernelkiln.compilers.nvcc.flags import tool_word
from kernelkiln.model.assignment import Assignment, Way, member_object
from kernelkiln.model.task import Files, Graph, Load, Product, StepFailed, Task, TaskContext
from kernelkiln.sharing.reuse.step_cache import StepCache


def whole_graph(assignment: Assignment, cache: StepCache) -> Graph:
    product, source = Product(has_compiled=True), assignment.sources[0]
    output = member_object(assignment.scratch, 0)
    depfile, kind = f"{assignment.scratch}/unit.d", assignment.depfile_flag
    # For a depfile of its own, nvcc would run a pass that the build's command does not have.
    listing = [kind, "-MF", depfile] if kind else ["-Xcompiler", f"-MD,-MF,{tool_word(depfile)}"]

    def read_depfile(context: TaskContext) -> None:
        rule = os.fsdecode(Path(depfile).read_bytes())
        listed = parse_depfile(rule)
        context.observed.check_against((path for path in listed if not assignment.owns(path)), assignment.cwd)
        if assignment.way is Way.HOST:
            product.headers[0] = listed_headers(listed)
        elif assignment.stand_in and kind:
            product.headers[0] = headers_in_rule(rule, has_system_headers=kind == "-MD")

    def compile_whole(context: TaskContext) -> str:
        files = [assignment.phase, source.path, "-o", output, *listing]
        command = [*assignment.launcher, *assignment.command, *files]
        try:
            said = context.run_anywhere(command, Files(source.path, [output, depfile]))
        except StepFailed:
            # A compiler writes its depfile unless the preprocessor has failed.
            if os.path.exists(depfile):
                read_depfile(context)
            raise
        read_depfile(context)
        product.inputs.append(named_by_whole_compile(cache.states, cache.use, context.observed))
        # nvcc has derived the module id from the source's path.
        product.module_root = source.root if assignment.phase == "-c" else ""
        if assignment.way is Way.HOST and len(os.listdir(os.path.dirname(output))) > 1:
            raise StepFailed(1, "it writes another file beside its object\n")
        return said

    environ = assignment.steps.environ or {}
    return Graph([Task(environ=environ, perform=compile_whole, load=Load.WHOLE, member=0)], [product])
