import json

import pytest
import tomlkit

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.adopt import starter
from kernelkiln.frontends.adopt.database import Database
from kernelkiln.frontends.adopt.families import family_tables
from support.projects import write_tree


def database(root, commands, files=()):
    entries = [
        {"directory": str(root / "out"), "file": f"../{file}", "command": f"{command} -c ../{file} -o x.o"}
        for file, command in commands
    ]
    write_tree(root, {"out/compile_commands.json": json.dumps(entries), **dict(files)})
    return Database([root / "out/compile_commands.json"], root)


def test_files_are_grouped_by_flags_and_shared_header(tmp_path):
    hopper = "ccache nvcc --options-file in.rsp -DTILE=4 -O3 -t 4 '--generate-code=arch=compute_90a,code=[sm_90a]'"
    commands = [(f"src/mm_{n}.cu", hopper) for n in (1, 2)]
    commands += [("src/old.cu", "nvcc -rdc=true -arch=sm_80 -gencode arch=compute_90a,code=sm_90a")]
    commands += [
        ("api.cpp", "g++ -fopenmp -Wl,a -isystem /v/torch/include -DTORCH_EXTENSION_NAME=_C"),
        ("gone.cu", "nvcc"),
    ]
    files = {name: '#include "mm.cuh"\n' for name, _ in commands[:2]} | {
        "src/old.cu": "",
        "api.cpp": "",
        "out/in.rsp": "-I../inc",
    }
    found = database(tmp_path, commands, files)
    assert family_tables(found.files, tmp_path, "kernels") == {
        "C": {
            "sources": ["api.cpp"],
            "torch": True,
            "module": "_C",
            "flags": ["-Xcompiler=-fopenmp", "-Xcompiler=-Wl\\,a"],
        },
        "src": {
            "sources": ["src/mm_*.cu"],
            "arch": ["sm_90a"],
            "fuse": True,
            "flags": ["-O3"],
            "include": ["../../inc"],
            "defines": {"TILE": "4"},
        },
        "src_old": {"sources": ["src/old.cu"], "rdc": True},
    }
    assert [remark[:12] for remark in found.left] == ["the launcher", "--threads, s", "the package ", "the file is "]


@pytest.mark.parametrize("text", ["", "{}", "[1]", '[{"file": "a.cu"}]', "[]"])
def test_what_is_no_database_is_refused(tmp_path, text):
    with pytest.raises(KilnError, match=r"db\.json"):
        Database([write_tree(tmp_path, {"db.json": text}) / "db.json"], tmp_path)


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ({"url": "{here}", "dir_info": {"editable": True}}, "{here}"),
        ({"url": "{here}/k.whl", "archive_info": {}}, "{here}/k.whl"),
        (
            {"url": "https://example.org/k.whl", "archive_info": {"hashes": {"sha256": "0f"}}},
            "https://example.org/k.whl#sha256=0f",
        ),
        (
            {"url": "ssh://git@example.org/all", "vcs_info": {"vcs": "git", "commit_id": "0f"}, "subdirectory": "k"},
            "git+ssh://git@example.org/all@0f#subdirectory=k",
        ),
        ({"url": "file:///", "vcs_info": {"vcs": "git", "commit_id": "0f"}}, "git+file://localhost/@0f"),
        ({"url": "{here}/deleted.whl", "archive_info": {}}, None),
        (None, None),
    ],
)
def test_a_new_project_requires_kernelkiln_by_its_origin_and_never_by_name(tmp_path, monkeypatch, origin, url):
    files = {"k.whl": "", "kernelkiln-1.dist-info/METADATA": "Name: kernelkiln"}
    if origin:
        files["kernelkiln-1.dist-info/direct_url.json"] = json.dumps(origin).replace("{here}", tmp_path.as_uri())
    monkeypatch.syspath_prepend(write_tree(tmp_path, files))
    text = starter.pyproject_text(tmp_path, [], "kernels", starter.Identity("p", "1"))
    wanted = [f"kernelkiln @ {url.replace('{here}', tmp_path.as_uri())}"] if url else []
    assert tomlkit.parse(text)["build-system"]["requires"] == wanted
