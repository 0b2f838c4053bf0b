"""Small projects on disk, and the commands that users type in them."""

import ctypes
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from kernelkiln.frontends.adopt.starter import COMMON_FILES

REPOSITORY = Path(__file__).parents[2]
DEMO = REPOSITORY / "examples/demo"

HEADER = """\
#pragma once
template <int N> __global__ void fill_kernel(int* out) { out[threadIdx.x] = N * 1001; }
template <int N> int fill(int* out) {
  if (out) fill_kernel<N><<<1, 32>>>(out);
  return N;
}
"""


def manifest(values=(1, 2, 3, 4), more=""):
    launcher = 'headers = ["fill.cuh"]\nparams = ["int* out"]\ncall = "fill<{{ n }}>"'
    return f"{launcher}\n{more}\n[axes]\nn = {list(values)}\n"


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return root


def blocks(page, language):
    """A page's examples in one language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def any_file(folder, pattern):
    """`Path.glob` raises when a running build removes a folder under it."""
    return bool(glob.glob(pattern, root_dir=folder, recursive=True))


class Output(str):
    @property
    def compiled(self):
        """How many instances the build compiled."""
        return sum(map(int, re.findall(r"compiled (\d+) instances? in \d+ unit", self)))


class Project:
    """By default one family, `fill`, in the library `tiny`. Its instance N returns N."""

    def __init__(self, root, environ):
        self.root, self.environ = root, dict(environ)

    def create(self, table="", families=True):
        pyproject = '[project]\nname = "tiny"\nversion = "1.0"\n\n[tool.kernelkiln]\narch = ["sm_80"]\n'
        self.write({**COMMON_FILES, "pyproject.toml": pyproject + textwrap.dedent(table)})
        return self.write({"kernels/fill/kernel.toml": manifest(), "kernels/fill/fill.cuh": HEADER} if families else {})

    def write(self, files):
        write_tree(self.root, files)
        return self

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def copy_to(self, root):
        shutil.copytree(self.root, root, ignore=shutil.ignore_patterns("build", "dist", ".sconsign*"))
        return Project(root, self.environ)

    def start(self, *command, **environ):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.root,
            env=self.environ | environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )

    def run(self, *command, fails=False, **environ):
        process = self.start(*command, **environ)
        try:
            output = process.communicate(timeout=int(os.environ.get("TEST_COMMAND_SECONDS", 900)))[0]
        finally:
            process.kill()
        assert "Traceback" not in output, output
        assert fails is None or bool(process.returncode) == fails, output
        return Output(output)

    def python(self, *words, **options):
        return self.run(sys.executable, *words, **options)

    def scons(self, *words, **options):
        return self.python("-m", "SCons", "-Q", *words, **options)

    def start_scons(self, *words, **environ):
        return self.start(sys.executable, "-m", "SCons", "-Q", *words, **environ)

    def kiln(self, *words, **options):
        return self.python("-m", "kernelkiln", *words, **options)

    def json(self, *words, **options):
        output = self.kiln(words[0], "--json", *words[1:], **options)
        return json.loads(output[re.search(r"^\{", output, re.MULTILINE).start() :])

    def library(self, arch="sm_80", build="build"):
        return self.root / build / "lib" / f"libtiny{'_' * bool(arch)}{arch}.so"

    def results(self, arch="sm_80", build="build"):
        """What each exported function returns for a null pointer."""
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfile(self.library(arch, build), copy.name)
            listing = subprocess.check_output(["nm", "-D", "--defined-only", copy.name], text=True)
            library = ctypes.CDLL(copy.name)
            return {name.removeprefix("tiny_"): library[name](None) for name in listing.split()[2::3]}


def clean_environment(cache):
    """The caller's own settings must not reach the builds under test. Fetched tools are shared with the user's."""
    inherited = (
        "KERNELKILN_",
        "TORCH_CUDA",
        "CUDAARCHS",
        "MAX_JOBS",
        "CMAKE_BUILD",
        "BUILD_PARALLELISM",
        "SLURM_",
        "PYTEST_",
        "AWS_",
        "AZURE_",
        "GOOGLE_",
    )
    kept = ("KERNELKILN_TOOLS", "KERNELKILN_OFFLINE")
    environ = {name: text for name, text in os.environ.items() if name in kept or not name.startswith(inherited)}
    environ.pop("CI", None)
    # With this, each of the tests' many commands would compile the package's Python again.
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    path = os.pathsep.join([str(Path(sys.executable).parent), environ["PATH"]])
    return environ | {
        "KERNELKILN_CACHE": str(cache),
        "XDG_CONFIG_HOME": str(Path(cache).parent / "config"),
        "PATH": path,
    }
