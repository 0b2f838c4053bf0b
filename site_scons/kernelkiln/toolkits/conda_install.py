"""A script: installs conda-forge packages without conda. Arguments: py-rattler's folder, the prefix, the specs.

A first spec of `--only=NAME` leaves out what that package depends on.
"""

import asyncio
import shutil
import sys
from pathlib import Path


async def install(prefix: Path, specs: list[str]) -> None:
    import rattler

    downloads = prefix.with_name(prefix.name + ".downloads")
    try:
        if specs[0].startswith("--only="):
            platforms = [rattler.Platform.current(), "noarch"]
            found = await rattler.Gateway().query(["conda-forge"], platforms, specs[1:], recursive=False)
            records = [record for listed in found for record in listed][:1]
            if not records:
                raise LookupError(f"conda-forge has no {specs[1]}")
        else:
            records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, target_prefix=prefix, cache_dir=downloads, show_progress=False)
    finally:
        shutil.rmtree(downloads, ignore_errors=True)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    try:
        asyncio.run(install(Path(sys.argv[2]), sys.argv[3:]))
    except Exception as error:
        sys.exit(str(error))
