"""`kernelkiln run` as a tool that stays switched on: its settings files, its few words, and the edit loop."""

import json
import os
import re
import sys

import pytest

from support.foreign import CMAKE_START, LIBRARY, cuda_files, returned, source
from support.runs import both_ways

COMPILE = ("nvcc", "-arch=sm_80", "-c", "src/k1.cu")
MAKEFILE = """\
all.so: k1.o k2.o
\tnvcc -shared $^ -o $@
%.o: src/%.cu src/fill.cuh
\tnvcc -arch=sm_80 -Xcompiler=-fPIC $(OWN) -c $< -o $@
"""
PROGRAMS = "%: %.cu\n\tnvcc -arch=sm_80 $< -o $@\n"


@pytest.fixture
def tree(empty, toolkit, needs):
    needs("make", "nvcc")
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    return empty.write({"Makefile": MAKEFILE, **cuda_files(2)})


def own_lines(output):
    return [
        line for line in output.splitlines() if line.startswith("kernelkiln: ") or re.match(r"\[ *\d+/\d+\] com", line)
    ]


def test_a_run_takes_its_settings_from_the_tree_and_from_the_user_and_doctor_says_which(tree):
    user = "../config/kernelkiln/config.toml"
    tree.write({"pyproject.toml": '[tool.kernelkiln.run]\nmemory = "2G"\n', user: 'memory = "3G"\n[run]\njobs = 1\n'})
    own, users = tree.root / "pyproject.toml", os.path.normpath(tree.root / user)
    assert f"budget 2.0 GiB (from {own}), 1 job at once (from {users})" in tree.kiln("run", "--", *COMPILE)
    assert [file["name"] for file in tree.json("report")["files"]] == ["src/k1.cu"]
    findings = [each["text"] for each in tree.json("doctor", "arch=sm_80")["findings"]]
    assert {f"memory=2G (from {own})", f"jobs=1 (from {users})"} <= set(findings)


def test_a_tree_chooses_a_store_only_while_the_user_trusts_its_choice(tree):
    def run():
        return tree.kiln("run", "--", "gcc", "-c", "a.c")

    tree.write({"kernelkiln.toml": 'remote_cache = "shared"\n', "a.c": "int a;\n"})
    assert "kernelkiln trust" in run() and not (tree.root / "shared").exists()
    assert "remote_cache=shared" in tree.kiln("trust")
    assert "trust" not in run() and (tree.root / "shared").exists()
    tree.write({"kernelkiln.toml": 'remote_cache = "other"\n'})
    assert "have changed since you trusted" in run() and not (tree.root / "other").exists()
    tree.kiln("trust")
    tree.kiln("untrust")
    assert "have not trusted" in run() and not (tree.root / "other").exists()


def test_a_configure_step_and_an_up_to_date_build_end_in_one_short_line(tree, needs):
    needs("cmake", "ninja")
    tree.write({"CMakeLists.txt": CMAKE_START + LIBRARY})
    configured = tree.kiln("run", "--", "cmake", "-GNinja", "-Bout", "-DCMAKE_CUDA_ARCHITECTURES=80-real")
    built = tree.kiln("run", "--", "ninja", "-C", "out")
    again = tree.kiln("run", "--", "ninja", "-C", "out")
    assert [len(line) < 80 for output in (configured, again) for line in own_lines(output)] == [True, True]
    assert re.search(r"(saved|cost) about [\d.]+ s of (extra )?CPU time$", own_lines(built)[-1])

    assert tree.json("compile-commands")["files"] == 2
    needs("clangd")
    assert "All checks completed, 0 errors" in tree.run("clangd", "--check=src/k1.cu", "--tweaks=none")


def test_a_step_that_another_file_has_cached_is_not_priced_by_a_guess(tree):
    """Much device code makes the guess large, and none of it is compiled."""
    unused = "".join(f"template <int N> __global__ void k{n}(int* x) {{ *x = N * {n}; }}\n" for n in range(1000))
    text = unused + "__global__ void k() {}\nint value%d;\n"
    tree.write({"a.cu": text % 1, "b.cu": text % 2})
    output = tree.kiln("run", "ahead=off", "verbose=1", "--", "sh", "-c", "nvcc -c a.cu && nvcc -c b.cu")
    assert "1 cached step" in output and "cost about" in own_lines(output)[-1]


def test_arch_all_overrides_a_file_and_a_folder_is_not_a_probe_by_its_name_alone(tree, cuobjdump):
    tree.write({"kernelkiln.toml": 'arch = "sm_80"', "CompilerIdentity/a.cu": "__global__ void k() {}\n"})
    tree.write({"pyproject.toml": "# built with kernelkiln\nversion = {{version}}\n"})
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
    for settings, expected in ([], {"sm_80"}), (["arch=all"], {"sm_80", "sm_90"}):
        tree.kiln("run", *settings, "--", "nvcc", *targets, "-c", "CompilerIdentity/a.cu")
        assert {image.arch for image in cuobjdump.images(tree.root / "a.o")} == expected


def test_hits_and_misses_are_counted_and_a_hit_saves_about_its_compile(tree):
    first, second = (tree.json("run", "--", *COMPILE) for _ in range(2))
    assert first["saved_cpu_seconds"] < 0 and first["saved_cpu_seconds"] < second["saved_cpu_seconds"]
    tree.kiln("run", "--", *COMPILE, "--keep")
    assert [tree.json("cache")[name] for name in ("hits", "misses", "uncacheable")] == [1, 1, 1]
    assert "1 hit (50%); 1 miss; 1 compile could not be cached" in tree.kiln("cache")
    assert [tree.json("cache", "zero")[name] for name in ("hits", "misses", "instances")] == [0, 0, 1]


@pytest.mark.parametrize("variables", [[], ["fuse=4"]])
def test_nothing_is_compiled_past_the_targets_that_make_was_given(tree, variables):
    programs = {f"{name}.cu": f"int main() {{ return {n}; }}\n" for n, name in enumerate("abcd")}
    tree.write({"Makefile": PROGRAMS + "ALL = a b c d\n", **programs})
    tree.kiln("run", "jobs=4", *variables, "--", "make", "a", "c", "d")
    assert sorted(member[0] for job in tree.json("report")["jobs"] for member in job["members"]) == ["a", "c", "d"]


def test_ahead_off_compiles_only_what_is_asked_for_when_it_is(tree):
    tree.write({"Makefile": MAKEFILE.replace("k1.o k2.o", "$(patsubst %,k%.o,1 2)"), "src/unused.cu": source("u", 9)})
    guessing = tree.json("run", "fuse=4", "jobs=1", "cache=off", "--", "make", "-B")
    assert guessing["never_needed"] == ["src/unused.cu"] and guessing["wasted_cpu_seconds"] > 0
    output = tree.kiln("run", "fuse=4", "jobs=1", "cache=off", "ahead=off", "--", "make", "-B")
    assert "compiled 2 files in 2 units (0 fused);" in output and "wasted" not in output


def test_a_guess_that_is_still_running_at_the_end_is_counted_as_waste(tree):
    slow = '#!/bin/sh\ncase "$*" in *slow.cu*) touch began; sleep 60;; esac\nexec g++ "$@"\n'
    script = "for n in 1 2; do nvcc -ccbin ./g++ -c src/k$n.cu; done; until [ -e began ]; do sleep 0.1; done"
    (tree.write({"g++": slow, "src/slow.cu": "int slow;\n", "build.sh": script}).root / "g++").chmod(0o755)
    output = tree.kiln("run", "jobs=2", "--", "timeout", "50", "sh", "build.sh")
    assert re.search(r"wasted about .* on 1 file compiled ahead and never needed \(src/slow.cu\)", output)


def test_the_output_directory_is_served_with_nvccs_names(tree):
    commands = [
        "--ptx --output-directory out src/k1.cu -MD",
        "-c -odir=out/ src/k2.cu -MD -MT named -MF k2.d",
        "-cubin -odir out -o own.cubin src/k1.cu -MD",
    ]
    script = "mkdir -p out; " + "; ".join(f"nvcc -arch=sm_80 {command}" for command in commands * 2)
    plain, ours = both_ways(tree, script, "ahead=off")

    def written(outcome):
        paths = (path for path in outcome.folder.rglob("*") if path.is_file())
        return {str(p.relative_to(outcome.folder)): p.suffix != ".o" and p.read_bytes() for p in paths}

    assert written(ours) == written(plain) and "out/k1.ptx" in written(ours)
    tree.run("mkdir", "elsewhere")
    assert "took 1 from the cache" in tree.kiln(
        "run", "--", "nvcc", "-arch=sm_80", "--ptx", "-odir=elsewhere", "src/k1.cu", "-MD"
    )


def test_profile_dev_optimises_less_until_any_build_without_it(tree, cuobjdump):
    def is_fast_compiled():
        return b"-Ofc min" in (tree.root / "all.so").read_bytes()

    make = ("make", "OWN=-no-compress")
    assert "profile=dev gave 2 files slower kernels" in tree.kiln("run", "profile=dev", "--", *make)
    assert is_fast_compiled() and returned(tree.root / "all.so", "k1", "k2") == [1, 2]
    assert "nvcc -arch" not in tree.kiln("run", "profile=dev", "--", *make)
    tree.edit("src/k2.cu", "<2>", "<20>")
    assert "compiled 1 file" in tree.kiln("run", "profile=dev", "--", *make)
    tree.kiln("init", "last-run", "name=mine")
    assert not any("Ofast" in path.read_text() for path in tree.root.glob("kernels/*/kernel.toml"))
    assert tree.run(*make).count("nvcc -arch") == 2 and not is_fast_compiled()


def test_profile_dev_names_a_file_that_ptxas_would_refuse_it_for(tree):
    output = tree.kiln("run", "profile=dev", "--", *COMPILE, "-Xptxas", "-O3")
    assert "profile=dev did not apply to k1.cu" in output and (tree.root / "k1.o").stat().st_mtime > 10**9


def test_cargo_runs_its_build_script_again_after_profile_dev(tree, needs):
    needs("cargo")
    script = """
        fn main() {
            println!("cargo:rerun-if-changed=src/k1.cu");
            let out = std::env::var("OUT_DIR").unwrap();
            let words = ["-arch=sm_80", "-cubin", "--output-directory", &out, "src/k1.cu"];
            assert!(std::process::Command::new("nvcc").args(words).status().unwrap().success());
        }
    """
    tree.write(
        {
            "Cargo.toml": '[package]\nname = "k"\nedition = "2021"\nversion = "0.1.0"\n',
            "build.rs": script,
            "src/lib.rs": "",
        }
    )

    def is_fast_compiled():
        (cubin,) = tree.root.glob("target/debug/build/*/out/k1.cubin")
        return b"-Ofc min" in cubin.read_bytes()

    tree.kiln("run", "profile=dev", "--", "cargo", "build", "--offline")
    assert is_fast_compiled()
    assert "Compiling" not in tree.kiln("run", "profile=dev", "--", "cargo", "build", "--offline")
    tree.run("cargo", "build", "--offline")
    assert not is_fast_compiled()


def test_clangd_accepts_cub_and_what_nvcc_declares_for_the_host(tree, needs):
    needs("clangd")
    text = """
        #include <cub/block/block_load.cuh>
        __global__ void k(int* x) { cub::BlockLoad<int, 32, 1>().Load(x, *(int (*)[1])x); *x = min(*x, 8); }
        static_assert(sizeof(cub::UnitWord<int>::DeviceWord) == 4);
        #if __CUDACC_VER_MAJOR__ < 12 || !defined(__CUDACC_EXTENDED_LAMBDA__) || !defined(PASSED_ON)
        #error a macro is missing
        #endif
        double least(int n) { return min(n, 8) + max(n, 1u) + min(1.0f, 2.0) + max(1L, 2UL); }
    """
    flags = "--extended-lambda", r"-Xcompiler=-Wp\,-DPASSED_ON"
    tree.write({"a.cu": text}).kiln("run", "compile_commands=1", "--", "nvcc", *flags, "-c", "a.cu")
    output = tree.run("clangd", "--check=a.cu", "--tweaks=none")
    assert "All checks completed" in output and not re.search(r"^E\[", output, re.MULTILINE)


def test_the_database_keeps_earlier_runs_files_and_never_replaces_another_tools(tree, needs):
    tree.write(
        {
            "host.cpp": "#include <optional>\nstd::optional<int> value = ONE;\n",
            "kernelkiln.toml": "compile_commands = true",
        }
    )
    tree.kiln("run", "--", *COMPILE, "--expt-relaxed-constexpr", "-Xcompiler=-fno-gnu-unique,-DBASE=3")
    tree.kiln("run", "--", "g++", "-fno-gnu-unique", "-fconserve-stack", "-DONE=1", "-c", "host.cpp")
    database = tree.root / "compile_commands.json"
    entries = {os.path.basename(entry["file"]): entry["arguments"] for entry in json.loads(database.read_text())}
    assert entries.keys() == {"host.cpp", "k1.cu"} and "-DBASE=3" in entries["k1.cu"]
    needs("clangd")
    for file in ("host.cpp", "src/k1.cu"):
        assert "All checks completed, 0 errors" in tree.run("clangd", f"--check={file}", "--tweaks=none")
    database.write_text('[{"directory": "/", "file": "a.c", "command": "cc a.c"}]')
    assert "another tool" in tree.kiln("compile-commands", fails=True) and "cc a.c" in database.read_text()


@pytest.mark.slow
def test_clangd_accepts_a_cuda_file_of_a_setup_py_tree(tree, needs, installed, toolkit):
    needs("clangd")
    pytest.importorskip("torch")
    setup = """
        from setuptools import setup
        import os, torch.version
        from torch.utils import cpp_extension

        # A CPU build of PyTorch does not look for a toolkit by itself.
        cpp_extension.CUDA_HOME, torch.version.cuda = os.environ["CUDA_HOME"], os.environ["RELEASE"]
        module = cpp_extension.CppExtension("op", ["op.cu"], extra_compile_args={"cxx": [], "nvcc": ["-arch=sm_80"]})
        setup(name="op", ext_modules=[module], py_modules=[], cmdclass={"build_ext": cpp_extension.BuildExtension})
    """
    kernel = "#include <c10/util/Half.h>\n__global__ void k(c10::Half* x) { *x += 1; }\nvoid f() { k<<<1, 1>>>(0); }\n"
    tree.write({"setup.py": setup, "op.cu": kernel})
    tree.environ |= {"CUDA_HOME": str(installed), "RELEASE": toolkit.version.release}
    tree.kiln("run", "compile_commands=1", "--", sys.executable, "setup.py", "build_ext")
    assert "All checks completed, 0 errors" in tree.run("clangd", "--check=op.cu", "--tweaks=none")


def test_env_prints_what_a_shell_needs_for_the_toolkit(tree, installed):
    script = (
        f'eval "$(kernelkiln env cuda={installed} offline=1)"; echo "home $CUDA_HOME"; nvcc -c src/k1.cu; type -p nvcc'
    )
    home, nvcc = re.search(r"home (.*)\n(.*)", tree.run("bash", "-ec", script)).groups()
    assert nvcc == f"{home}/bin/nvcc" and (tree.root / "k1.o").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ca", ["cache"]),
        ("cache ze", ["zero"]),
        ("run remote_cache_r", ["remote_cache_readonly="]),
        ("run ahead=o", ["ahead=off"]),
    ],
)
def test_bash_and_fish_complete(empty, needs, line, expected):
    bash = f"""
        eval "$(kernelkiln completion bash)"
        COMP_LINE='kernelkiln {line}'; COMP_POINT=${{#COMP_LINE}}; COMP_WORDS=($COMP_LINE)
        COMP_CWORD=1; COMP_WORDBREAKS=' '
        _kernelkiln; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    assert empty.run("bash", "-c", bash).split() == expected
    needs("fish")
    fish = f"kernelkiln completion fish | source; complete -C 'kernelkiln {line}'"
    assert empty.run("fish", "--no-config", "-c", fish).split() == expected


def test_zsh_completes(empty, needs):
    needs("zsh")
    script = """
        zmodload zsh/zpty
        zpty shell zsh -fi
        zpty -w shell 'autoload -U compinit; compinit -uD; eval "$(kernelkiln completion zsh)"'
        zpty -w shell $'kernelkiln run ahea\\tof\\t-- ech\\t $((6 * 7))x'
        zpty -r shell printed '*42x*'
        print -r -- $printed
    """
    printed = empty.run("timeout", "60", "zsh", "-fc", script, TERM="dumb")
    assert re.search(r"run ahea\W*d=off\W+-- echo .*\s42x", printed, re.DOTALL)
