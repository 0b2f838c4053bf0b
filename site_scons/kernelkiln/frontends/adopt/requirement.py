"""How a project's `[build-system]` requires kernelkiln.

No package index has kernelkiln, so its name alone would make pip run whatever a stranger publishes under that name.
"""

import contextlib
import json
import os
from importlib import metadata
from urllib.parse import unquote, urlsplit


def install_url() -> str | None:
    """Where this installation came from, as its installer recorded it (PEP 610). None if that is unknown or gone."""
    with contextlib.suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("kernelkiln").read_text("direct_url.json") or "{}")
        url = origin["url"]
        if is_local(url) and not os.path.exists(unquote(urlsplit(url).path)):
            return None
        if repository := origin.get("vcs_info"):
            # Older pips reject a repository's URL that has no host.
            url = f"{repository['vcs']}+{url.replace('file:///', 'file://localhost/')}@{repository['commit_id']}"
        hashes = {} if is_local(url) else origin.get("archive_info", {}).get("hashes", {})
        fragments = {"sha256": hashes.get("sha256"), "subdirectory": origin.get("subdirectory")}
        return f"{url}#{'&'.join(f'{key}={text}' for key, text in fragments.items() if text)}".removesuffix("#")
    return None


def is_local(url: str) -> bool:
    return urlsplit(url).scheme.endswith("file")


def build_requirements(for_other_machines: bool = False) -> list[str]:
    """Empty if there is no URL to give. pip then needs kernelkiln installed, and `--no-build-isolation`."""
    url = install_url()
    return [f"kernelkiln @ {url}"] if url and not (for_other_machines and is_local(url)) else []
