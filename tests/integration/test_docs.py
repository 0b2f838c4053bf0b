import re

import pytest

from kernelkiln.toolkits.gpus import gpu_numbers
from support.projects import REPOSITORY, Project, blocks


@pytest.mark.slow
def test_the_tutorial_runs_as_written(empty):
    output = empty.run("bash", "-e", "-c", "".join(blocks("docs/tutorial.md", "sh")))
    assert re.findall(r"compiled (\d+) instances? in", output)[:3] == ["8", "1", "1"]
    assert "compiled, not run" in output
    if 90 in gpu_numbers():
        empty.python("-m", "zipfile", "-e", *empty.root.glob("mylib/dist/*.whl"), "site")
        empty.python("-c", "import sys; sys.path[0] = 'site'\n" + blocks("docs/tutorial.md", "python")[0])
    project = Project(empty.root / "mylib", empty.environ)
    with (project.root / "kernels/scale/kernel.toml").open("a") as manifest:
        manifest.write("\n" + blocks("docs/tutorial.md", "toml")[0])
    if 90 in gpu_numbers():
        assert "scale: kept" in project.run("bash", "-e", "-c", blocks("docs/tutorial.md", "bash")[0])
        project.python("-c", "import sys; sys.path[0] = 'build/python'\n" + blocks("docs/tutorial.md", "python")[1])
        (empty.root / "kernelkiln").symlink_to(REPOSITORY)
        project.run("bash", "-e", "-c", blocks("docs/tutorial.md", "bash")[1])
        project.python("-c", "import sys; sys.path[0] = 'build/python'\n" + blocks("docs/tutorial.md", "python")[2])
    else:
        project.scons("arch=sm_90a")
        assert "mylib_call_scale(const char* axis_mode" in (project.root / "build/include/mylib.h").read_text()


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
