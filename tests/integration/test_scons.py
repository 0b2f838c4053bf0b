"""SCons owns the graph."""

import json
import shutil

import pytest

from support.foreign import cuda_files, returned, source
from support.projects import manifest

START = 'import kernelkiln\nenv = Environment(tools=["default", kernelkiln.generate])\n'
C_FAMILY = {"kernels/k/kernel.toml": 'sources = ["a.c"]', "kernels/k/a.c": "int f(void) { return 1; }"}


@pytest.fixture
def tree(empty):
    return empty.create(families=False).write(C_FAMILY)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("order", ["before", "after"])
def test_generated_sources_and_the_headers_that_they_include(tree, order):
    builders = """
env.Command("gen/k.c", "k.in", "sleep 0.3; cp $SOURCE $TARGET")
env.Command("gen/inner.h", "inner.in", "sleep 0.3; cp $SOURCE $TARGET")
"""
    library = "Default(env.KernelLibrary())\n"
    files = {
        "SConstruct": START + (builders + library if order == "before" else library + builders),
        "kernels/k/kernel.toml": f'sources = ["gen/{"*" if order == "before" else "k"}.c"]',
        "k.in": '#include "inner.h"\nint f(void) { return V; }\n',
        "inner.in": "#define V 1\n",
    }
    assert "compile k_k" in tree.write(files).scons("-n")
    assert not (tree.root / "gen").exists()
    tree.scons("-j2")
    assert returned(tree.library(""), "f") == [1]
    tree.scons("-q")
    assert "compile k_k" in tree.write({"inner.in": "#define V 2\n"}).scons("-n")
    assert "gen/inner.h changed" in tree.scons("-j2")
    assert returned(tree.library(""), "f") == [2]


def test_what_a_library_depends_on_is_built_before_it_is_planned(tree):
    sconstruct = (
        START + 'env.Depends(env.KernelLibrary(), env.Command("stamp", "v.in", "cp v.in kernels/k/v.h; touch stamp"))'
    )
    tree.write({"SConstruct": sconstruct, "kernels/k/a.c": '#include "v.h"\nint f(void) { return V; }'})
    for value in (1, 2):
        tree.write({"v.in": f"#define V {value}"}).scons("-j2")
        assert returned(tree.library(""), "f") == [value]


def test_a_glob_cannot_wait_for_a_builder_that_is_declared_later(tree):
    sconstruct = START + 'Default(env.KernelLibrary())\nenv.Command("kernels/k/b.c", [], "touch $TARGET")'
    tree.write({"SConstruct": sconstruct, "kernels/k/kernel.toml": 'sources = ["*.c"]'})
    assert "declare the builder of kernels/k/b.c before KernelLibrary()" in tree.scons(fails=True)
    assert "no builder makes it" in tree.write({"kernels/k/kernel.toml": 'sources = ["c.c"]'}).scons(fails=True)


def test_a_library_that_was_just_linked_is_not_called_up_to_date(fake):
    said = "`build/lib/libtiny.so' is up to date"
    first = fake.scons()
    assert first.count("linked build/lib/libtiny.so") == 1
    assert said not in first
    assert said in fake.scons()


def test_the_tree_shows_instances_and_explain_gives_the_reason(fake):
    listing = fake.scons("--tree=derived")
    assert "+-build/lib/libtiny_sm_80.so\n  +-fill_1@sm_80" in listing
    fake.edit("kernels/fill/fill.cuh", "return N;", "return -N;")
    expected = "rebuilding `build/lib/libtiny_sm_80.so' because kernels/fill/fill.cuh changed"
    assert expected in fake.scons("--debug=explain")


def test_objects_for_scons_own_builders(empty):
    sconstruct = """
env.Append(CPPPATH=["include"], NVCCFLAGS=["-O2"])
shared = env.KernelObjects(["src/k1.cu", "src/k2.cu", "src/k3.cu"], CPPDEFINES={"BASE": 10, "TEXT": '\\\\"a,b\\\\"'})
env.SharedLibrary("first", shared[:2])
env.SharedLibrary("last", shared[2:])
generated = env.Command("k5.cu", "k5.in", "cp $SOURCE $TARGET")
archive = env.StaticLibrary("rest", env.KernelObjects(["src/k4.cu", generated]))
env.Program("main.c", LIBS=archive)
"""
    files = cuda_files() | {"src/k2.cu": source("k2", "sizeof(TEXT)"), "k5.in": source("k5", 5)}
    files["include/fill.cuh"] = files.pop("src/fill.cuh")
    files["main.c"] = '#include <stdio.h>\nint k4(void), k5(void);\nint main() { printf("%d", k4() * k5()); }'
    empty.write(files | {"SConstruct": START + sconstruct}).environ["KERNELKILN_ARCH"] = "sm_80"
    assert "5 to compile in 3 units" in empty.scons("fuse=4", "mine=1")
    assert returned(empty.root / "libfirst.so", "k1", "k2", "k3") == [11, 14, None]
    assert (returned(empty.root / "liblast.so", "k1", "k3"), empty.run("./main")) == ([None, 13], "20")
    assert "is up to date" in empty.scons("fuse=4")
    empty.edit("src/k2.cu", "sizeof(TEXT)", "7")
    assert empty.scons("fuse=4").compiled == 1
    assert returned(empty.root / "libfirst.so", "k1", "k2") == [11, 17]
    empty.scons("-c")
    assert files_in(empty.root) == sorted([*files, "SConstruct", ".sconsign.dblite", "build/kiln/lock"])
    assert "from the cache" in empty.scons("fuse=4")


@pytest.mark.parametrize("flag", ["-rdc=true", pytest.param("-dlto", marks=pytest.mark.slow)])
def test_relocatable_objects_under_a_variant_folder(empty, flag):
    files = {
        "SConstruct": START + 'SConscript("src/SConscript", variant_dir="out", exports="env")',
        "src/SConscript": f'Import("env")\nenv.SharedLibrary("k", env.KernelObjects(Glob("*.cu"), NVCCFLAGS="{flag}"))',
        "src/far.h": "__device__ int far(int);\n",
        "src/a.cu": '#include "far.h"\n__device__ int far(int x) { return x; }\n',
        "src/b.cu": '#include "far.h"\n__global__ void k(int* p) { *p = far(1); }\nextern "C" int go() { return 5; }',
    }
    empty.write(files).scons("arch=sm_80")
    assert returned(empty.root / "out/libk.so", "go") == [5]
    assert "is up to date" in empty.scons("arch=sm_80")


@pytest.mark.parametrize(("words", "setting"), [(["-j2"], ""), ([], 'SetOption("num_jobs", 2)\n')])
def test_our_compiles_and_the_users_jobs_share_one_bound(fake, words, setting):
    job = 'lambda target, source, env: (log(1), time.sleep(0.5), log(-1), open(str(target[0]), "w").close())[-1]'
    sconstruct = f"""
import time
def log(step):
    with open("steps", "a") as stream:
        stream.write(f"{{time.time()}} {{step}}\\n")
env.KernelLibrary()
{setting}
for n in range(4):
    env.Command(f"own{{n}}", [], {job})
"""
    fake.behave(seconds=0.5, steps=str(fake.root / "steps")).write({"SConstruct": START + sconstruct})
    assert "2 jobs at once" in fake.scons("fuse=off", *words, KERNELKILN_JOBS="8")
    steps = sorted(tuple(map(float, line.split())) for line in (fake.root / "steps").read_text().splitlines())
    assert (len(steps), max(sum(step for _, step in steps[:end]) for end in range(17))) == (16, 2)


def test_two_libraries_share_one_folder_outside_the_tree(empty):
    for value, name in enumerate("xy"):
        table = f'[tool.kernelkiln]\nlibrary = "{name}"\narch = "sm_80"'
        files = C_FAMILY | {"pyproject.toml": table, "kernels/k/a.c": f"int f(void) {{ return {value}; }}"}
        empty.write({f"{name}/{path}": text for path, text in files.items()})
    empty.write({"SConstruct": START + 'env.KernelLibrary(root="x")\nenv.KernelLibrary(root="y")'})
    out = empty.root.with_name("out")
    assert [empty.scons(f"build={out}").compiled for _ in range(2)] == [2, 0]
    assert [returned(out / f"lib/lib{name}.so", "f") for name in "xy"] == [[0], [1]]
    empty.scons("-c", f"build={out}")
    assert files_in(out) == []


@pytest.mark.parametrize("duplicate", [False, True])
def test_a_variant_folder_gets_the_build_and_may_hold_generated_headers(empty, duplicate):
    files = C_FAMILY | {
        "pyproject.toml": '[tool.kernelkiln]\nlibrary = "tiny"\narch = "sm_80"',
        "kernels/k/a.c": '#include "v.h"\nint f(void) { return V; }',
        "SConscript": 'Import("env")\nenv.Command("kernels/k/v.h", [], "echo \\\\#define V 3 > $TARGET")\n'
        "Default(env.KernelLibrary())",
    }
    empty.write({f"src/{path}": text for path, text in files.items()})
    sconstruct = f'SConscript("src/SConscript", variant_dir="out/debug", duplicate={duplicate}, exports="env")'
    empty.write({"SConstruct": START + sconstruct}).scons()
    assert returned(empty.library("", "out/debug/build"), "f") == [3]
    assert files_in(empty.root / "src") == sorted(files)


def test_nothing_of_the_users_is_overwritten_or_removed(tree):
    own = {
        "python/tiny/__init__.py": "MINE = 1",
        "python/vendor/other.so": "",
        "obj/host/mine.o": "",
        "lib/libx.so": "",
    }
    before = files_in(tree.write(own).root)
    tree.scons("build=.")
    assert tree.python("-B", "-c", "import tiny.kernels; print(tiny.MINE)", PYTHONPATH="python") == "1\n"
    tree.scons("-c", "build=.")
    assert files_in(tree.root) == sorted([*before, ".sconsign.dblite"])
    for name in ("include/tiny.h", "lib/libtiny.so", "obj/host/k_a.o", "kiln/src/mine.cu"):
        output = tree.write({f"new/{name}": "mine"}).scons("build=new", fails=True)
        assert "kernelkiln did not make" in output
        tree.scons("-c", "build=new")
        assert (tree.root / "new" / name).read_text() == "mine"
        shutil.rmtree(tree.root / "new")


def test_cleaning_one_target_leaves_the_others(fake):
    fake.write({"SConstruct": START + 'env.KernelLibrary()\nenv.Command("notes.txt", [], "touch $TARGET")'})
    fake.scons("fuse=off", "cache=off")
    for target, gone in (("notes.txt", "notes.txt"), ("fill_2", "fill_2."), ("build/lib/libtiny_sm_80.so", "sm_80")):
        before = files_in(fake.root)
        fake.scons("-c", target)
        assert files_in(fake.root) == [name for name in before if gone not in name or "kiln/" in name] != before


def test_what_is_no_longer_declared_is_removed_and_reaches_no_wheel(project):
    module = {"kernels/k/kernel.toml": 'sources = ["a.c"]\nmodule = "tiny._old"'}
    project.write(C_FAMILY | module).scons("arch=8.0 9.0", "static")
    shutil.rmtree(project.root / "kernels/k")
    project.scons("wheel")
    left = files_in(project.root / "build")
    assert [name for name in left if "_old" in name or "k_a" in name or "libtiny_sm_90" in name] == []
    assert "_old" not in project.python("-m", "zipfile", "-l", *project.root.glob("dist/*.whl"))


@pytest.mark.parametrize("damage", [1, {"x": 1}, {"kernels/k/a.c": [1]}, [[]]], ids=str)
def test_damaged_state_is_made_again(tree, damage):
    tree.scons()
    for path in (tree.root / "build/kiln/state").rglob("*.json"):
        path.write_text(json.dumps({"format": 1, **dict.fromkeys(["files", "inputs", "file", "samples"], damage)}))
    tree.scons()
    assert returned(tree.library(""), "f") == [1]


@pytest.mark.parametrize("commit", ["96cea59", "0821fc3", "0079f73"])
@pytest.mark.slow
def test_all_that_an_earlier_release_made_still_works(project, released, fake_gpus, commit):
    released, gpu = released(commit), fake_gpus("80")
    use = """
        #include <stdio.h>
        #include <tiny.h>
        int main() { tiny_fill_launcher f; return tiny_select_fill(3, &f) || printf("%d", f(0)) < 0; }
    """
    script = "import tiny; print(tiny.fill.select(n=2).arch, len(tiny.instances()))"
    project.write({"use.c": use, "kernels/fill/kernel.toml": manifest([2, 3])}).scons("wheel", **released)
    project.run("gcc", "use.c", "-Ibuild/include", "-Lbuild/lib", "-ltiny", "-Wl,-rpath,$ORIGIN/build/lib", "-o", "use")
    assert project.run("./use", KERNELKILN_USAGE_LOG="used.log", **gpu) == "3"
    for words in (["cache", "export", "old.tgz"], ["costs"]):
        project.kiln(*words, **released)

    assert project.json("audit", "build", *project.root.glob("dist/*.whl"))["passed"]
    project.kiln("cache", "import", "old.tgz", "cache=new")
    costs = (project.root / "kernelkiln-costs.json").rename(project.root / "aside.json")
    for cache in ("new", project.environ["KERNELKILN_CACHE"]):
        assert "first guess" not in project.kiln("plan", "build=fresh", f"cache={cache}")
    costs.rename(project.root / "kernelkiln-costs.json")
    assert "first guess" not in project.kiln("plan", "build=fresh", "cache=off")
    assert [each["name"] for each in project.json("plan", "usage=used.log")["instances"]] == ["fill_3"]
    # Nobody has observed what its objects were made from.
    assert project.scons().compiled == 2
    assert project.run("./use", **gpu) == "3"
    assert project.python("-c", script, PYTHONPATH="build/python", **gpu) == "sm_80 2\n"
    project.scons("build=second", **released)
    for build in ("build", "second"):
        project.scons("-c", f"build={build}")
        # Before 0079f73, a receipt could have several members. Those are not read.
        has_unread_receipts = build == "second" and commit != "0079f73"
        left = files_in(project.root / build)
        assert [name for name in left if not (has_unread_receipts and name.startswith("obj/"))] == []
