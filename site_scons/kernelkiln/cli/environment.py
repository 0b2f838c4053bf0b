"""`kernelkiln env`."""

import shlex
from dataclasses import replace

from kernelkiln.cli.call import Call
from kernelkiln.run.own_gpus import narrowing_for
from kernelkiln.run.own_toolkit import own_toolkit
from kernelkiln.run.variables import run_settings


def env(call: Call) -> int:
    """The toolkit fits the PyTorch of the `python3` on PATH, as it would for a build that this shell starts."""
    settings = run_settings(call.variables, call.environ, call.cwd, call.console.say, has_front=True)
    narrowing = narrowing_for(settings, call.environ)
    settings, gpus = replace(settings, cuda=settings.cuda or "auto"), narrowing.gpus if narrowing else ()
    variables = own_toolkit(settings, ["python3"], gpus, call.environ, call.console.say).variables
    call.show(dict(variables), "\n".join(f"export {name}={shlex.quote(text)}" for name, text in variables.items()))
    return 0
