"""Any tree's own build in shards that share only a remote store, and then as a last job."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import Measurement, measure


def main(options: argparse.Namespace, command: Sequence[str]) -> None:
    """The shards run at once, on equal shares of the cores. Each has its own copy of the tree and an empty cache."""
    if not options.tree or not command:
        sys.exit("name the tree with --tree, and its command after --")
    usable, shards = sorted(os.sched_getaffinity(0)), options.shards
    cores = max(len(usable) // shards, 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(shards) as threads:
        work = (options.keep or Path(folder)).resolve()

        def job(number: int) -> Measurement:
            """The last job has the number 0."""
            tree = shutil.copytree(options.tree, work / f"job{number}/tree", symlinks=True)
            variables = [
                f"cache={tree.with_name('cache')}",
                f"remote_cache={options.remote or work / 'store'}",
                "paths=any",
            ]
            variables += [f"shard={number}/{shards}"] if number else []
            own = ",".join(str(usable[((number - 1) * cores + core) % len(usable)]) for core in range(cores))
            run = ["taskset", "-c", own, sys.executable, "-m", "kernelkiln", "run", *variables, "--", *command]
            result = measure(run, tree / options.inside).checked()
            tree.with_name("log").write_text(result.output)
            figures = f"{result.seconds:.0f} s, {result.cpu_seconds:.0f} CPU s"
            print(
                f"{f'shard {number}' if number else 'last job'}: {figures}; {result.output.splitlines()[-1]}",
                flush=True,
            )
            return result

        seconds = [result.seconds for result in threads.map(job, range(1, shards + 1))]
        job(0)
    print(f"the longest shard takes {max(seconds) / statistics.mean(seconds):.2f}x their mean")
