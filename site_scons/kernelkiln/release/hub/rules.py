"""The hub's requirements of a kernel's libraries and Python files."""

import ast
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelkiln.base.quantities import some
from kernelkiln.compilers.gcc import elf
from kernelkiln.release import manylinux
from kernelkiln.toolkits.libraries import is_installed_with_torch

GLIBC = "2.28"
# What a kernel may import besides the standard library and PyTorch, with the name that its metadata gives each.
DEPENDENCIES = {"einops": "einops", "helion": "helion", "tvm_ffi": "tvm-ffi", "cutlass": "nvidia-cutlass-dsl"}
_FAILED_IMPORTS = ("ImportError", "ModuleNotFoundError", "Exception")


def library_problems(path: Path, own_files: Collection[str]) -> Iterator[str]:
    needs = elf.dynamic_needs(path)
    if newer := manylinux.versions_past(needs, f"manylinux_{GLIBC.replace('.', '_')}"):
        is_of_glibc = any(version.startswith("GLIBC_") for version in newer)
        fix = f"release with a compiler for glibc {GLIBC}" if is_of_glibc else 'add "-static-libstdc++" to `link`'
        yield f"it needs {some(newer)}, which is newer than manylinux {GLIBC} allows; {fix}"
    for name in needs.libraries:
        is_torchs = manylinux.is_torch_library(name) or is_installed_with_torch(name)
        if not (name in own_files or is_torchs or manylinux.is_system_library(name)):
            yield f"it needs {name}, and a kernel may need only what comes with PyTorch; link that statically"
    if ".cpython-" in path.name:
        yield "it is tied to one Python; define Py_LIMITED_API in its manifest, and keep to that interface"


def _imports(node: ast.AST, is_optional: bool = False) -> Iterator[tuple[str, bool]]:
    """The top-level module of each absolute import, and whether the code can do without it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], is_optional) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level and node.module:
        yield node.module.partition(".")[0], is_optional
    guarded: list[ast.stmt] = []
    if isinstance(node, ast.Try):
        caught = [ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers]
        guarded = node.body if any(error in text for text in caught for error in _FAILED_IMPORTS) else []
    never_run = node.body if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING") else []
    for child in ast.iter_child_nodes(node):
        if child not in never_run:
            yield from _imports(child, is_optional or child in guarded)


def read_python(path: Path, library: str, oldest: tuple[int, int]) -> tuple[list[str], set[str]]:
    """What is wrong with a file, and the dependencies that it cannot do without."""
    try:
        imports = list(_imports(ast.parse(path.read_bytes(), path.name, feature_version=oldest)))
    except (SyntaxError, ValueError) as error:
        return [f"it must be valid in Python {oldest[0]}.{oldest[1]}: {error}"], set()
    problems = []
    for module, is_optional in dict.fromkeys(imports):
        if module == library:
            problems.append(f"it imports {library} by name, and the loader gives it another; use a relative import")
        elif not (is_optional or module in sys.stdlib_module_names or module in ("torch", "kernels", *DEPENDENCIES)):
            problems.append(f"it imports {module}, which a kernel cannot depend on; drop it, or catch ImportError")
    return problems, {DEPENDENCIES[name] for name, is_optional in imports if name in DEPENDENCIES and not is_optional}
