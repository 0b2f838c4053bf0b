"""A toolkit laid out as most users have it, and stand-ins for CUDA's libraries."""

import os
import shutil
from pathlib import Path

from kernelkiln.toolkits.home import EXPECTED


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


def fake_wheels(tree, cuda):
    """A folder of packages with a PyTorch, and with CUDA's libraries as PyTorch installs them."""
    files = {"site/torch/version.py": f"cuda: str = '{cuda}'\n", "blas.c": "int cublas_answer() { return 42; }\n"}
    for name, header in EXPECTED.items():
        own = [f"nvidia/cu13/include/{header}", *["nvidia/cu13/lib/libcublas.so.13"] * (name == "cublas")]
        info = f"site/nvidia_{name.replace('-', '_')}-13.dist-info"
        files |= {
            f"{info}/METADATA": f"Name: nvidia-{name}\nVersion: 13\n",
            f"{info}/RECORD": "".join(f"{path},,\n" for path in own),
        }
        files |= {f"site/{path}": 'extern "C" int cublas_answer();\n' for path in own}
    tree.write(files | {"site/nvidia/cu13/include/cuda_runtime.h": "#error another runtime's\n"})
    tree.run("gcc", "-shared", "-Wl,-soname,libcublas.so.13", "blas.c", "-o", "site/nvidia/cu13/lib/libcublas.so.13")
    return {"PYTHONPATH": os.pathsep.join([str(tree.root / "site"), tree.environ.get("PYTHONPATH", "")])}
