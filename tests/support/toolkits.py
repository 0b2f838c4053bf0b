"""A toolkit laid out as most users have it."""

import os
import shutil
from pathlib import Path


def installer_layout(home, toolkit):
    """The toolkit again as NVIDIA's installer leaves it: `include` and `lib64` are links into `targets/`."""
    root, top = Path(toolkit.bin).parent, home / "targets" / f"{os.uname().machine.replace('aarch64', 'sbsa')}-linux"
    shutil.copytree(toolkit.bin, home / "bin", copy_function=os.symlink)
    # nvcc finds the rest from where its own file lies.
    (home / "bin/nvcc").unlink()
    shutil.copy(root / "bin/nvcc", home / "bin")
    (home / "nvvm").symlink_to(root / "nvvm")
    shutil.copytree(toolkit.include_dirs[0], top / "include")
    (top / "lib").symlink_to(toolkit.library_dirs[0])
    (home / "include").symlink_to(top.relative_to(home) / "include")
    (home / "lib64").symlink_to(top.relative_to(home) / "lib")
    return home
