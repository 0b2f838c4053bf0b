"""`kernelkiln compile-commands`."""

from kernelkiln.base.quantities import count
from kernelkiln.cli.call import Call
from kernelkiln.compilers.clangd import COMPILE_COMMANDS
from kernelkiln.frontends.commands.editor import write_database
from kernelkiln.frontends.commands.record import run_folder
from kernelkiln.run.variables import files_for_runs, read_run_variables


def compile_commands(call: Call) -> int:
    files = files_for_runs(call.environ, call.cwd, call.console.say)
    settings = read_run_variables(call.variables, call.environ, call.cwd, files)
    path = call.cwd / (call.operands[0] if call.operands else COMPILE_COMMANDS)
    path = path / COMPILE_COMMANDS if path.is_dir() else path
    written = write_database(run_folder(settings, call.cwd), path, settings.tools)
    call.show({"file": str(path), "files": written}, f"wrote {path} with {count(written, 'file')}")
    return 0
