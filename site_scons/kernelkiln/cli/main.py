"""`kernelkiln COMMAND [name=value ...]`: the one boundary where expected errors become messages."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from kernelkiln import __version__
from kernelkiln.base.collector import lasting_objects
from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.cli.call import Call
from kernelkiln.cli.commands import COMMANDS, PUBLIC_COMMANDS, usage_of
from kernelkiln.report.console import Console
from kernelkiln.settings import VARIABLES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelkiln", usage="kernelkiln COMMAND [name=value ...]", add_help=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-j", "--jobs")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--markdown", action="store_true")
    parser.add_argument("--version", action="version", version=f"kernelkiln {__version__}")
    return parser


def _check_name(name: str, commands: Collection[str]) -> None:
    if name not in commands:
        raise KilnError(f"unknown command '{name}'" + suggest(name, PUBLIC_COMMANDS))


def _help(words: Sequence[str]) -> str:
    from kernelkiln.cli.help import general_help, help_for

    if name := next((word for word in words if word != "help"), None):
        _check_name(name, PUBLIC_COMMANDS)
    return help_for(name) if name else general_help()


def _say_what_is_not_used(name: str, variables: Collection[str], console: Console) -> None:
    """`run` and `warm` refuse such a variable themselves."""
    for variable in (each.lower().replace("-", "_") for each in variables if name not in ("run", "warm")):
        if variable not in COMMANDS[name].variables and COMMANDS[name].summary:
            if variable not in VARIABLES:
                raise KilnError(f"unknown variable '{variable}'" + suggest(variable, COMMANDS[name].variables))
            console.say(f"`kernelkiln {name}` does not use {variable}=; `kernelkiln {name} --help` lists what it uses")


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
    _check_name(name, COMMANDS)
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
        raise KilnError(f"'{operands[-1]}' is not a variable such as arch=sm_90a; the usage is: {usage_of(name)}")
    _say_what_is_not_used(name, variables, console)
    call = Call(
        operands or other_command, variables, os.environ, _folder(name), console, options.json, options.markdown
    )
    with lasting_objects():
        module = importlib.import_module(f"kernelkiln.cli.{command.module}")
    return int(getattr(module, name.replace("-", "_"))(call))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our own words, and those of the command that `run` or `launch` starts."""
    if arguments[:1] == ["launch"] and arguments[1:] not in (["-h"], ["--help"]):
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
    own, other_command = _split(sys.argv[1:] if arguments is None else list(arguments))
    options = _parser().parse_intermixed_args(own)
    console = Console(aside=True, plain=bool(other_command))
    try:
        if options.help or options.words[:1] in ([], ["help"]):
            console.data(_help(options.words))
            return 0 if options.help or options.words else 2
        return _run(options, other_command, console)
    except (KilnError, OSError) as error:
        from kernelkiln.report.failures import describe_error

        console.error(describe_error(error))
        return 2
    except KeyboardInterrupt:
        return 130
