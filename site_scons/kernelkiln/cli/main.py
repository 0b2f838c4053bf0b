"""`kernelkiln COMMAND [name=value ...]`: the one boundary where expected errors become messages."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln import __version__
from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.cli.call import Call
from kernelkiln.report.console import Console


class _Command(NamedTuple):
    """`operands` is how the help shows them. A command with no `summary` is for kernelkiln's own use."""

    module: str
    summary: str
    operands: str = ""
    most_operands: int = 0


COMMANDS = {
    "plan": _Command("planning", "what will be built and skipped, in what time and memory"),
    "doctor": _Command("doctor", "check this machine, and print what a bug report needs"),
    "report": _Command(
        "reporting", "write the last build's timeline as HTML and as a Perfetto trace", "[FILE.html]", 1
    ),
    "audit": _Command("checks", "check a build folder or wheels before shipping", "[FOLDER | WHEEL ...]", 1000),
    "verify": _Command("checks", "compare a fused build with plain nvcc, one member at a time"),
    "init": _Command(
        "init", "start a project, or write manifests for an existing tree", "[DATABASE ... | last-run]", 1000
    ),
    "cache": _Command(
        "store", "show, prune, export or import the cache", "[show | prune | clear | export FILE | import FILE]", 2
    ),
    "costs": _Command("store", "write what was learned to kernelkiln-costs.json, for committing"),
    "matrix": _Command("planning", "list the cells of the nox matrix; with --json, for a CI service"),
    "schema": _Command("planning", "print a JSON Schema, or with --markdown the reference", "[kernel | project]", 1),
    "demand": _Command("demand", "", "PACKAGE INSTANCE ARCH", 3),
}


def _parser() -> argparse.ArgumentParser:
    listed = (f"  {f'{name} {c.operands}':32}  {c.summary}" for name, c in COMMANDS.items() if c.summary)
    parser = argparse.ArgumentParser(
        prog="kernelkiln",
        usage="kernelkiln COMMAND [name=value ...] [--json]",
        description="commands:\n" + "\n".join(listed),
        epilog="Commands take the variables that `scons -h` lists.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-j", "--jobs", metavar="N", help="as jobs=N")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--markdown", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"kernelkiln {__version__}")
    return parser


def _run(options: argparse.Namespace, console: Console) -> int:
    name, *words = options.words
    if name not in COMMANDS:
        raise KilnError(f"unknown command '{name}'" + suggest(name, [key for key, c in COMMANDS.items() if c.summary]))
    command = COMMANDS[name]
    variables = {"jobs": options.jobs} if options.jobs else {}
    operands = []
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.replace("-", "_").isidentifier():
            variables[key] = value
        else:
            operands.append(word)
    if len(operands) > command.most_operands:
        usage = " ".join(filter(None, ["kernelkiln", name, command.operands, "[name=value ...]"]))
        raise KilnError(f"'{operands[-1]}' is not a variable such as arch=sm_90a; the usage is: {usage}")
    call = Call(operands, variables, os.environ, Path.cwd(), console, options.json, options.markdown)
    return int(getattr(importlib.import_module(f"kernelkiln.cli.{command.module}"), name)(call))


def main(arguments: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a check that failed, 2 for a mistake in the input."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    console = Console(aside=True)
    if not options.words:
        console.data(parser.format_help())
        return 2
    try:
        return _run(options, console)
    except (KilnError, OSError) as error:
        from kernelkiln.report.failures import describe_error

        console.error(describe_error(error))
        return 2
    except KeyboardInterrupt:
        return 130
