"""What `run` costs a small tree: its first build, a build from the cache, and a build that ends in an error."""

from __future__ import annotations

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Measurement, measure
from kernelkiln.report.plan import table

RUN = (str(Path(sys.executable).with_name("kernelkiln")), "run")


def _range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


class _Tree:
    """Every build gets a new copy of the tree, at the same path."""

    def __init__(self, options: argparse.Namespace, command: Sequence[str], work: Path) -> None:
        self._options, self._command, self._copy, self._state = options, command, work / "tree", work / "state"

    def forget(self) -> None:
        """Empty the cache, and all that was learned."""
        shutil.rmtree(self._state, ignore_errors=True)

    def build(self, is_ours: bool) -> Measurement:
        shutil.rmtree(self._copy, ignore_errors=True)
        shutil.copytree(self._options.tree, self._copy, symlinks=True)
        variables = [f"cache={self._state / 'cache'}", f"build={self._state / 'build'}", *self._options.variables]
        start = [*RUN, *variables, "--"] if is_ours else []
        result = measure([*start, *self._command], self._copy / self._options.inside)
        if self._options.fails and not result.status:
            sys.exit("the build was to fail, and did not")
        return result if self._options.fails else result.checked()


def main(options: argparse.Namespace, command: Sequence[str]) -> None:
    """The two contenders take turns at going first."""
    if not options.tree or not command:
        sys.exit("name the tree with --tree, and its command after --")
    results: dict[str, list[Measurement]] = {"plain": [], "first build": [], "from the cache": []}
    with tempfile.TemporaryDirectory(dir=options.keep) as folder:
        tree = _Tree(options, command, Path(folder))
        measure([*RUN, "--", "true"], Path(folder)).checked()
        for number in range(options.rounds):
            tree.forget()
            for is_ours in (False, True) if number % 2 else (True, False):
                results["first build" if is_ours else "plain"].append(tree.build(is_ours))
            results["from the cache"].append(tree.build(is_ours=True))
    print(*(line for line in results["first build"][-1].output.splitlines() if "kernelkiln: " in line), sep="\n")
    rows = [
        (name, _range([each.seconds for each in found]), _range([each.cpu_seconds for each in found]))
        for name, found in results.items()
    ]
    print(table([("build", "seconds", "CPU seconds"), *rows]))
    pairs = list(zip(results["first build"], results["plain"], strict=True))
    print("first build over plain, wall:", _range([ours.seconds / plain.seconds for ours, plain in pairs]))
    print("first build over plain, CPU:", _range([ours.cpu_seconds / plain.cpu_seconds for ours, plain in pairs]))
