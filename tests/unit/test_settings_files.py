"""The settings files of a tree and of the user, and the commands' own help."""

import random
from pathlib import Path

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.base.settings_files import SettingsFile, tree_files
from kernelkiln.cli.commands import PUBLIC_COMMANDS
from kernelkiln.cli.completing import candidates
from kernelkiln.cli.main import main
from kernelkiln.frontends.commands.makefiles import make_arguments
from kernelkiln.frontends.manifest.project import find_root
from kernelkiln.run.trust import TrustedTrees, guarded_keys
from kernelkiln.run.variables import run_settings
from kernelkiln.settings import RUN_VARIABLES, VARIABLES, read_settings
from support.projects import write_tree

USER = "config/kernelkiln/config.toml"


@pytest.fixture
def read(tmp_path):
    """The settings of a run in `tree/deep`, and what it said."""

    def read(files, variables=(), **environ):
        write_tree(tmp_path, {"tree/deep/a.cu": "", **files})
        environ, said = environ | {"XDG_CONFIG_HOME": str(tmp_path / "config")}, []
        return run_settings(dict(variables), environ, tmp_path / "tree/deep", said.append, has_front=True), said

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"tree/pyproject.toml": '[tool.kernelkiln.run]\njobs = 3\nhuge-pages = false\narch = ["8.0", "9.0"]'},
        {"tree/kernelkiln.toml": 'jobs = "3"\nhuge_pages = 0\narch = "8.0;9.0"', "tree/deep/pyproject.toml": "[broken"},
        {"tree/kernelkiln.toml": '\ufeff[run]\r\njobs = 3\r\nHUGE_PAGES = "no"\r\narch = [8.0, 9.0]\r\n'.encode()},
        {USER: "jobs = 3\n[run]\nhuge_pages = false\narch = '8.0;9.0'"},
    ],
)
def test_each_file_sets_variables_and_the_builds_list_of_architectures_does_not_beat_it(read, files):
    settings, said = read(files, TORCH_CUDA_ARCH_LIST="7.5")
    assert (settings.jobs, settings.huge_pages, settings.arch, said) == (3, False, "8.0;9.0", [])


def test_the_nearer_source_wins(read):
    each = "jobs = {0}\nverify = {0}\nmax_spills = {0}\npieces = {0}\n"
    files = {USER: f"{each.format(1)}fuse = 9\n[run]\n{each.format(2)}"}
    files["tree/kernelkiln.toml"] = "jobs = 3\nverify = 3\nmax_spills = 3"
    settings, _ = read(files, {"jobs": "5"}, KERNELKILN_JOBS="4", KERNELKILN_VERIFY="4")
    assert (settings.jobs, settings.verify, settings.max_spills, settings.pieces, settings.fuse) == (5, 4, 3, 2, 9)


def test_scons_reads_only_the_top_of_the_users_file_and_paths_start_from_the_file(tmp_path):
    write_tree(tmp_path, {USER: 'cache = "mine"\n[run]\njobs = 2'})
    settings = read_settings({}, {"XDG_CONFIG_HOME": str(tmp_path / "config")}, None, Path("/"))
    assert (settings.cache, settings.jobs) == (tmp_path / "config/kernelkiln/mine", None)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"tree/kernelkiln.toml": 'memroy = "2G"'}, "did you mean 'memory'"),
        ({"tree/kernelkiln.toml": 'cxx = "clang++"'}, "cxx"),
        ({"tree/kernelkiln.toml": 'usage = "log"'}, "usage"),
        ({"tree/kernelkiln.toml": 'profile = "debug"'}, "profile"),
        ({"tree/kernelkiln.toml": "", "tree/pyproject.toml": "[tool.kernelkiln.run]\njobs = 1"}, "pyproject.toml"),
        ({"tree/pyproject.toml": '[tool.kernelkiln]\nmemory = "2G"\nlibrary = "x"'}, "memory of [tool.kernelkiln]"),
        ({USER: '[run]\nlauncher = "ccache"'}, "launcher"),
    ],
)
def test_a_key_that_is_not_used_is_named(read, files, name):
    settings, (line,) = read(files)
    assert name in line and (settings.memory, settings.jobs, settings.profile) == (None, None, "release")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("jobs = 0", "jobs=0"),
        ("jobs = {a = 1}", "not a table"),
        ("run = 1", "must be a table"),
        ("jobs", "not valid TOML"),
        ("jobs = 1\n[run]\njobs = 2", "twice"),
    ],
)
def test_a_bad_value_is_an_error_that_names_the_file(read, text, cause):
    with pytest.raises(KilnError, match=r"kernelkiln\.toml") as error:
        read({"tree/kernelkiln.toml": text})
    assert cause in str(error.value)


@pytest.mark.parametrize(
    "line",
    [
        *(f'{name} = "theirs"' for name in ("cache", "remote_cache", "tools", "build", "tls_ca", "cuda")),
        *('executor = "slurm"', 'cache_size = "1M"', "remote_cache_readonly = false", 'cuda = "./13.0"', "offline = 0"),
    ],
)
def test_a_tree_that_is_not_trusted_chooses_no_store_and_no_program(read, line):
    name = line.partition(" ")[0]
    settings, (said,) = read({"tree/kernelkiln.toml": f"jobs = 3\n{line}"})
    assert name not in settings.given and name in said and settings.jobs == 3


def test_trust_is_for_one_file_and_its_guarded_values(read, tmp_path):
    files = {"tree/kernelkiln.toml": 'cache = "own"'}
    read(files)
    file, environ = tree_files(tmp_path / "tree", print).for_runs, {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    TrustedTrees(environ).add(file)
    assert read({"tree/kernelkiln.toml": 'cache = "own"\njobs = 2'})[0].cache == tmp_path / "tree/own"
    assert not TrustedTrees(environ).trusts(file._replace(path=tmp_path / "copy/kernelkiln.toml"))
    assert "cache" not in read({"tree/kernelkiln.toml": 'cache = "own"\ntools = "own"'})[0].given


def test_a_tree_may_always_keep_a_build_local():
    values = {"cache": False, "remote_cache": "off", "executor": "local", "offline": True, "cuda": 13.0}
    assert guarded_keys(SettingsFile(Path("kernelkiln.toml"), values)) == []


def test_the_table_for_runs_makes_no_project(tmp_path):
    assert find_root(write_tree(tmp_path, {"pyproject.toml": "[tool.kernelkiln.run]\njobs = 1"})) is None
    assert find_root(write_tree(tmp_path, {"kernels/k/kernel.toml": ""})) == tmp_path


@pytest.mark.parametrize("name", PUBLIC_COMMANDS)
def test_each_command_has_help_with_its_own_variables(name, capsys):
    assert main([name, "--help"]) == 0
    text = capsys.readouterr().out
    listed = {line.split()[0] for line in text.splitlines() if line[:2] == "  " and line[2] not in " -"}
    assert text.startswith(f"usage: kernelkiln {name}") and listed == set(PUBLIC_COMMANDS[name].variables)
    assert main(["help", name]) == 0 and capsys.readouterr().out == text


def test_run_offers_only_what_it_takes():
    offered = {word.removesuffix("=") for word in candidates(["run", ""])}
    assert offered == RUN_VARIABLES.keys() == VARIABLES.keys() - {"cxx", "only", "launcher"}
    assert candidates(["run", "--", "ma"]) == candidates(["report", ""]) == []


@pytest.mark.parametrize("name", VARIABLES)
def test_each_value_that_a_shell_offers_is_valid(name):
    for word in candidates(["doctor", f"{name}="]):
        assert name in read_settings({name: word.partition("=")[2]}, {}, None, Path("/")).given


@pytest.mark.parametrize("seed", range(20))
def test_makes_targets_are_told_from_its_options(seed):
    choose = random.Random(seed)
    options = [
        ["-j", "8"],
        ["-j8"],
        ["-kj", "2"],
        ["--jobs=3"],
        ["-C", "sub"],
        ["-sC", "sub"],
        ["-l", "2.5"],
        ["-B"],
        ["-j"],
    ]
    options += [["--directory", "sub"], ["-o", "old"], ["CC=gcc"], ["-Csub"], ["-I", "inc"], ["-Otarget"]]
    file = choose.choice(
        [["-f", "own.mk"], ["-fown.mk"], ["--file=own.mk"], ["--makefile", "own.mk"], ["-sf", "own.mk"]]
    )
    parts = [*choose.sample(options, 5), file, ["first"], ["lib/second.so"]]
    choose.shuffle(parts)
    found = make_arguments([word for part in parts for word in part])
    assert (found.files, sorted(found.goals)) == (["own.mk"], ["first", "lib/second.so"])
