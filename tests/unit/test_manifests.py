import json
import random
import shutil
from collections import Counter
from pathlib import Path

import jsonschema
import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import decode
from kernelkiln.base.quantities import GIB, parse_size
from kernelkiln.base.toml import read_toml
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.frontends.manifest.select import select
from kernelkiln.report import reference
from kernelkiln.settings import VARIABLES, read_settings
from support.projects import DEMO, REPOSITORY


def test_the_demo_is_pruned_for_each_target(expanded):
    expansion = expanded(load_project(DEMO), "9.0a;10.0a;12.0")
    counts = Counter((instance.variant.family.name, instance.variant.arch) for instance in expansion.instances)
    assert counts == {("gemm", "sm_90a"): 96, ("fp4", "sm_100a"): 6, ("fp4", "sm_120a"): 4}
    assert expansion.notes == ("fp4 needs a suffix: sm_120 becomes sm_120a for it",)
    assert ("gemm", "sm_120", "needs sm_90a") in {(skip.family, skip.arch, skip.why) for skip in expansion.skipped}
    flags = {i.variant.arch: "-maxrregcount=64" in i.variant.options.flags for i in expansion.instances}
    assert flags == {"sm_90a": False, "sm_100a": False, "sm_120a": True}
    assert len(select(expansion, ["gemm_fp16_64_*"], None)) == 24


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"# größe 行列\n{text}".encode(),
        lambda text: f"# größe\n{text}".encode("cp1252"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "non-ascii", "windows-1252", "utf-16"],
)
def test_files_as_people_save_them(tmp_path, expanded, save):
    root = Path(shutil.copytree(DEMO, tmp_path / "demo"))
    for path in root.rglob("*.toml"):
        path.write_bytes(save(path.read_text()))
    saved, clean = (
        [(i.node, i.key, i.variant.options) for i in expanded(load_project(r), "9.0a 12.0").instances]
        for r in (root, DEMO)
    )
    assert saved == clean


@pytest.mark.parametrize("seed", range(5))
def test_text_comes_back_as_it_was_saved(seed):
    chance = random.Random(seed)
    for _ in range(200):
        text = "a = " + "".join(chance.choices("M2 x\n×²éß€—“ÃÂ→行\ud7ff\U0001f600", k=chance.randint(0, 6)))
        assert [decode(text.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16")] == [text] * 3
    assert decode("why = 'M×N — größe'\r\n".encode("cp1252")) == "why = 'M×N — größe'\n"


def test_every_mistake_comes_at_once(load):
    manifest = """
        header = ["k.cuh"]
        min-cuda = 12.8
        params = ["int"]
        flags = ["-arch=sm_80", "-I$(pwd)"]
        call = "f<{{ tiel }}>"
        [axes]
        tile = [1, 1]
        [[exclude]]
        when = "smm > 80"
        [[rule]]
        wen = "true"
    """
    with pytest.raises(KilnError) as caught:
        load(manifest, table="flag = []")
    for line in (
        "pyproject.toml: tool.kernelkiln.flag: unknown key; did you mean 'flags'?",
        "kernels/k/kernel.toml: header: unknown key; did you mean 'headers'?",
        "min-cuda: expected a string, got a float; put it in quotes",
        "params[0]: 'int' is not one parameter",
        "flags[0]: remove '-arch=sm_80'",
        "flags[1]: nvcc would hand $",
        "call: undefined name 'tiel'; did you mean 'tile'?",
        "exclude[0].when: undefined name 'smm'; did you mean 'sm'?",
        "rule[0].wen: unknown key; did you mean 'when'?",
        "two instances are named k_1",
    ):
        assert line in str(caught.value)


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (
            'call = "f"\n[axes]\n' + "".join(f"{axis} = {list(range(1000))}\n" for axis in "abc"),
            "1,000,000,000 instances",
        ),
        ("# " + "x" * 5_000_000, "larger than the limit"),
        ('call = "{% for i in range(90000) %}0123456789{% endfor %}"', "passes the limit"),
        ('call = "{% for i in range(9000) %}{% for j in range(9000) %}{% endfor %}{% endfor %}"', "loops more"),
        ('call = "{{ 9 ** (9 ** 9) }}"', "past the limit"),
        ("call = \"{{ 'x' * 10 ** 12 }}\"", "past the limit"),
        ("call = \"{{ 'x' | center(999999999999) }}\"", "past the limit"),
        ("call = \"{{ '{:999999999999}'.format(1) }}\"", "past the limit"),
        ("call = \"{{ '{a:999999999999}'.format_map({'a': 1}) }}\"", "past the limit"),
        ("call = 'f'\nprecompile = \"'x'.ljust(999999999999)\"", "past the limit"),
        ("call = 'f'\nprecompile = \"1) %}{% if (1\"", "not a valid expression"),
        ("call = 'f'\nprecompile = '1 | nothing'", "No filter named"),
        (
            "call = '{% set n = namespace(s=\"x\") %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}'",
            "past the limit",
        ),
        ("call = \"{{ ''.__class__.__mro__ }}\"", "unsafe"),
        ("call = ", "not valid TOML"),
        ('\ncall =\xa0"f"', r"not valid TOML: .*call =\\xa0"),
        ('call = "f"\narch = ["sm_90a"]', r"sm_80: no kernel is left for it \(k: needs sm_90a\)"),
    ],
    ids=lambda value: value[:25],
)
def test_refusals(load, expanded, manifest, says):
    with pytest.raises(KilnError, match=says):
        expanded(load(manifest), "8.0")


def test_points_rules_and_labels(load, expanded):
    project = load("""
        call = "f<{{ t }}, {{ n }}, {{ stages }}>"
        precompile = "n != 2"
        [axes]
        t = { h = "half" }
        n = [1, 2]
        [[instance]]
        t = { d = "double" }
        n = -3
        [[rule]]
        let = { stages = 2 }
        [[rule]]
        when = "t == 'd' and cuda >= '12.10'"
        let = { stages = 3 }
        [[rule]]
        when = "n == 1 and sm >= 90"
        min-cuda = "13.1"
    """)
    expansion = expanded(project, "8.0 9.0")
    assert {i.name: i.call for i in expansion.instances} == {
        "k_h_1": "f<half, 1, 2>",
        "k_h_2": "f<half, 2, 2>",
        "k_d_m3": "f<double, -3, 3>",
    }
    assert [(skip.arch, skip.why, skip.names) for skip in expansion.skipped] == [
        ("sm_90", "needs CUDA 13.1", ("k_h_1",))
    ]
    assert {i.name for i in select(expansion, (), None)} == {"k_h_1", "k_d_m3"}
    assert {i.name for i in select(expansion, (), {"k_h_2", "k_gone"})} == {"k_h_2"}
    with pytest.raises(KilnError, match="did you mean 'k_h_1'"):
        select(expansion, ["k_hh_1"], None)


def test_damaged_manifests_give_a_project_or_our_error(load, expanded):
    chance, lines = random.Random(3), (DEMO / "kernels/fp4/kernel.toml").read_text().splitlines()
    values = [
        "1",
        "-1.5",
        "true",
        '""',
        "[]",
        "{}",
        "[[1]]",
        '["x", 2]',
        "{ a = [] }",
        '"{{"',
        "1979-05-27",
        '"\\u0000"',
        "nan",
    ]
    keys = [key.replace("_", "-") for key in models.KernelTable.__struct_fields__] + ["let", "when", "files"]
    refused = 0
    for _ in range(400):
        damaged, place = list(lines), chance.randrange(len(lines))
        key = chance.choice([damaged[place].partition(" =")[0], chance.choice(keys)])
        damaged[place] = f"{key} = {chance.choice(values)}"
        try:
            expanded(load("\n".join(damaged)), "10.0a 12.0")
        except KilnError as error:
            refused += 1
            assert "kernel.toml" in str(error) or "no kernel is left" in str(error)
    assert 200 < refused < 400


def test_where_a_variable_comes_from(tmp_path):
    def arch(arguments, environ):
        settings = read_settings(arguments, environ, models.ProjectTable(arch=("sm_75",)), tmp_path)
        return settings.arch, settings.origin("arch")

    environ = {"KERNELKILN_ARCH": "8.6", "TORCH_CUDA_ARCH_LIST": "8.9", "CUDAARCHS": "90"}
    assert arch({"ARCH": "8.0"}, environ) == ("8.0", "the command line")
    for name in list(environ):
        assert arch({}, environ) == (environ.pop(name), name)
    assert arch({}, {"CUDAARCHS": ""}) == ("sm_75", "pyproject.toml")


@pytest.mark.parametrize(
    ("arguments", "environ", "says"),
    [
        ({"memroy": "1G"}, {}, "did you mean 'memory'"),
        ({"memory": "12"}, {}, "write 12G"),
        ({}, {"MAX_JOBS": "many"}, r"jobs=many \(from MAX_JOBS\)"),
        ({"shard": "9/8"}, {}, "like 2/8"),
        ({"executor": "slrum"}, {}, "did you mean 'slurm'"),
    ],
)
def test_bad_variables(tmp_path, arguments, environ, says):
    with pytest.raises(KilnError, match=says):
        read_settings(arguments, environ, models.ProjectTable(), tmp_path)


@pytest.mark.parametrize("text", ["1.5G", "1.5 GiB", "1536mb", " 1610612736 "])
def test_sizes(text):
    assert parse_size(text) == 1.5 * GIB


def test_the_published_schemas_and_reference_match_the_models():
    for name in reference.SCHEMAS:
        published = (REPOSITORY / f"docs/{name}.schema.json").read_text()
        assert published.strip() == json.dumps(reference.schema(name), indent=1)
    assert (REPOSITORY / "docs/reference.md").read_text().strip() == reference.reference_page(VARIABLES)


def test_the_schema_takes_real_manifests_and_no_typo():
    for path in [*REPOSITORY.glob("kernels/*/kernel.toml"), *REPOSITORY.glob("examples/*/kernels/*/kernel.toml")]:
        jsonschema.validate(read_toml(path, ""), reference.schema("kernel"))
    jsonschema.validate(read_toml(DEMO / "pyproject.toml", "")["tool"]["kernelkiln"], reference.schema("project"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"header": []}, reference.schema("kernel"))
