import socket
import subprocess

import pytest

from kernelkiln.frontends.manifest.expand import expand
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.model.version import Version
from kernelkiln.toolkits import spelling
from support.projects import write_tree

CUDA_13 = [f"sm_{number}" for number in (75, 80, 86, 87, 88, 89, 90)] + ["sm_90a"]
CUDA_13 += [f"sm_{number}{suffix}" for number in (100, 103, 110, 120, 121) for suffix in ("", "a", "f")]


@pytest.fixture(autouse=True)
def no_processes_or_downloads(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a unit test started a process or opened a connection")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(autouse=True)
def no_settings_of_the_users(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/nonexistent")


@pytest.fixture
def supported():
    return tuple(CUDA_13)


@pytest.fixture
def load(tmp_path):
    """A project whose one family, `k`, has this manifest."""

    def load(manifest, files=(), table=""):
        pyproject = f'[tool.kernelkiln]\nlibrary = "lib"\n{table}'
        return load_project(
            write_tree(tmp_path, {"pyproject.toml": pyproject, "kernels/k/kernel.toml": manifest, **dict(files)})
        )

    return load


@pytest.fixture
def expanded():
    def expanded(project, arch, cuda="13.0"):
        return expand(project.families, spelling.parse(arch).targets, Version(cuda), CUDA_13)

    return expanded
