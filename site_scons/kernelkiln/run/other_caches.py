"""Keeping what a run has changed out of others' caches, which know it only by the build's own command."""

from collections.abc import Mapping

from kernelkiln.run.processes import Ancestry

FOR_CCACHE = {"CCACHE_READONLY": "1"}
FOR_INSTALLERS = {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}


def why_kept_elsewhere(around: Ancestry, environ: Mapping[str, str], taken_for: str) -> str:
    """Empty unless a cache would keep a compiler's result all the same, and take it for something else."""
    if around.launcher and (around.launcher != "ccache" or not FOR_CCACHE.items() <= environ.items()):
        return f"{around.launcher} would keep the object as {taken_for}; build without it"
    if around.caching_installer:
        return f"{around.caching_installer} would keep the wheel as {taken_for}; add --no-cache-dir"
    return ""


def why_not_lazy(around: Ancestry, environ: Mapping[str, str]) -> str:
    return why_kept_elsewhere(around, environ, "one with all its kernels")
