import hashlib
import json
import re
import shutil
import site
import sys
import tarfile
import zipfile
from xml.etree import ElementTree

import pytest
import tomlkit

from support.projects import HEADER, REPOSITORY, manifest

BACKEND = '[build-system]\nrequires = ["kernelkiln"]\nbuild-backend = "kernelkiln.build"\n'
PIP = ("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "-v")


@pytest.fixture
def matrix(new_project, toolkit):
    def matrix(cuda=(), more=""):
        versions = json.dumps([*cuda, toolkit.version.release])
        table = f'matrix.cuda = {versions}\nmatrix.targets = {{ ampere = ["sm_80"], blackwell = ["sm_100a"] }}\n{more}'
        return new_project().create(table).write({"kernels/fill/kernel.toml": manifest([1, 2])})

    return matrix


def verdicts(project):
    return [cell["verdict"] for cell in json.loads((project.root / "build/matrix/results.json").read_text())["cells"]]


@pytest.mark.slow
def test_with_no_gpu_a_session_is_never_a_success(matrix, fake_gpus):
    project = matrix(["12.6"])
    project.environ |= fake_gpus("")
    output = project.run("nox", "-s", "test-blackwell")
    assert "skipped: compiled, not run" in output
    assert "sm_100a needs CUDA 12.8" in output
    assert "successful" not in output
    assert verdicts(project) == ["impossible", "compiled only"]
    assert ElementTree.parse(project.root / "build/matrix/junit.xml").getroot().get("skipped") == "2"
    assert "--compile-only" in project.run("nox", "-s", "test-blackwell", fails=True, CI="true")
    project.run("nox", "-s", "test-blackwell", "--", "--compile-only", CI="true")
    cells = project.json("matrix")
    assert (len(cells["include"]), [cell["why"] for cell in cells["impossible"]]) == (3, ["sm_100a needs CUDA 12.8"])
    project.run("nox", "-s", cells["include"][-1]["session"])


@pytest.mark.slow
def test_with_a_fitting_gpu_the_tests_decide(matrix, fake_gpus):
    test = """
        import pytest

        @pytest.mark.kiln_family("fill")
        def test_it(kiln_library, kiln_kernel, kiln_instance):
            with pytest.raises(kiln_library.LaunchError, match=f"status {kiln_instance.values['n']}"):
                kiln_kernel(None)
    """
    project = matrix().write({"tests/test_fill.py": test, "tiny/__init__.py": "MINE = 1"})
    project.environ |= fake_gpus("86")
    assert "2 tests on sm_80" in project.run("nox", "-s", "test-ampere", "test-blackwell")
    assert verdicts(project) == ["passed", "compiled only"]
    build = next(project.root.glob("build/matrix/*-blackwell"))
    assert "2 skipped" in project.python("-m", "pytest", f"--kiln-build={build}")
    project.edit("tests/test_fill.py", "status {", "status 9{")
    project.run("nox", "-s", "test-ampere", fails=True)
    assert verdicts(project) == ["failed"]


@pytest.mark.slow
def test_two_toolkits_side_by_side(matrix):
    project = matrix(["12.9"])
    project.run("nox", "-s", "test-blackwell", "--", "--compile-only")
    records = sorted(project.root.glob("build/matrix/*/python/tiny/kernels/record.json"))
    assert json.loads(records[0].read_text())["cuda"].startswith("12.9.")
    assert set(verdicts(project)) == {"compiled only"}


@pytest.mark.slow
def test_releases_are_byte_identical(matrix, tmp_path):
    first = matrix(more="release.split = true").write({"tiny/__init__.py": "MINE = 1\n"})
    first.edit("kernels/fill/fill.cuh", "#pragma once", "#include <cassert>\nnamespace { __device__ int hidden; }")
    first.edit("kernels/fill/fill.cuh", "N * 1001;", "N + hidden++; assert(out);")
    second = first.copy_to(tmp_path / "another place")
    first.run("nox", "-s", "release", "--", "jobs=1", "memory=400M")
    second.run("nox", "-s", "release", "--", "jobs=2", "cache=off", "fuse=off")
    sums = (first.root / "dist/SHA256SUMS").read_text()
    assert sums == (second.root / "dist/SHA256SUMS").read_text()
    files = dict(reversed(line.split("  ")) for line in sums.splitlines())
    assert all(
        hashlib.sha256((first.root / "dist" / name).read_bytes()).hexdigest() == value for name, value in files.items()
    )
    wheels = [
        re.fullmatch(r"(\w+)-1\.0\+cu\d+-py3-none-manylinux_2_\d+_\w+\.whl", name)
        for name in files
        if name.endswith(".whl")
    ]
    assert [wheel[1] for wheel in wheels] == ["tiny", "tiny_sm_100a", "tiny_sm_80"]
    assert {"release.json", "tiny-1.0.tar.gz"} <= set(files)
    with tarfile.open(first.root / "dist/tiny-1.0.tar.gz") as sdist:
        requires = tomlkit.load(sdist.extractfile("tiny-1.0/pyproject.toml"))["build-system"]["requires"]
    assert all(re.match("kernelkiln @ (?!file:)", entry) for entry in requires)
    tag = re.search(r"manylinux_2_\d+", wheels[2][0])[0]
    assert f'"{tag}_' in first.python("-m", "auditwheel", "show", f"dist/{wheels[2][0]}")

    place = tmp_path / "site"
    first.python(*PIP, "--target", place, *(f"dist/{wheel[0]}" for wheel in wheels[:2]))
    code = "import tiny.kernels; print(tiny.MINE, tiny.kernels.instances()[0].built)"
    assert first.python("-I", "-c", f"import sys; sys.path.insert(0, {str(place)!r}); {code}") == "1 ('sm_100a',)\n"


def rewritten(wheel, name, change):
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(wheel.parent.with_name(name), "w") as new:
        for member in old.namelist():
            new.writestr(member, change(member, old))
    return new.filename


@pytest.mark.slow
def test_the_audit_fails_on_what_must_not_ship(project):
    project.scons("arch=8.0 10.0a", "wheel")
    (wheel,) = (project.root / "dist").iterdir()
    (audit,) = project.json("audit", wheel)["audits"]
    assert [gpu for gpu, fit in audit["gpus"]["fill"].items() if fit == "cubin"] == [
        "sm_80",
        "sm_86",
        "sm_89",
        "sm_100",
    ]
    assert set(audit["sizes"]["fill"]) == {"sm_80", "sm_100a"}

    swapped = rewritten(wheel, wheel.name, lambda member, old: old.read(member.replace("sm_100a.so", "sm_80.so")))
    assert "the sm_100a cubin is missing" in project.kiln("audit", swapped, fails=True)
    too_old = rewritten(
        wheel, re.sub(r"manylinux_2_\d+", "manylinux_2_5", wheel.name), lambda member, old: old.read(member)
    )
    assert "promises systems that it does not load on" in project.kiln("audit", too_old, fails=True)
    project.library("sm_100a").unlink()
    assert "the file is missing" in project.kiln("audit", fails=True)
    project.edit("pyproject.toml", "arch =", 'release.max-size = "10K"\narch =')
    assert "over the limit of 10 KiB" in project.kiln("audit", wheel, fails=True)


@pytest.mark.parametrize(
    ("header", "more", "says"),
    [
        (
            HEADER.replace("{ out[", "{\n#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nout[").replace(
                "1001; }", "1001;\n#endif\n}"
            ),
            "",
            "empty stub on sm_120",
        ),
        (
            f"int lost();\n{HEADER}".replace("return N", "return lost()"),
            'link = ["-Wl,-z,undefs"]',
            "1 undefined symbol: _Z4lostv",
        ),
        (HEADER, 'flags = ["-lineinfo"]', "it holds build paths"),
        (HEADER, 'link = ["-Wl,-rpath,/my/build"]', "searches for libraries in a build path"),
    ],
    ids=["stub", "undefined", "paths", "rpath"],
)
def test_the_audit_fails_on_a_bad_build(project, header, more, says):
    project.write({"kernels/fill/fill.cuh": header, "kernels/fill/kernel.toml": manifest([1], more)}).scons(
        "arch=12.0", "launcher=env"
    )
    assert says in project.kiln("audit", fails=True)


@pytest.fixture
def package(project):
    files = {
        "tiny/__init__.py": "from .kernels import *\nMINE = 1\n",
        "pyproject.toml": BACKEND + (project.root / "pyproject.toml").read_text(),
    }
    return project.write(files)


def installed(project, place, code="len(tiny.instances()), tiny.MINE, *tiny.instances()[0].built"):
    script = f"import site; site.addsitedir({str(place)!r}); import tiny; tiny.load(); print({code})"
    return project.python("-I", "-W", "ignore:CUDA initialization", "-c", script).split()


@pytest.mark.slow
def test_pip_installs_and_a_second_time_compiles_nothing(package, tmp_path):
    assert package.python(*PIP, "--target", tmp_path / "a", ".", "-C", "arch=9.0a").compiled == 4
    assert installed(package, tmp_path / "a") == ["4", "1", "sm_90a"]
    package.python("-m", "build", "--no-isolation", "--sdist")
    output = package.python(
        *PIP, "--target", tmp_path / "b", "dist/tiny-1.0.tar.gz", TORCH_CUDA_ARCH_LIST="9.0a", MAX_JOBS="1"
    )
    assert ("took 4 from the cache" in output, "1 job at once (from MAX_JOBS)" in output, output.compiled) == (
        True,
        True,
        0,
    )
    assert "did you mean 'arch'" in package.python(*PIP, "--target", tmp_path / "c", ".", "-C", "arhc=9.0a", fails=True)


def test_an_editable_install_follows_the_checkout(package, tmp_path):
    package.run(
        "uv",
        "pip",
        "install",
        "--offline",
        "--no-build-isolation",
        "--no-deps",
        "--python",
        sys.executable,
        "--target",
        tmp_path,
        "-e",
        ".",
    )
    package.edit("tiny/__init__.py", "MINE = 1", "MINE = 22")
    package.write({"kernels/fill/kernel.toml": manifest(range(5))}).scons()
    assert installed(package, tmp_path) == ["5", "22", "sm_80"]


def test_an_installed_wheel_compiles_on_demand(package, tmp_path, fake_gpus):
    package.write({"kernels/fill/kernel.toml": manifest(more='precompile = ["fill_1"]')}).python(
        "-m", "build", "--no-isolation"
    )
    package.python(*PIP, "--target", tmp_path, *package.root.glob("dist/*.whl"))
    shutil.rmtree(package.root / "kernels")
    package.environ |= fake_gpus("80")
    assert installed(package, tmp_path, "tiny.fill.select(n=3).arch") == ["sm_80"]


@pytest.mark.slow
def test_kernelkiln_installs_from_git_and_works_in_another_folder(empty, tmp_path):
    checkout = empty.root.with_name("checkout")
    shutil.copytree(REPOSITORY / "site_scons", checkout / "site_scons", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, checkout)
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "."],
    ):
        empty.run("git", "-C", checkout, *words)
    empty.python("-m", "venv", "--without-pip", tmp_path)
    # The dependencies are borrowed from this environment, whose own .pth files stay unread.
    next(tmp_path.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = tmp_path / "bin/python"
    empty.run(python, *PIP, "--ignore-installed", f"git+file://{checkout}")
    assert empty.run(python, "-c", "import kernelkiln; print(kernelkiln.__file__)").startswith(str(tmp_path))
    empty.run(tmp_path / "bin/kernelkiln", "init")
    assert empty.run(python, "-m", "SCons", "arch=sm_90a", "-j", "auto").compiled == 4
    empty.run(tmp_path / "bin/kernelkiln", "report")
