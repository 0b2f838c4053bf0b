"""The commands, with what each takes. The help and shell completion are made from this table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelkiln.settings import RUN_VARIABLES, SCONS_VARIABLES

MANY = 1000
CACHE_VERBS = ("show", "prune", "clear", "zero", "export", "import")
SHELLS = ("bash", "zsh", "fish")


class Command(NamedTuple):
    """The function of its name is in `module`. One with no `summary` is for kernelkiln's own use.

    `operands` is how the help shows them, and `choices` are the words that the first may be. `variables` has the
    meaning of each that it uses.
    """

    module: str
    summary: str
    operands: str = ""
    most_operands: int = 0
    variables: Mapping[str, str] = {}
    choices: Sequence[str] = ()
    has_json: bool = True
    details: str = ""


def _pick(meanings: Mapping[str, str], names: str, **own: str) -> dict[str, str]:
    return {name: meanings[name] for name in names.split()} | own


_STORES = "cache cache_size cache_readonly remote_cache remote_cache_readonly remote_cache_headers"
_RECORDS = _pick(RUN_VARIABLES, "tools", build="The folder that the build was given as `build=`, if any.")
_INSPECTING = _pick(SCONS_VARIABLES, "build cuda tools offline")

COMMANDS = {
    "run": Command(
        "running",
        "run any build, with its compiles cached, sped up and kept within memory",
        "-- COMMAND ...",
        variables=RUN_VARIABLES,
        details="Variables are also read from KERNELKILN_<NAME>, from [tool.kernelkiln.run] in pyproject.toml, from "
        "kernelkiln.toml, and from ~/.config/kernelkiln/config.toml. The exit status is that of the command.",
    ),
    "report": Command(
        "reporting",
        "explain where the last build's time went, and write a page about it",
        "[FILE.html]",
        1,
        _RECORDS | _pick(RUN_VARIABLES, "max_spills"),
    ),
    "cache": Command(
        "store",
        "show the cache's size, hits and misses; prune, export or import it",
        "[show | prune | clear | zero | export FILE | import FILE]",
        2,
        _pick(RUN_VARIABLES, "cache cache_size cache_readonly remote_cache tools"),
        CACHE_VERBS,
        details="`prune` shrinks the cache to cache_size, `clear` empties it, and `zero` resets its hits and misses.",
    ),
    "doctor": Command(
        "doctor",
        "check this machine, and show where each setting comes from",
        variables=RUN_VARIABLES | SCONS_VARIABLES,
    ),
    "compile-commands": Command(
        "editor",
        "write compile_commands.json for clangd, from the builds under `run`",
        "[FILE]",
        1,
        _RECORDS,
        details="Run it in the folder where you ran `kernelkiln run`.",
    ),
    "env": Command(
        "environment",
        "print the environment that cuda= gives a build",
        variables=_pick(RUN_VARIABLES, "cuda tools offline", arch="The toolkit must support these GPUs."),
        details='To use that toolkit in a shell: eval "$(kernelkiln env cuda=13.0)". The default is cuda=auto.',
    ),
    "trust": Command(
        "trusting",
        "let this tree's settings file choose a cache, a farm or a toolkit",
        details="Read the file first. If it changes one of those values, it must be trusted again.",
    ),
    "untrust": Command("trusting", "take that permission back"),
    "warm": Command(
        "warming",
        "compile the kernels of a lazy build into the cache",
        "FILE ...",
        MANY,
        _pick(
            SCONS_VARIABLES,
            f"cuda memory jobs tools offline verbose huge_pages {_STORES} tls_ca tls_cert tls_key",
            arch="Compile only for these GPUs. Default: every architecture that the files have.",
            usage="Compile only the kernels that this usage log lists, or the logs in this folder.",
        ),
        details="A FILE is a program, a library, a wheel, a folder or the name of a Python package.",
    ),
    "launch": Command(
        "running",
        "work from inside a build, as CMake's compiler launcher",
        "COMPILER ...",
        has_json=False,
        details="It takes the variables of `run` from KERNELKILN_<NAME> and from the settings files.",
    ),
    "init": Command(
        "init",
        "start a project, or write manifests for an existing tree",
        "[DATABASE ... | last-run]",
        MANY,
        {
            "name": "The library's name. Default: the project's, or else the folder's.",
            "version": "The project's version, where pyproject.toml has none.",
            "arch": "The project's default architectures.",
            **_RECORDS,
        },
        ("last-run",),
        details="A DATABASE is a compile_commands.json. `last-run` takes the commands that `kernelkiln run` saw here.",
    ),
    "plan": Command(
        "previews", "show what scons would build and skip, and its time and memory", "", 0, SCONS_VARIABLES
    ),
    "tune": Command(
        "tuning",
        "time an operator's instances on your shapes, and keep the fastest",
        "[FAMILY ...]",
        MANY,
        {
            "shapes": "A file of shapes, or a usage log. Default: the manifest's `operator.shapes`.",
            "tolerance": "How much slower than the best instance the kept ones may be on any shape. Default: `3%`.",
            "patience": "The seconds after which an instance counts as hanging. Default: `30`.",
            **SCONS_VARIABLES,
        },
    ),
    "verify": Command("checks", "compare a project's fused build with plain nvcc's", variables=SCONS_VARIABLES),
    "audit": Command(
        "checks", "check a build folder or wheels before shipping", "[FOLDER | WHEEL ...]", MANY, _INSPECTING
    ),
    "costs": Command(
        "store",
        "write the measured compile costs to kernelkiln-costs.json, to commit",
        variables=_pick(SCONS_VARIABLES, "build cache profile"),
    ),
    "matrix": Command("previews", "list the cells of the nox matrix"),
    "schema": Command(
        "previews",
        "print the JSON Schema of a manifest",
        "[kernel | project]",
        1,
        choices=("kernel", "project"),
        details="With --markdown, it prints the manual's reference page.",
    ),
    "completion": Command(
        "completing",
        "print the script for your shell's tab completion",
        "bash | zsh | fish",
        1,
        choices=SHELLS,
        has_json=False,
        details='Put eval "$(kernelkiln completion bash)" into ~/.bashrc, the same for zsh into ~/.zshrc after '
        "compinit, or `kernelkiln completion fish | source` into fish's config.fish.",
    ),
    "complete": Command("completing", "", "-- WORD ...", MANY),
    "serve": Command("running", "", "FOLDER PID", 2),
    "first-use": Command("warming", "", "FILE", 1),
    "demand": Command("demand", "", "PACKAGE INSTANCE ARCH", 3),
}
PUBLIC_COMMANDS = {name: command for name, command in COMMANDS.items() if command.summary}


def usage_of(name: str) -> str:
    command = COMMANDS[name]
    variables = "[name=value ...]" * bool(command.variables)
    words = [variables, command.operands] if name == "run" else [command.operands, variables]
    return " ".join(filter(None, ["kernelkiln", name, *words]))
