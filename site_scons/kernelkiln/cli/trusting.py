"""`kernelkiln trust` and `kernelkiln untrust`."""

from kernelkiln.base.errors import KilnError
from kernelkiln.base.settings_files import SettingsFile, tree_files
from kernelkiln.cli.call import Call
from kernelkiln.run.trust import TrustedTrees, guarded_keys
from kernelkiln.run.variables import with_known_keys
from kernelkiln.settings import as_text, shown_value


def _tree_file(call: Call) -> SettingsFile:
    if not (tree := tree_files(call.cwd, call.console.say)):
        raise KilnError(f"there is no kernelkiln.toml, and no [tool.kernelkiln.run], in {call.cwd} or above it")
    return with_known_keys(tree.for_runs, call.console.say)


def trust(call: Call) -> int:
    file = _tree_file(call)
    values = {name: shown_value(name, as_text(file.values[name])) for name in guarded_keys(file)}
    if values:
        TrustedTrees(call.environ).add(file)
    lines = [f"`run` now uses these values of {file.path}:", *(f"  {name}={text}" for name, text in values.items())]
    text = "\n".join(lines) if values else f"{file.path} sets nothing that needs your trust"
    call.show({"file": str(file.path), "trusted": values}, text)
    return 0


def untrust(call: Call) -> int:
    file = _tree_file(call)
    was_trusted = TrustedTrees(call.environ).remove(file)
    text = f"{file.path} {'is no longer' if was_trusted else 'was not'} trusted"
    call.show({"file": str(file.path), "was_trusted": was_trusted}, text)
    return 0
