"""The examples of docs/ci.md, as far as they run with no container and no GitHub. The store is a local one."""

import itertools
import os
import re
import sys

import pytest
import tomlkit
import yaml

from support.projects import REPOSITORY, blocks
from support.stores import HttpStore

STORE = "s3://builds/kernelkiln"
FILES = {
    "setup.py": "import setuptools as s\ns.setup(name='m', ext_modules=[s.Extension('m', ['a.c', 'b.c'])])",
    "a.c": "int a;\n",
    "b.c": "int b;\n",
    "server.py": "import subprocess\nsubprocess.run(['gcc', '-c', 'a.c'], check=True)\n",
}


@pytest.fixture
def machine(empty, tmp_path):
    # pip reads this as --no-build-isolation.
    empty.write(FILES).environ["PIP_NO_BUILD_ISOLATION"] = "0"
    numbers = itertools.count()

    def machine():
        copy = empty.copy_to(tmp_path / f"machine{next(numbers)}" / "tree")
        copy.environ["KERNELKILN_CACHE"] = str(copy.root.with_name("cache"))
        return copy

    return machine


def kernelkiln_lines(dockerfile):
    return re.findall(r"(?m)^(?:RUN| +) (kernelkiln .*)", dockerfile)


@pytest.mark.slow
def test_the_workflow_with_its_action_and_then_the_dockerfile(machine, tmp_path):
    action, jobs = (
        yaml.safe_load(text) for text in ((REPOSITORY / "action.yml").read_text(), *blocks("docs/ci.md", "yaml"))
    )
    (step,) = [step for step in action["runs"]["steps"] if step.get("name") == "Build"]

    def run_job(name, shard=""):
        runner, given = machine(), jobs["jobs"][name]["steps"][-1]["with"]
        assert given.keys() <= action["inputs"].keys()
        given = given | {"shard": shard, "remote-cache": str(tmp_path / "store")}
        environ = {name: given.get(re.search(r"inputs\.(\S+)", text)[1], "") for name, text in step["env"].items()}
        runner.root.with_name("kernelkiln").symlink_to(sys.prefix)
        output = runner.run("bash", "-e", "-c", step["run"], RUNNER_TEMP=str(runner.root.parent), **environ)
        return re.search(r"compiled (\d) files? in", output)[1], len(list(runner.root.glob("dist/*.whl")))

    assert [run_job("shards", shard) for shard in jobs["jobs"]["shards"]["strategy"]["matrix"]["shard"]] == [
        ("1", 0)
    ] * 2
    assert run_job("wheel") == ("0", 1)
    (line,) = kernelkiln_lines(blocks("docs/ci.md", "dockerfile")[0])
    assert "took 2 from the cache" in machine().run("sh", "-c", line.replace(STORE, str(tmp_path / "store")))


def test_the_servers_image(machine):
    first, second, dockerfile = machine(), machine(), blocks("docs/ci.md", "dockerfile")[1]
    first.run("sh", "-e", "-c", blocks("docs/ci.md", "sh")[1])
    os.rename(first.root / "kernels.tgz", second.root / "kernels.tgz")
    second.run("sh", "-c", *kernelkiln_lines(dockerfile))
    command = [
        word for words in re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", dockerfile) for word in yaml.safe_load(words)
    ]
    assert "took 1 from the cache" in second.run(*command)


def test_cibuildwheels_variables_have_uploaded_all_when_cmake_ends(machine, needs):
    needs("cmake", "ninja")
    table, store, tree = tomlkit.loads(blocks("docs/ci.md", "toml")[0]).unwrap(), HttpStore(), machine()
    tree.environ |= {
        name: text.replace(STORE, store.url)
        for name, text in table["tool"]["cibuildwheel"]["linux"]["environment"].items()
    }
    project = (
        "cmake_minimum_required(VERSION 3.24)\nset(CMAKE_CXX_COMPILER_WORKS 1)\nproject(p CXX)\nadd_library(p a.cpp)\n"
    )
    tree.write({"CMakeLists.txt": project, "a.cpp": "int a;\n"}).run("cmake", "-GNinja", "-Bbuild")
    tree.run("cmake", "--build", "build")
    assert any("/manifests/" in path for path in list(store.entries))
    store.close()
