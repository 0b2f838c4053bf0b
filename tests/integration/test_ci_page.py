"""The recipes of docs/ci.md and of "Always on", as far as they run with no container and no GitHub.

The store is a local one. pip's isolation is left on, so those with pip download their build's requirements.
"""

import importlib.metadata
import itertools
import os
import re
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomlkit
import yaml

from support.foreign import returned
from support.projects import REPOSITORY, blocks
from support.stores import HttpStore

STORE = "s3://builds/kernelkiln"
SOURCES = {f"{name}.cu": f'extern "C" int {name}() {{ return {value}; }}\n' for value, name in enumerate("ab", 1)}
SETUP = """
    import importlib.util, setuptools, subprocess, sys
    assert not importlib.util.find_spec("kernelkiln"), "the build is not isolated"
    if "bdist_wheel" in sys.argv:
        subprocess.run(["make", "-j2"], check=True)
    setuptools.setup(name="m", version="1", packages=["m"], package_data={"m": ["*.so"]})
"""
FILES = {
    **SOURCES,
    "pyproject.toml": '[build-system]\nrequires = ["setuptools"]\n',
    "setup.py": SETUP,
    "m/__init__.py": "",
    "Makefile": "m/m.so: a.o b.o ; nvcc -shared $^ -o $@\n%.o: %.cu ; nvcc -Xcompiler=-fPIC -c $<\n",
    "server.py": "import subprocess\nsubprocess.run(['nvcc', '-c', 'a.cu'], check=True)\n",
}
SCIKIT_BUILD = """
    [build-system]
    requires = ["scikit-build-core"]
    build-backend = "scikit_build_core.build"
    [project]
    name = "m"
    version = "1"
"""
CMAKE = "cmake_minimum_required(VERSION 3.24)\nproject(m CUDA)\n%s\nadd_library(m SHARED a.cu b.cu)\n"
CMAKE += "install(TARGETS m DESTINATION .)\n"
ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())


@pytest.fixture
def machine(empty, toolkit, tmp_path):
    empty.write(FILES).environ |= {"LIBRARY_PATH": ":".join(toolkit.library_dirs), "CUDACXX": f"{toolkit.bin}/nvcc"}
    numbers = itertools.count()

    def machine():
        copy = empty.copy_to(tmp_path / f"machine{next(numbers)}" / "tree")
        copy.environ["KERNELKILN_CACHE"] = str(copy.root.with_name("cache"))
        return copy

    return machine


def compiled(output):
    return int(re.search(r"compiled (\d+) files? in", output)[1])


def results_of_wheel(tree):
    zipfile.ZipFile(*tree.root.rglob("*.whl")).extractall(unpacked := tree.root.with_name("wheel"))
    return returned(*unpacked.rglob("*.so"), "a", "b")


def kernelkiln_lines(dockerfile):
    return re.findall(r"(?m)^(?:RUN| +) (kernelkiln .*)", dockerfile)


def run_step(runner, name, values, **environ):
    """One of the action's. `values` has those of its expressions."""
    (step,) = [step for step in ACTION["runs"]["steps"] if step.get("name") == name]
    environ |= {key: values.get(text.strip("${} "), "") for key, text in step["env"].items()}
    return runner.run("bash", "-eo", "pipefail", "-c", step["run"], RUNNER_TEMP=str(runner.root.parent), **environ)


def run_action(runner, given, **environ):
    assert given.keys() <= ACTION["inputs"].keys()
    runner.root.with_name("kernelkiln").symlink_to(sys.prefix)
    values = {f"inputs.{name}": text for name, text in given.items()}
    values["steps.key.outputs.folder"] = runner.environ.pop("KERNELKILN_CACHE")
    return run_step(runner, "Build", values, **environ)


@pytest.mark.slow
def test_the_first_example(machine, tmp_path):
    setting, shard, last = blocks("docs/ci.md", "sh")[0].replace(STORE, str(tmp_path / "store")).splitlines()
    lines = [shard.replace("2/4", f"{number}/2") for number in (1, 2)]
    assert [compiled(machine().run("sh", "-c", f"{setting}\n{line}")) for line in lines] == [1, 1]
    assert compiled((tree := machine()).run("sh", "-c", f"{setting}\n{last}")) == 0
    assert results_of_wheel(tree) == [1, 2]


@pytest.mark.slow
def test_the_workflow_with_its_action_and_then_the_dockerfile(machine, tmp_path):
    jobs, store = yaml.safe_load(*blocks("docs/ci.md", "yaml"))["jobs"], str(tmp_path / "store")

    def run_job(runner, name, shard=""):
        given = jobs[name]["steps"][-1]["with"] | {"shard": shard, "remote-cache": store}
        return compiled(run_action(runner, given))

    shards, last, image = jobs["shards"]["strategy"]["matrix"]["shard"], machine(), machine()
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run_job, [machine(), machine()], ["shards"] * 2, shards)) == [1, 1]
    assert run_job(last, "wheel") == 0
    (line,) = kernelkiln_lines(blocks("docs/ci.md", "dockerfile")[0])
    assert "took 2 from the cache" in image.run("sh", "-c", line.replace(STORE, store))
    assert results_of_wheel(last) == results_of_wheel(image) == [1, 2]


def test_the_action_exports_nothing_into_the_build(machine):
    runner = machine()
    run_action(runner, {"run": "env -0 > seen", "deadline": "1h"}, TORCH_NO_COMPILER_WRAPPER="1")
    names = {variable.partition("=")[0] for variable in (runner.root / "seen").read_text().split("\0")[:-1]}
    given = {*runner.environ, "RUNNER_TEMP", "TORCH_NO_COMPILER_WRAPPER", "_", "PWD", "SHLVL"}
    assert names - given == {"LD_PRELOAD", "KERNELKILN_RUN_SOCKET"}


def test_each_cell_of_a_matrix_has_its_own_key_unless_they_name_one(machine):
    runner = machine()

    def start_of_key(matrix, key=""):
        (output := runner.root / "output").unlink(missing_ok=True)
        run_step(runner, "Key", {"toJSON(matrix)": matrix, "inputs.cache-key": key}, GITHUB_OUTPUT=str(output))
        return re.search(r"(?m)^start=([\w-]+)$", output.read_text())[1]

    assert start_of_key('{"cuda": 12}') == start_of_key('{"cuda": 12}') != start_of_key('{"cuda": 13}')
    assert start_of_key("12", "a, $b") == start_of_key("13", "a, $b") != start_of_key("13", "a")


def test_the_servers_image(machine):
    first, second, dockerfile = machine(), machine(), blocks("docs/ci.md", "dockerfile")[1]
    first.run("sh", "-e", "-c", blocks("docs/ci.md", "sh")[-1])
    os.rename(first.root / "kernels.tgz", second.root / "kernels.tgz")
    second.run("sh", "-c", *kernelkiln_lines(dockerfile))
    command = [
        word for words in re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", dockerfile) for word in yaml.safe_load(words)
    ]
    assert "took 1 from the cache" in second.run(*command)


def test_a_launcher_starts_where_pip_hides_its_packages(machine):
    backend = (
        "import os\ndef build_wheel(*_, **__):\n    os.execlp('kernelkiln', 'k', 'launch', 'nvcc', '-c', 'a.cu')\n"
    )
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    tree = machine().write({"backend.py": backend, "pyproject.toml": pyproject})
    tree.start("pip", "wheel", "--no-index", "--no-deps", ".").communicate()
    assert (tree.root / "a.o").exists()


@pytest.mark.slow
def test_cibuildwheels_variables_have_uploaded_all_when_pip_ends(machine, needs):
    needs("cmake", "ninja")
    table, store = tomlkit.loads(blocks("docs/ci.md", "toml")[0]).unwrap(), HttpStore()
    variables = table["tool"]["cibuildwheel"]["linux"]["environment"]
    first, second = (machine().write({"pyproject.toml": SCIKIT_BUILD, "CMakeLists.txt": CMAKE % ""}) for _ in "12")
    first.run("pip", "wheel", ".", **{name: text.replace(STORE, store.url) for name, text in variables.items()})
    assert results_of_wheel(first) == [1, 2]
    assert "gave 2 objects" in second.kiln("run", f"remote_cache={store.url}", "paths=any", "--", "pip", "wheel", ".")
    store.close()


@pytest.mark.slow
def test_always_on_in_cmake(machine, needs):
    needs("cmake", "ninja")
    files = {"pyproject.toml": SCIKIT_BUILD, "CMakeLists.txt": CMAKE % blocks("docs/run.md", "cmake")[0]}
    (tree := machine().write(files)).run("pip", "wheel", ".")
    assert results_of_wheel(tree) == [1, 2] and tree.json("cache")["instances"] == 2


def wheel_that_leads_to_pytorch(folder):
    """It spares the download of gigabytes. kernelkiln is still found only through the build's requirements."""
    installed = importlib.metadata.distribution("torch")
    name = f"torch-{installed.version}"
    with zipfile.ZipFile(wheel := Path(folder, f"{name}-py3-none-any.whl"), "w") as archive:
        archive.writestr("torch.pth", str(installed.locate_file("")))
        archive.writestr(
            f"{name}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {installed.version}"
        )
        archive.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}.dist-info/RECORD", "")
    return wheel


@pytest.mark.slow
def test_always_on_in_setup_py(machine, toolkit, tmp_path):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    pyproject = blocks("docs/run.md", "toml")[0].replace("URL", REPOSITORY.as_uri())
    pyproject = pyproject.replace('"torch"', f'"torch @ {wheel_that_leads_to_pytorch(tmp_path).as_uri()}"')
    # A CPU build of PyTorch does not look for a toolkit by itself.
    setup = "import torch.version, torch.utils.cpp_extension as extension\nfrom setuptools import Extension, setup\n"
    setup += f"extension.CUDA_HOME, torch.version.cuda = {toolkit.root!r}, {toolkit.version.release!r}\n"
    module = 'name="m", packages=[], ext_modules=[Extension("k", ["a.cu", "b.cu"], libraries=["cudart_static"])]'
    setup += blocks("docs/run.md", "python")[0].replace("...", module)
    (tree := machine().write({"pyproject.toml": pyproject, "setup.py": setup})).run(
        "pip", "wheel", ".", TORCH_CUDA_ARCH_LIST="8.0", TORCH_NO_COMPILER_WRAPPER="1"
    )
    assert results_of_wheel(tree) == [1, 2] and tree.json("cache")["instances"] == 2
