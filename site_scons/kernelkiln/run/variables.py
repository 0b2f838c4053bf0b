"""Which variables a run takes, and from which files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import Problems, closest
from kernelkiln.base.settings_files import SettingsFile, TreeFiles, tree_files, user_file
from kernelkiln.base.tools import Notify
from kernelkiln.run.trust import TrustedTrees, guarded_keys
from kernelkiln.settings import COMMAND_LINE, RUN_VARIABLES, VARIABLES, Settings, read_settings
from kernelkiln.toolkits.unused import unused_for_other_machines

_NOT_FOR_A_RUN = "under `run`, the build's own commands decide that"
# These need the front, which gives the command its environment, and the run its status and its closing lines.
_NOT_FROM_INSIDE = ("cuda", "shard", "deadline", "lazy", "usage", "profile", "compile_commands")
# PyTorch's and CMake's lists of architectures are what the build asks for.
_OF_THE_BUILD = VARIABLES["arch"]["also"]


def with_known_keys(file: SettingsFile, say: Notify) -> SettingsFile:
    """A tree may be meant for a later release, so a key that is not known is no error."""
    unknown = [name for name in file.values if name not in RUN_VARIABLES]
    for name in unknown:
        hint = f"; did you mean '{match}'?" if (match := closest(name, RUN_VARIABLES)) else ""
        why = _NOT_FOR_A_RUN if name in VARIABLES else f"there is no such variable{hint}"
        say(f"{name} in {file.path} is not used: {why}")
    return file.without(*unknown)


def _allowed_part(tree: TreeFiles, environ: Mapping[str, str], say: Notify) -> SettingsFile:
    if names := [name for name in tree.for_scons.values if name in RUN_VARIABLES and name not in tree.for_runs.values]:
        say(f"`run` does not use {', '.join(names)} of [tool.kernelkiln]; its own table is [tool.kernelkiln.run]")
    file = with_known_keys(tree.for_runs, say)
    guarded = guarded_keys(file)
    if not guarded or (trees := TrustedTrees(environ)).trusts(file):
        return file
    why = (
        "its values have changed since you trusted it" if trees.has_changed(file) else "you have not trusted this tree"
    )
    say(f"not using {', '.join(guarded)} of {file.path}: {why}. Read the file, then run `kernelkiln trust`")
    return file.without(*guarded)


def files_for_runs(environ: Mapping[str, str], cwd: Path, say: Notify) -> list[SettingsFile]:
    """The tree's, and then the user's. Each key that is left out is named."""
    tree, own = tree_files(cwd, say), with_known_keys(user_file(environ).for_runs, say)
    return [_allowed_part(tree, environ, say), own] if tree else [own]


def read_run_variables(
    variables: Mapping[str, str], environ: Mapping[str, str], cwd: Path, files: Sequence[SettingsFile]
) -> Settings:
    own_environ = {name: text for name, text in environ.items() if name not in _OF_THE_BUILD}
    return read_settings(variables, own_environ, None, cwd, files=files)


def run_settings(
    variables: Mapping[str, str], environ: Mapping[str, str], cwd: Path, say: Notify, has_front: bool = False
) -> Settings:
    settings = read_run_variables(variables, environ, cwd, files_for_runs(environ, cwd, say))
    unused, problems = dict.fromkeys(VARIABLES.keys() - RUN_VARIABLES.keys(), _NOT_FOR_A_RUN), Problems()
    unused |= {} if has_front else dict.fromkeys(_NOT_FROM_INSIDE, "it needs `kernelkiln run --` before the build")
    if has_front and not settings.lazy:
        unused["usage"] = "without lazy=1, every kernel is compiled anyway"
    if has_front and settings.profile == "debug":
        unused["profile"] = "`run` takes only profile=dev, and leaves debug flags to the build"
    # Under Slurm, these still bound the compiles that stay here.
    for line in unused_for_other_machines(settings, environ, are_used=("memory", "jobs")):
        say(line)
    for name, why in sorted(unused.items()):
        if (origin := settings.origin(name)) == COMMAND_LINE:
            problems.add(f"{name}={settings.given[name][0]}", f"{why}; drop it")
        elif origin.startswith("KERNELKILN_"):
            say(f"{origin} is not used: {why}")
        elif name in RUN_VARIABLES and name in settings.given:
            say(f"{name} in {origin} is not used: {why}")
    if has_front and settings.shard and not settings.keeps_objects:
        problems.add("shard=", "it compiles into the cache, which is off or read-only; add cache=FOLDER")
    if has_front and settings.shard and not settings.ahead:
        problems.add("shard=", "a shard compiles its share ahead of the build; drop ahead=off")
    problems.raise_any()
    # `cuda=` still needs the host compiler that the environment names.
    return replace(settings, **{name: getattr(Settings, name) for name in unused if name != "cxx"})
