import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import servers
from kernelkiln.frontends.commands.record import run_folder
from kernelkiln.frontends.manifest import models
from kernelkiln.model.arch import named
from kernelkiln.release.inspector import Inspector
from kernelkiln.settings import read_settings
from kernelkiln.toolkits.choice import make_locator
from kernelkiln.toolkits.fit import Requirements
from support.projects import REPOSITORY, Project, clean_environment, write_tree
from support.stores import HttpStore
from support.toolkits import installer_layout

SUPPORT = REPOSITORY / "tests/support"


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, settings):
    """An empty folder with a cache of its own."""

    def make():
        top = tmp_path_factory.mktemp("project")
        (top / "root").mkdir()
        # An earlier run of the tests may have had the same path.
        shutil.rmtree(run_folder(settings, top / "root"), ignore_errors=True)
        return Project(top / "root", clean_environment(top / "cache"))

    return make


@pytest.fixture
def empty(new_project):
    return new_project()


@pytest.fixture
def project(new_project):
    return new_project().create()


@pytest.fixture(scope="session")
def settings():
    return read_settings({}, os.environ, models.ProjectTable(), REPOSITORY)


@pytest.fixture(scope="session")
def toolkit(settings):
    return make_locator(settings, os.environ, print).choose(None, "", Requirements([named("sm_100f")])).toolkit


@pytest.fixture(scope="session")
def cuda_12(settings):
    return make_locator(settings, os.environ, print).choose("12.9", "", Requirements([named("sm_80")])).toolkit


@pytest.fixture(scope="session")
def installed(toolkit, tmp_path_factory):
    """The toolkit's folder in the layout of NVIDIA's installer."""
    return installer_layout(tmp_path_factory.mktemp("installed") / "cuda", toolkit)


@pytest.fixture(scope="session")
def cuobjdump(settings):
    return Inspector(settings, os.environ, print).tool


@pytest.fixture(scope="session")
def needs():
    def needs(*programs):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        if missing := [name for name in programs if not shutil.which(name, path=path)]:
            pytest.skip(f"{', '.join(missing)} is not installed")

    return needs


@pytest.fixture(scope="session")
def fake_gpus(tmp_path_factory):
    """The environment in which a process sees these GPUs."""
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["gcc", "-shared", "-fPIC", SUPPORT / "fake_driver.c", "-o", folder / "libcuda.so.1"], check=True)
    # A CUDA build of PyTorch warns that it cannot use this driver.
    environ = {"LD_LIBRARY_PATH": str(folder), "PYTHONWARNINGS": "ignore:CUDA initialization"}
    return lambda numbers: environ | {"FAKE_GPUS": numbers}


@pytest.fixture(scope="session")
def use_package(fake_gpus):
    """Runs code that has the project's package `tiny` and sees these GPUs.

    Code that does not name PyTorch runs as if it were not installed. Otherwise tvm-ffi takes seconds to import it.
    """

    def use_package(project, gpus, code, start=False, build="build", **environ):
        environ |= {"PYTHONPATH": f"{project.root / build / 'python'}:{REPOSITORY / 'tests'}", **fake_gpus(gpus)}
        prelude = "import numpy, pytest, tiny\nfrom support.fake_tensor import OnGpu\n"
        if "torch" not in code:
            prelude = "import sys\nsys.modules['torch'] = None\n" + prelude
        return (project.start if start else project.run)(sys.executable, "-c", prelude + code, **environ)

    return use_package


class FakeProject(Project):
    def behave(self, **behaviour):
        self.environ["fake_nvcc"] = json.dumps(
            {"log": str(self.root / "compiles"), "gate": str(self.root / "gate"), **behaviour}
        )
        return self

    def compiles(self):
        log = self.root / "compiles"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def fake(project):
    """A project whose toolkit is the stand-in."""
    home = project.root.with_name("cuda")
    (home / "bin").mkdir(parents=True)
    (home / "lib").mkdir()
    (home / "lib/libcudart_static.a").write_text("!<arch>\n")
    write_tree(home, {"include/dlfcn.h": "", "include/exception": ""})
    programs = dict.fromkeys(
        ("nvcc", "ptxas", "cicc"), f"#!{sys.executable} -IS\n{(SUPPORT / 'fake_nvcc.py').read_text()}"
    )
    programs["cudafe++"] = '#!/bin/sh\nprintf \'\\n#include "%s"\\n\' "${6##*/}" > "$8"\n'
    programs["fatbinary"] = '#!/bin/sh\nfor word; do echo > "${word#*=}"; done\n'
    for name, text in programs.items():
        (home / "bin" / name).write_text(text)
        (home / "bin" / name).chmod(0o755)
    own = {"KERNELKILN_CUDA": str(home), "KERNELKILN_TOOLS": str(home / "tools")}
    return FakeProject(project.root, project.environ | own).behave()


@pytest.fixture
def unchecked(tmp_path):
    """Makes a project use a copy of kernelkiln whose checks let everything fuse."""
    package = tmp_path / "unchecked" / "kernelkiln"
    shutil.copytree(REPOSITORY / "site_scons/kernelkiln", package)
    for module, code in {
        "fusing/check.py": "ALONE_CHECKS.clear(); PAIR_CHECKS.clear(); HEADER_CHECKS.clear()",
        "cut/account.py": "check_sections = check_start_up = lambda *_: None",
        "cut/objections.py": "Objections.first = lambda *_: None",
    }.items():
        with (package / "sharing" / module).open("a") as stream:
            stream.write(f"\n{code}\n")

    def use(project):
        project.environ["PYTHONPATH"] = str(package.parent)
        return project

    return use


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which commands are those of an earlier release."""

    def released(commit):
        old = subprocess.run(["git", "-C", REPOSITORY, "archive", commit, "site_scons"], capture_output=True)
        if old.returncode:
            pytest.skip(f"the checkout does not have the release {commit}")
        folder = tmp_path_factory.mktemp("released")
        subprocess.run(["tar", "-x", "-C", folder], input=old.stdout, check=True)
        environ = {"PYTHONPATH": str(folder / "site_scons")}
        command = [sys.executable, "-c", "import kernelkiln; print(kernelkiln.__file__)"]
        assert str(folder) in subprocess.check_output(command, env=os.environ | environ, text=True)
        return environ

    return released


@pytest.fixture
def store():
    store = HttpStore()
    yield store
    store.close()


@pytest.fixture(scope="session")
def buildbox(needs, tmp_path_factory):
    """A real server of the Remote Execution API. It stays up, and keeps the tools from one test to the next."""
    needs(*servers.PROGRAMS)
    server = servers.Buildbox(tmp_path_factory.mktemp("buildbox"), jobs=3)
    yield server
    server.kill()
