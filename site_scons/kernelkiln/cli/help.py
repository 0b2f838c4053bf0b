"""The texts of `kernelkiln --help` and of `kernelkiln COMMAND --help`."""

import textwrap

from kernelkiln.cli.commands import COMMANDS, PUBLIC_COMMANDS, usage_of
from kernelkiln.report.console import HELP_COLUMNS, help_lines


def general_help() -> str:
    return "\n".join(
        [
            "usage: kernelkiln COMMAND [name=value ...] [--json]",
            "",
            "To speed up a build that you already have, put `kernelkiln run --` before it.",
            "",
            "commands:",
            *help_lines({name: command.summary for name, command in PUBLIC_COMMANDS.items()}),
            "",
            "`kernelkiln COMMAND --help` lists a command's variables, and `kernelkiln --version` prints the version.",
        ]
    )


def help_for(name: str) -> str:
    command = COMMANDS[name]
    options = {"-j N": "The same as jobs=N."} if "jobs" in command.variables else {}
    options |= {"--json": "Print the result as JSON."} if command.has_json else {}
    parts = [
        f"usage: {usage_of(name)}",
        textwrap.fill(f"{command.summary[0].upper()}{command.summary[1:]}. {command.details}", HELP_COLUMNS),
        *(
            "\n".join([title, *help_lines(rows)])
            for title, rows in (("variables:", command.variables), ("options:", options))
            if rows
        ),
    ]
    return "\n\n".join(parts)
