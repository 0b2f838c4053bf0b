"""What the user set and a build does not use, with the reason."""

import os
from collections.abc import Iterator, Mapping

from kernelkiln.compilers.gcc.host import HostCompiler, named_in_nvcc_flags
from kernelkiln.settings import Settings
from kernelkiln.toolkits.locate import VARIABLES, Found

_FLAG_VARIABLES = ("CUDAFLAGS", "CXXFLAGS", "CFLAGS", "CPPFLAGS", "LDFLAGS")


def _toolkit_variables(environ: Mapping[str, str], found: Found) -> Iterator[str]:
    root = os.path.realpath(found.toolkit.root)
    for name in VARIABLES:
        value = environ.get(name)
        if value and name != found.origin and not (os.path.realpath(value) + "/").startswith(root + "/"):
            has_nvcc = name == "CUDACXX" or os.path.exists(os.path.join(value, "bin", "nvcc"))
            why = f"{found.origin} names another toolkit" if has_nvcc else "it has no bin/nvcc"
            yield f"{name}={value} is not used: {why}"


def unused_settings(settings: Settings, environ: Mapping[str, str], found: Found, host: HostCompiler) -> Iterator[str]:
    if names := [name for name in _FLAG_VARIABLES if environ.get(name, "").strip()]:
        yield f"not used: {', '.join(names)}. A build takes only the project's own flags, and NVCC_APPEND_FLAGS"
    for name, text, origin in settings.overridden:
        yield f"{origin}={text} is not used: {name} comes from {settings.origin(name)}"
    yield from _toolkit_variables(environ, found)
    forced, cxx = named_in_nvcc_flags(environ), settings.cxx or ""
    if forced and cxx and os.path.basename(cxx) != os.path.basename(host.path):
        yield f"cxx={cxx} (from {settings.origin('cxx')}) is not used: nvcc's own variables name {forced}"
    elif forced and os.path.basename(forced) != os.path.basename(host.path) and not os.path.isdir(forced):
        yield f"-ccbin {forced} in nvcc's variables is not used: cxx comes from {settings.origin('cxx')}"
    elif len(cxx.split()) > 1 and not os.path.exists(cxx):
        yield f"of cxx={cxx} (from {settings.origin('cxx')}), only {host.path} is used; see launcher= and `flags`"
    if settings.verify:
        given = f"verify={settings.given['verify'][0]} (from {settings.origin('verify')})"
        yield f"{given} is not used: it is for `kernelkiln run`, and `kernelkiln verify` checks a project's manifests"
    if settings.deadline:
        given = f"deadline={settings.given['deadline'][0]} (from {settings.origin('deadline')})"
        yield f"{given} is not used: it is for `kernelkiln run`. Here, a SIGTERM loses only the compiles in flight"
    if settings.remote_cache_readonly and not settings.remote_cache:
        yield "remote_cache_readonly is not used: there is no remote_cache="
    in_allocation = "SLURM_JOB_ID" in environ
    for name in ("partition", "account", "slots", "memory", "jobs"):
        if name in ("memory", "jobs"):
            why = "under Slurm each job has its own, and slots= bounds them" if settings.executor == "slurm" else ""
        elif settings.executor != "slurm":
            why = "executor is not slurm"
        else:
            why = "this runs inside an allocation" if in_allocation and name != "slots" else ""
        if why and name in settings.given and settings.origin(name) != "pyproject.toml":
            yield f"{name}={settings.given[name][0]} (from {settings.origin(name)}) is not used: {why}"
