"""What the user set and a build does not use, with the reason."""

import os
from collections.abc import Collection, Iterator, Mapping

from kernelkiln.base.endpoints import Endpoint
from kernelkiln.compilers.gcc.host import HostCompiler, named_in_nvcc_flags
from kernelkiln.settings import SCONS_VARIABLES, Settings
from kernelkiln.toolkits.locate import VARIABLES, Found

_FLAG_VARIABLES = ("CUDAFLAGS", "CXXFLAGS", "CFLAGS", "CPPFLAGS", "LDFLAGS")
_OF_SLURM = ("partition", "account")
_OF_A_FARM = ("executor_preset", "executor_properties", "executor_headers")
_INSTEAD = {
    "verify": ", and `kernelkiln verify` checks a project's manifests",
    "deadline": ". Here, a SIGTERM loses only the compiles in flight",
    "lazy": ". Here, use precompile in a manifest, or usage=",
    "compile_commands": ". Here, build the target compile_commands.json",
}


def _toolkit_variables(environ: Mapping[str, str], found: Found) -> Iterator[str]:
    root = os.path.realpath(found.toolkit.root)
    for name in VARIABLES:
        value = environ.get(name)
        if value and name != found.origin and not (os.path.realpath(value) + "/").startswith(root + "/"):
            has_nvcc = name == "CUDACXX" or os.path.exists(os.path.join(value, "bin", "nvcc"))
            why = f"{found.origin} names another toolkit" if has_nvcc else "it has no bin/nvcc"
            yield f"{name}={value} is not used: {why}"


def _reasons_for_other_machines(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """By the variables that would have no effect."""
    servers = [each for each in (settings.farm, settings.remote_store) if isinstance(each, Endpoint)]
    reasons: dict[str, str] = {}
    if settings.executor == "slurm":
        reasons |= dict.fromkeys(("memory", "jobs"), "under Slurm each job has its own, and slots= bounds them")
        reasons |= dict.fromkeys(_OF_SLURM if "SLURM_JOB_ID" in environ else (), "this runs inside an allocation")
    else:
        reasons |= dict.fromkeys(_OF_SLURM, "executor is not slurm")
    if settings.executor == "local":
        reasons["slots"] = "executor is neither slurm nor a farm"
    if not settings.farm:
        reasons |= dict.fromkeys(_OF_A_FARM, "executor is no grpc:// or grpcs:// address")
    if not isinstance(settings.remote_store, Endpoint):
        reasons["remote_cache_headers"] = "remote_cache is no grpc:// or grpcs:// address"
    if not any(server.uses_tls for server in servers):
        reasons |= dict.fromkeys(("tls_ca", "tls_cert", "tls_key"), "no address starts with grpcs://")
    return reasons


def unused_for_other_machines(
    settings: Settings, environ: Mapping[str, str], are_used: Collection[str] = ()
) -> Iterator[str]:
    """Of the variables for clusters, farms and stores."""
    if settings.remote_cache_readonly and not settings.remote_cache:
        yield "remote_cache_readonly is not used: there is no remote_cache="
    for name, why in _reasons_for_other_machines(settings, environ).items():
        if name in settings.given and name not in are_used and settings.origin(name) != "pyproject.toml":
            yield f"{name}={settings.given[name][0]} (from {settings.origin(name)}) is not used: {why}"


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
    for name, (text, origin) in settings.given.items():
        # A settings file is for `run` too.
        if name not in SCONS_VARIABLES and not os.path.isabs(origin):
            yield f"{name}={text} (from {origin}) is not used: it is for `kernelkiln run`{_INSTEAD.get(name, '')}"
    yield from unused_for_other_machines(settings, environ)
