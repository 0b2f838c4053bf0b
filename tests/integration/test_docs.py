import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from kernelkiln.frontends.adopt.starter import FIRST_FAMILY
from kernelkiln.toolkits.gpus import gpu_numbers
from support.foreign import cuda_files, returned
from support.projects import REPOSITORY, blocks

# In the tutorial, a block of `sh` needs no GPU, and one of `bash` or `python` does. The first three each install.
TUTORIAL = re.findall(r"^```(\w*)\n(.*?)^```", (REPOSITORY / "docs/tutorial.md").read_text("utf-8"), re.M | re.S)
INSTALLS = dict(zip(("uv", "pipx", "pip"), (text for _, text in TUTORIAL), strict=False))
STEPS = TUTORIAL[len(INSTALLS) :]
README_INSTALL, README_RUN, README_MANIFESTS, README_CHECKOUT = blocks("README.md", "sh")
SETUP_PY = """
    import os, subprocess
    from setuptools import Extension, setup
    from setuptools.command.build_ext import build_ext

    class WithNvcc(build_ext):
        def build_extension(self, extension):
            os.makedirs(self.build_lib, exist_ok=True)
            subprocess.run(["nvcc", "-Xcompiler=-fPIC", "-c", "src/k1.cu"], check=True)
            subprocess.run(["nvcc", "-shared", "k1.o", "-o", f"{self.build_lib}/k1.so"], check=True)

    setup(name="k1", packages=[], ext_modules=[Extension("k1", [])], cmdclass={"build_ext": WithNvcc})
"""


@pytest.fixture
def beside_a_checkout(empty):
    for name in ("site_scons", "kernels"):
        shutil.copytree(REPOSITORY / name, empty.root / "kernelkiln" / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, empty.root / "kernelkiln")
    return empty


@pytest.fixture
def newcomer(beside_a_checkout, needs, tmp_path):
    """Nothing of this environment is on PATH but uv and Python."""
    needs("uv")
    project, commands, own = beside_a_checkout, tmp_path / "bin", str(Path(sys.executable).parent)
    commands.mkdir()
    (commands / "uv").symlink_to(shutil.which("uv", path=project.environ["PATH"]))
    (commands / "python3").symlink_to(os.path.realpath(sys.executable))
    others = [folder for folder in project.environ["PATH"].split(os.pathsep) if folder != own]
    project.environ = {
        name: text for name, text in project.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")
    }
    project.environ |= dict.fromkeys(("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"), str(commands))
    project.environ |= {name: str(tmp_path / name) for name in ("UV_TOOL_DIR", "PIPX_HOME", "XDG_DATA_HOME")}
    project.environ |= {"PATH": os.pathsep.join([str(commands), *others]), "UV_PYTHON": str(commands / "python3")}
    return project


def test_the_tutorial_shows_only_what_is_run_or_what_init_writes():
    assert {language for language, _ in TUTORIAL} == {"sh", "bash", "python", "toml"}
    assert all(text in FIRST_FAMILY["kernels/scale/kernel.toml"] for text in blocks("docs/tutorial.md", "toml"))


@pytest.mark.slow
@pytest.mark.parametrize("installer", INSTALLS)
def test_the_tutorial_runs_as_written_up_to_the_gpu(newcomer, installer):
    """After the first installer, only the first build is repeated."""
    project = newcomer
    if installer == "pipx":
        project.run("uv", "tool", "install", "pipx")
    steps = [text for language, text in STEPS if language == "sh"]
    if installer != "uv":
        steps = [*steps[:2], "nox -s 'test-hopper' -- --compile-only\n"]
    output = project.run("bash", "-e", "-c", "".join([INSTALLS[installer], *steps, "scons arch=sm_90a\n"]))
    assert "compiled 8 instances" in output and "compiled, not run" in output
    if installer == "uv":
        assert re.findall(r"compiled (\d+) instances? in", output)[:3] == ["8", "1", "1"]
        assert "{'mode': ('plain', 'relu'), 'block': (128, 256, 1024)}" in output
        assert "mylib_call_scale(const char* axis_mode" in (project.root / "mylib/build/include/mylib.h").read_text()


@pytest.mark.slow
def test_the_tutorial_runs_as_written_on_a_gpu(beside_a_checkout):
    """In this environment, and without the steps that need a package index."""
    if 90 not in gpu_numbers():
        pytest.skip("it needs a Hopper GPU")
    steps = (
        f"python - <<'EOF'\n{text}EOF\n" if language == "python" else text
        for language, text in STEPS
        if language != "toml" and "pip install" not in text
    )
    assert "scale: kept" in beside_a_checkout.run("bash", "-e", "-c", "".join(steps))


def test_the_manuals_manifest_plans_as_it_says(empty):
    empty.create(families=False).write({"kernels/gemm/kernel.toml": blocks("docs/manifests.md", "toml")[0]})
    plan = empty.json("plan", "arch=9.0a")
    assert [instance["name"] for instance in plan["instances"]] == ["gemm_fp16_128", "gemm_bf16_128"]
    assert plan["skipped"][0]["why"] == "it spills"


@pytest.mark.slow
def test_the_readme_runs_as_written(newcomer, installed, needs):
    needs("cmake")
    newcomer.run("bash", "-ec", f"cd kernelkiln\n{README_INSTALL}")
    output = newcomer.run("bash", "-ec", f"mkdir mylib; cd mylib\n{README_MANIFESTS}")
    assert "compiled, not run" in output and list(newcomer.root.glob("mylib/dist/*.whl"))

    cmake = "cmake_minimum_required(VERSION 3.18)\nproject(k CUDA)\nadd_library(k SHARED src/k2.cu)\n"
    newcomer.write(cuda_files(2) | {"setup.py": SETUP_PY, "CMakeLists.txt": cmake})
    set_up = "python3 -m venv env; . env/bin/activate; pip install -q setuptools wheel; cmake -Bbuild"
    tools = {"PATH": f"{installed}/bin:{newcomer.environ['PATH']}", "CUDAARCHS": "80"}
    output = newcomer.run("bash", "-ec", f"{set_up}\n{README_RUN}", **tools)
    assert output.count("compiled 1 file in") == 2 and "took 1 from the cache" in output and "critical path" in output
    assert returned(newcomer.root / "build/libk.so", "k2") == [2]
    assert returned(next(newcomer.root.glob("env/lib/*/site-packages/k1.so")), "k1") == [1]


def test_ci_runs_the_readmes_test_command():
    """The line before it is run by `test_the_main_job`."""
    _main_job, tests = README_CHECKOUT.splitlines()
    assert tests in (REPOSITORY / ".ci/run").read_text()


def test_links_lead_somewhere():
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
