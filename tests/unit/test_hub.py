"""The hub's names and rules, against the parsers of the `kernels` package."""

import os

import pytest
import yaml

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.library.contents import LinkRole
from kernelkiln.library.record import GroupRecord, LibraryRecord, Record
from kernelkiln.release.hub import repository
from kernelkiln.release.hub.naming import Identity, architectures, read_identity, variant_name
from kernelkiln.release.hub.rules import read_python
from support.projects import REPOSITORY, write_tree


def record(torch=None, flags=(), targets=("sm_80",), file="libk.so"):
    role = LinkRole.ARCH if file == "libk.so" else LinkRole.MODULE
    library = LibraryRecord(file, role, "", [], [GroupRecord("k", list(targets), list(flags), [])])
    return Record(1, "0", "k", "12.9.86", "g++", "release", torch, [], {}, [library])


@pytest.mark.parametrize(
    ("built", "name"),
    [
        (record(), "tvm-ffi01-cu129"),
        (record("2.14.1+cu129"), "torch214-cxx11-cu129"),
        (record("2.6.0", ["-D_GLIBCXX_USE_CXX11_ABI=0"]), "torch26-cxx98-cu129"),
        (record(None, ["-DPy_LIMITED_API=0x03090000"], file="k/_C.abi3.so"), "tvm-ffi01-cu129"),
        (
            record("2.14.1", ["-DPy_LIMITED_API=0x030B0000"], file="k/_C.abi3.so"),
            "torch-2.14-cxx11-cuda-12.9-cpython-3.11-abi3",
        ),
    ],
)
def test_the_loader_reads_a_variants_name(built, name):
    assert variant_name(built) == f"{name}-{os.uname().machine}-linux"
    variants = pytest.importorskip("kernels._internals.variants")
    assert variants.parse_variant(variant_name(built)).variant_str == variant_name(built)


def test_architectures_are_spelled_as_pytorch_spells_them():
    built = record(targets=["sm_100f", "sm_80", "compute_80", "sm_90a", "compute_120"])
    assert architectures(built) == ["8.0+PTX", "9.0a", "10.0f", "12.0+PTX"]


@pytest.mark.parametrize(
    ("hub", "says"),
    [
        ("{}", "hub.license: the hub needs"),
        ('{ license = "Apache 2.0" }', "'Apache 2.0' is not a licence that the hub knows; did you mean 'apache-2.0'"),
        ('{ license = "Proprietary" }', 'write "LicenseRef-NAME"'),
        ('{ license = "MIT OR Apache-2.0" }', "the hub takes one licence"),
        ('{ license = "LicenseRef-" }', "not a licence that the hub knows"),
        ('{ license = "MIT", name = "My_Lib" }', "hub.name: 'My_Lib' is not a valid name"),
        ('{ license = "MIT", version = -1 }', "hub.version"),
        ('{ license = "MIT", version = "1.0" }', "hub.version: expected an integer"),
        ('{ license = "MIT", upstream = "example.org/x" }', "hub.upstream"),
        ('{ licence = "MIT" }', "hub.licence: unknown key; did you mean 'license'"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, hub, says):
    pyproject = f'[tool.kernelkiln]\nlibrary = "my_lib"\nrelease.hub = {hub}'
    write_tree(tmp_path, {"pyproject.toml": pyproject, "kernels/k/kernel.toml": 'call = "f"'})
    with pytest.raises(KilnError, match=says):
        project = load_project(tmp_path)
        read_identity(project, project.table.release.hub)


@pytest.mark.parametrize(
    ("written", "in_card"),
    [
        ('"Apache-2.0"', {"license": "apache-2.0"}),
        ('{ text = "MIT" }', {"license": "mit"}),
        ('"openrail++"', {"license": "openrail++"}),
        ('"GPL-3.0-or-later"', {"license": "gpl-3.0"}),
        ('"LGPL-2.1-only"', {"license": "lgpl-2.1"}),
        ('"LGPL-2.0-only"', {"license": "lgpl"}),
        ('"GPL-2.0+"', {"license": "gpl-2.0"}),
        ('"GFDL-1.3-no-invariants-or-later"', {"license": "gfdl"}),
        ('"ODbL-1.0"', {"license": "odbl"}),
        ('"LGPLLR"', {"license": "lgpl-lr"}),
        ('"BUSL-1.1"', {"license": "other", "license_name": "busl-1.1"}),
        ('"LicenseRef-Acme-EULA"', {"license": "other", "license_name": "acme-eula"}),
    ],
)
def test_the_card_names_the_projects_licence_as_the_hub_does(tmp_path, written, in_card):
    pyproject = f'[project]\nname = "lib"\nlicense = {written}\n[tool.kernelkiln]\nrelease.hub = {{}}'
    write_tree(tmp_path, {"pyproject.toml": pyproject, "kernels/k/kernel.toml": 'call = "f"'})
    project = load_project(tmp_path)
    card = repository.card_text(project, read_identity(project, project.table.release.hub))
    assert yaml.safe_load(card.split("---")[1]) == {"library_name": "kernels", **in_card}


@pytest.mark.parametrize(
    ("source", "says", "dependencies"),
    [
        ("import os.path, torch\nfrom . import a\nfrom einops import b", None, {"einops"}),
        ("try:\n import numpy, einops\nexcept ImportError:\n pass", None, set()),
        ("import typing\nif typing.TYPE_CHECKING:\n import numpy", None, set()),
        ("if TYPE_CHECKING:\n pass\nelse:\n import numpy", "imports numpy", set()),
        ("try:\n pass\nexcept ImportError:\n import numpy", "imports numpy", set()),
        ("def f():\n from mylib.other import g", "use a relative import", set()),
        ("match 1:\n case 1: pass", "valid in Python 3.9", set()),
    ],
)
def test_a_python_file_imports_only_what_the_hub_allows(tmp_path, source, says, dependencies):
    (tmp_path / "a.py").write_text(source)
    problems, found = read_python(tmp_path / "a.py", "mylib", (3, 9))
    assert (found, [says in problem for problem in problems]) == (dependencies, [True] if says else [])


def test_the_generated_package_keeps_to_those_rules():
    paths = list((REPOSITORY / "site_scons/kernelkiln/runtime").glob("_*.py"))
    assert paths and not [problem for path in paths for problem in read_python(path, "mylib", (3, 9))[0]]


def test_other_variants_of_this_version_stay_and_so_does_the_users_own_card(tmp_path):
    variants = {"same": 2, "other": 2, "older": 1}
    write_tree(tmp_path, {f"hub/build/{name}/metadata.json": f'{{"version": {n}}}' for name, n in variants.items()})
    write_tree(tmp_path, {"hub/README.md": "mine", "hub/build/same/stale.py": "", "new/build/same/fresh.py": ""})
    repository.deliver(tmp_path / "new", tmp_path / "hub", "card", Identity("k", 2, "MIT", ""))
    files = sorted(path.relative_to(tmp_path / "hub/build").as_posix() for path in tmp_path.glob("hub/build/*/*"))
    assert files == ["other/metadata.json", "same/fresh.py"]
    assert (tmp_path / "hub/README.md").read_text() == "mine"
