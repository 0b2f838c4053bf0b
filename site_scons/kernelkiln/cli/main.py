"""`kernelkiln COMMAND [name=value ...]`: the one boundary where expected errors become messages."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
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
    "run": _Command("running", "run any build, with its nvcc compiles pooled, cached and fused", "-- COMMAND ..."),
    "launch": _Command("running", "the same from inside a build, as CMake's compiler launcher", "COMPILER ..."),
    "serve": _Command("running", "", "FOLDER PID", 2),
    "warm": _Command("warming", "compile the kernels of what lazy= built into the cache", "FILE ...", 1000),
    "first-use": _Command("warming", "", "FILE", 1),
    "plan": _Command("previews", "what will be built and skipped, in what time and memory"),
    "doctor": _Command("doctor", "check this machine, and print what a bug report needs"),
    "report": _Command(
        "reporting", "say why the last build was slow, and write its page and its trace", "[FILE.html]", 1
    ),
    "tune": _Command(
        "tuning", "time an operator's instances on shapes=FILE, and keep the winners", "[FAMILY ...]", 1000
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
    "matrix": _Command("previews", "list the cells of the nox matrix; with --json, for a CI service"),
    "schema": _Command("previews", "print a JSON Schema, or with --markdown the reference", "[kernel | project]", 1),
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


def _folder(command: str) -> Path:
    """Another's command may run in a folder that has been removed."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        if command in ("run", "launch"):
            return Path("/")
        raise


def _run(options: argparse.Namespace, other_command: Sequence[str], console: Console) -> int:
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
    if name == "run" and operands:
        raise KilnError(f"put -- before the command: kernelkiln run [name=value ...] -- {operands[0]} ...")
    if name not in ("run", "launch"):
        operands += other_command
    if len(operands) > command.most_operands:
        usage = " ".join(filter(None, ["kernelkiln", name, command.operands, "[name=value ...]"]))
        raise KilnError(f"'{operands[-1]}' is not a variable such as arch=sm_90a; the usage is: {usage}")
    call = Call(
        operands or other_command, variables, os.environ, _folder(name), console, options.json, options.markdown
    )
    module = importlib.import_module(f"kernelkiln.cli.{command.module}")
    return int(getattr(module, name.replace("-", "_"))(call))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our own words, and those of the command that `run` or `launch` starts."""
    if arguments[:1] == ["launch"]:
        return arguments[:1], arguments[2:] if arguments[1:2] == ["--"] else arguments[1:]
    if "--" in arguments:
        return arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    if arguments[:1] == ["run"]:
        # Without `--`, the command's options would be taken for ours.
        end = next((n for n, word in enumerate(arguments) if n and "=" not in word and word[:1] != "-"), len(arguments))
        return arguments[: end + 1], []
    return arguments, []


def main(arguments: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a check that failed, 2 for a mistake in the input."""
    parser = _parser()
    own, other_command = _split(sys.argv[1:] if arguments is None else list(arguments))
    options = parser.parse_intermixed_args(own)
    console = Console(aside=True, plain=bool(other_command))
    if not options.words:
        console.data(parser.format_help())
        return 2
    try:
        return _run(options, other_command, console)
    except (KilnError, OSError) as error:
        from kernelkiln.report.failures import describe_error

        console.error(describe_error(error))
        return 2
    except KeyboardInterrupt:
        return 130
