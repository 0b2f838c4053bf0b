"""Any tree's own build in shards that share only a remote store, and then as a last job."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import Measurement, measure
from kernelkiln.toolkits.binary import without_file_ids


def _contents_of_wheels(tree: Path) -> dict[str, set[str]]:
    """Each file in the tree's wheels, with the dynamic symbols of those that are libraries."""
    found = {}
    for wheel in tree.rglob("*.whl"):
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
            for name in archive.namelist():
                command = ["nm", "-DP", archive.extract(name, folder)]
                lines = subprocess.check_output(command, text=True).splitlines() if name.endswith(".so") else []
                found[name] = {without_file_ids(" ".join(line.split()[:2])) for line in lines}
    return found


def _compare_wheels(ours: Path, plain: Path) -> str:
    own, theirs = _contents_of_wheels(ours), _contents_of_wheels(plain)
    differing = sorted(name for name in own | theirs if own.get(name) != theirs.get(name))
    size = f"{len(theirs)} files and {sum(map(len, theirs.values()))} symbols"
    return f"the plain wheels have {size}; the last job's differ in: {', '.join(differing) or 'none'}"


def main(options: argparse.Namespace, command: Sequence[str]) -> None:
    """The shards run at once, on equal shares of the cores. Each has its own copy of the tree and an empty cache."""
    if not options.tree or not command:
        sys.exit("name the tree with --tree, and its command after --")
    usable, shards = sorted(os.sched_getaffinity(0)), options.shards
    cores = max(len(usable) // (shards + options.plain), 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(shards + 1) as threads:
        work = (options.keep or Path(folder)).resolve()

        def job(name: str, seat: int, variables: Sequence[str] | None) -> Measurement:
            """With no `variables`, it runs without kernelkiln."""
            tree = shutil.copytree(options.tree, work / name.replace(" ", "-") / "tree", symlinks=True)
            run = ["taskset", "-c", ",".join(str(usable[(seat * cores + n) % len(usable)]) for n in range(cores))]
            if variables is not None:
                stores = f"cache={tree.with_name('cache')}", f"remote_cache={options.remote or work / 'store'}"
                run += [sys.executable, "-m", "kernelkiln", "run", *stores, "paths=any", *variables, "--"]
            result = measure([*run, *command], tree / options.inside)
            tree.with_name("log").write_text(result.output)
            figures = f"{result.checked().seconds:.0f} s, {result.cpu_seconds:.0f} CPU s"
            print(f"{name}: {figures}; {result.output.splitlines()[-1]}", flush=True)
            return result

        plain = threads.submit(job, "plain", shards, None) if options.plain else None
        results = threads.map(lambda n: job(f"shard {n + 1}", n, [f"shard={n + 1}/{shards}"]), range(shards))
        seconds = [result.seconds for result in results]
        job("last job", 0, [])
        print(f"the longest shard takes {max(seconds) / statistics.mean(seconds):.2f}x their mean", flush=True)
        if plain:
            print(f"the plain build takes {plain.result().seconds / max(seconds):.2f}x the longest shard")
            print(_compare_wheels(work / "last-job", work / "plain"))
