import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from kernelkiln.frontends.adopt.starter import FIRST_FAMILY
from kernelkiln.toolkits.gpus import gpu_numbers
from support.projects import REPOSITORY, blocks

# In the tutorial, a block of `sh` needs no GPU, and one of `bash` or `python` does. The first three each install.
TUTORIAL = re.findall(r"^```(\w*)\n(.*?)^```", (REPOSITORY / "docs/tutorial.md").read_text("utf-8"), re.M | re.S)
INSTALLS = dict(zip(("uv", "pipx", "pip"), (text for _, text in TUTORIAL), strict=False))
STEPS = TUTORIAL[len(INSTALLS) :]


@pytest.fixture
def beside_a_checkout(empty):
    for name in ("site_scons", "kernels"):
        shutil.copytree(REPOSITORY / name, empty.root / "kernelkiln" / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, empty.root / "kernelkiln")
    return empty


def test_the_tutorial_shows_only_what_is_run_or_what_init_writes():
    assert {language for language, _ in TUTORIAL} == {"sh", "bash", "python", "toml"}
    assert all(text in FIRST_FAMILY["kernels/scale/kernel.toml"] for text in blocks("docs/tutorial.md", "toml"))


@pytest.mark.slow
@pytest.mark.parametrize("installer", INSTALLS)
def test_the_tutorial_runs_as_written_up_to_the_gpu(beside_a_checkout, needs, tmp_path, installer):
    """Nothing of this environment is on PATH but the installer. After the first, only the first build is repeated."""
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


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in "".join(blocks("README.md", "sh")).splitlines() if "pytest" in line]
    assert command in (REPOSITORY / ".ci/run").read_text()


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
