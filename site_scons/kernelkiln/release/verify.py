"""Comparing a build's objects with what plain nvcc makes of each member alone."""

import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelkiln.base.errors import ToolFailed
from kernelkiln.base.files import write_atomic
from kernelkiln.base.tools import run_tool
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.plan import Ready
from kernelkiln.sharing.cuttable import cut_flags
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.comparison import Comparison, compare


class Verifier:
    """Compiles members with plain nvcc, and compares them with their objects."""

    def __init__(self, workspace: Workspace, tool: Cuobjdump) -> None:
        self._workspace, self._tool = workspace, tool

    def _compile_plainly(self, ready: Ready, output: Path) -> None:
        """The same flags, those that the cut gave the host compiler too, and none of our steps."""
        workspace, item = self._workspace, ready.item
        source, more = item.source, workspace.prefix_maps
        if not source:
            write_atomic(workspace.folders.generated_source(item), item.generated_file)
            source = workspace.argument(workspace.folders.generated_source(item))
        if item.recipe.kind.is_cuda:
            more += cut_flags(workspace.host.gcc) if ready.stored.receipt.unit else []
            more = [f'-Xcompiler="{flag}"' for flag in more if not re.search(r'[",$`\\]', flag)]
        rest = [*more, "-c", os.path.join(".", source) if source[0] in "-@" else source, "-o", str(output)]
        result = run_tool([*item.recipe.command, *rest], workspace.environ, workspace.root)
        if result.returncode and item.recipe.fallback:
            result = run_tool([*item.recipe.fallback, *rest], workspace.environ, workspace.root)
        if result.returncode:
            raise ToolFailed(f"{item.name} does not compile alone", result.stdout)

    def _compare_one(self, ready: Ready) -> Comparison:
        item = ready.item
        with tempfile.TemporaryDirectory() as folder:
            self._compile_plainly(ready, plain := Path(folder, "plain.o"))
            label = f"{item.name} ({item.source})" if item.source else item.node
            return compare(label, plain, ready.stored.object, self._tool, with_host_code=True)

    def compare(self, objects: Sequence[Ready], at_once: int) -> Comparison:
        result = Comparison()
        with ThreadPoolExecutor(at_once) as threads:
            for each in threads.map(self._compare_one, objects):
                result.add(each)
        return result
