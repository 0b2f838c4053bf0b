"""`dist/hub`, opened by the `kernels` package's own loader. The launchers are host code, on a stand-in driver."""

import hashlib
import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest

from kernelkiln.compilers.gcc.elf import dynamic_needs
from kernelkiln.release.hub.compiler import show_python_headers
from kernelkiln.release.hub.rules import GLIBC, library_problems
from kernelkiln.toolkits.choice import make_locator
from support.projects import REPOSITORY

pytestmark = pytest.mark.slow

TABLE = """
    matrix.targets = { hopper = ["sm_90a"] }
    release = { split = true, hub = { version = 3, license = "MIT", upstream = "git@example.org:tiny.git" } }
"""
FILES = {
    "tiny/__init__.py": "from .kernels import *\nfrom .kernels import __all__\n",
    "kernels/k/amount.cpp": 'extern "C" __attribute__((visibility("default"))) double amount() { return 100; }\n',
    "kernels/k/add.h": """
        #include <stdexcept>
        extern "C" double amount();
        template <int Extra> int add(const double* x, double* y, int n) {
          if (n == 3) throw std::runtime_error(amount() == 100 ? "from the first" : "from the second");
          for (int i = 0; i < n; ++i) y[i] = x[i] + amount() + Extra;
          return 0;
        }
    """,
    "kernels/k/backward.py": "def backward(grad_y):\n    return {'x': grad_y}\n",
    "kernels/k/kernel.toml": """
        headers = ["add.h"]
        sources = ["amount.cpp"]
        params = ["const double* x", "double* y", "int n"]
        call = "add<{{ extra }}>"
        precompile = "extra == 0"
        axes.extra = [0, 1]
        operator.defaults = { extra = 0 }
        operator.backward = "backward.py"
        operator.tensors.x = { shape = ["n"] }
        operator.tensors.y = { shape = ["n"], written = true }
    """,
}


def as_the_hub_caches_it(repository, cache):
    """Each file is a link to a blob that is named by its hash."""
    (cache / "blobs").mkdir(parents=True)
    for file in filter(lambda path: path.is_file(), repository.rglob("*")):
        blob = shutil.copy(file, cache / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        link = cache / "snapshot" / file.relative_to(repository)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    return cache / "snapshot"


def test_two_versions_load_side_by_side_from_the_hubs_cache(empty, tmp_path, fake_gpus, toolkit):
    torch = pytest.importorskip("torch")
    pytest.importorskip("kernels._internals", reason="the `kernels` package is not installed")
    project = empty.create(TABLE, families=False).write(FILES)
    project.environ = {name: text for name, text in project.environ.items() if name != "CXX"}
    project.run("nox", "-s", "release")
    (variant,) = project.root.glob("dist/hub/build/*")
    metadata = json.loads((variant / "metadata.json").read_text())
    assert (metadata["version"], metadata["backend"]) == (3, {"type": "cuda", "archs": ["9.0a"]})
    assert "y = kernel.k(x, extra=...)  # has a gradient" in (project.root / "dist/hub/README.md").read_text()
    versions = {version for path in variant.rglob("*.so") for version in dynamic_needs(path).versions}
    assert "GLIBC_2.34" not in versions and "GLIBC_2.17" in versions
    first = as_the_hub_caches_it(project.root / "dist/hub", tmp_path / "first")

    project.edit("kernels/k/amount.cpp", "100", "200")
    project.run("nox", "-s", "release")
    # The loader picks a variant by PyTorch's CUDA. Where that does not fit, it can be given the variant's folder.
    fits = (torch.version.cuda or "").split(".")[:2] == toolkit.version.release.split(".")
    inside = "." if fits else f"build/{variant.name}"
    code = f"""
        import concurrent.futures, copy, multiprocessing, operator, os, pathlib, pickle, pytest, runpy, torch
        from kernels import get_local_kernel
        from support.fake_tensor import launch_on_cpu
        places = [pathlib.Path(top, {inside!r}) for top in ({str(first)!r}, "dist/hub")]
        old, new = (get_local_kernel(place.absolute()) for place in places)
        launch_on_cpu(old.k, new.k)
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        os.environ["KERNELKILN_ON_DEMAND"] = "0"
        assert [module.k(x)[0].item() for module in (old, new, old)] == [101, 201, 101]
        assert getattr(torch.ops, {metadata["id"]!r}).k(x)[0].item() == 101
        del os.environ["KERNELKILN_ON_DEMAND"]
        assert [module.k(x, extra=1)[0].item() for module in (old, new)] == [102, 202]
        assert torch.autograd.grad(new.k(x).sum(), x)[0].tolist() == [1, 1]
        for module, message in ((old, "from the first"), (new, "from the second")):
            for extra in (0, 1):
                with pytest.raises(module.LaunchError, match=message):
                    module.k(torch.ones(3, dtype=torch.float64), extra=extra)
        held = [old.k, new.k, new.k.select(extra=0)]
        assert pickle.loads(pickle.dumps(held))[:2] == copy.deepcopy(held)[:2] == held[:2]
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            assert fresh.submit(getattr, held[2], "arch").result() == "sm_90a"
            assert fresh.submit(operator.getitem, held, 0).result() is old.k
        assert runpy.run_path({str(variant / "tiny/__init__.py")!r})["k"] is new.k
    """
    environ = {"PYTHONPATH": str(REPOSITORY / "tests"), "HF_HOME": str(tmp_path), **fake_gpus("90")}
    project.python("-c", textwrap.dedent(code), **environ)

    before = sorted(project.root.glob("dist/**/*.*"))
    project.write({"tiny/extra.py": "import numpy\nimport tiny\n"}).edit("pyproject.toml", '"1.0"', '"2.0"')
    said = project.run("nox", "-s", "release", fails=True)
    assert "tiny/extra.py: it imports numpy" in said and "use a relative import" in said
    assert sorted(project.root.glob("dist/**/*.*")) == before


def test_a_library_that_needs_a_new_glibc_or_a_strangers_library_is_refused(empty):
    empty.write(
        {
            "a.c": "int f(void) { return 1; }",
            "b.c": "int f(void), close_range(); int g() { return f() + close_range(); }",
        }
    )
    empty.run("gcc", "-shared", "a.c", "-o", "libstranger.so")
    empty.run("gcc", "-shared", "-fPIC", "b.c", "-L.", "-lstranger", "-o", "libb.so")
    if "GLIBC_2.34" not in dynamic_needs(empty.root / "libb.so").versions:
        pytest.skip("this machine's glibc is older than 2.34")
    newer, stranger = library_problems(empty.root / "libb.so", ())
    assert "GLIBC_2.34" in newer and "libstranger.so" in stranger
    project = empty.create(TABLE)
    assert "name no compiler" in project.run("nox", "-s", "release", "--", "cxx=g++", fails=True)


def test_the_fetched_compiler_reads_debians_python_headers(empty, settings):
    include = next(Path("/usr/include").glob("python3*/Python.h"), None)
    if include is None:
        pytest.skip("the system's Python has no headers")
    compiler = make_locator(settings, os.environ, print).fetcher.compiler_for_glibc(GLIBC)
    show_python_headers(compiler, include.parent)
    empty.write({"a.cpp": "#include <Python.h>\nstatic_assert(__GLIBC_MINOR__ == 28);"})
    empty.run(compiler, f"-I{include.parent}", "-fsyntax-only", "a.cpp")
