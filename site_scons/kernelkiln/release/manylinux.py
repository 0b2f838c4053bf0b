"""The platform tag that a set of libraries deserves, by auditwheel's own policies."""

import functools
import json
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from kernelkiln.compilers.gcc.elf import Needs

OLDEST_TAG = "manylinux_2_17"
_ALWAYS_THERE = ("ld-linux*", "libcuda.so.1")
TORCH_LIBRARIES = ("libtorch*.so", "libc10*.so")


@functools.cache
def _policies() -> list[dict[str, Any]]:
    """Oldest first."""
    text = resources.files("auditwheel").joinpath("policy").joinpath("manylinux-policy.json").read_text()
    policies = sorted(json.loads(text), key=lambda policy: -policy["priority"])
    names = [policy["name"] for policy in policies]
    return [policy for policy in policies[names.index(OLDEST_TAG) :] if policy["name"] != "linux"]


def plain_tag() -> str:
    return f"linux_{os.uname().machine}"


def is_system_library(name: str) -> bool:
    return name in _policies()[-1]["lib_whitelist"] or any(fnmatchcase(name, glob) for glob in _ALWAYS_THERE)


def is_torch_library(name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in TORCH_LIBRARIES)


def versions_past(needs: Needs, policy_name: str) -> list[str]:
    """The symbol versions that a library needs, and that the systems of a policy lack."""
    policy = next(policy for policy in _policies() if policy["name"] == policy_name)
    allowed = policy["symbol_versions"].get(os.uname().machine, {})
    parts = (version.partition("_") for version in sorted(needs.versions))
    return [f"{library}_{number}" for library, _, number in parts if number not in allowed.get(library, [number])]


def honest_tags(needs: Iterable[Needs]) -> list[str]:
    """Every tag whose systems have the symbol versions that are needed, the most widely usable first."""
    machine, libraries = os.uname().machine, list(needs)
    names = (policy["name"] for policy in _policies() if policy["symbol_versions"].get(machine))
    fitting = (name for name in names if not any(versions_past(library, name) for library in libraries))
    return [*(f"{name}_{machine}" for name in fitting), plain_tag()]
