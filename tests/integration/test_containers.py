"""Users and folders as containers have them, and the secrets that CI gives to a build."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from support.projects import REPOSITORY, Project, clean_environment
from support.runs import RUN

NO_ACCOUNT = 54321


@pytest.fixture
def stranger(needs):
    """A tree whose commands run as a user who has no account and no HOME, and may not search all of PATH."""
    if os.geteuid():
        pytest.skip("only root can become another user")
    needs("setpriv")
    top = Path(tempfile.mkdtemp(prefix="k-"))
    environ = clean_environment("") | {"TMPDIR": str(top), "PYTHONDONTWRITEBYTECODE": "1"}
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "KERNELKILN_CACHE", "KERNELKILN_TOOLS"):
        environ.pop(name, None)
    become = ["setpriv", f"--reuid={NO_ACCOUNT}", f"--regid={NO_ACCOUNT}", "--clear-groups"]

    (top / "closed").mkdir(mode=0)
    environ["PATH"] = f"{top}/closed/bin:{environ['PATH']}"
    # This Python may lie in root's home.
    python = shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath) or sys.executable
    environ["PYTHONPATH"] = f"{REPOSITORY}/site_scons:{sysconfig.get_path('purelib')}"

    class Stranger(Project):
        def start(self, *command, **environ):
            subprocess.run(["chown", "-R", str(NO_ACCOUNT), top], check=True)
            return super().start(*become, "env", *(python if w == sys.executable else w for w in command), **environ)

    tree = Stranger(top / "tree", environ).write({"a.cu": "__global__ void a() {}\n"})
    if tree.start(sys.executable, "-c", "import kernelkiln.cli.main").wait():
        pytest.skip("other users cannot read this checkout")
    yield tree
    shutil.rmtree(top)
    shutil.rmtree(f"/dev/shm/kernelkiln-{NO_ACCOUNT}", ignore_errors=True)


def test_a_user_with_no_home_has_a_cache_outside_the_tree(stranger):
    command = [*RUN, "--", "nvcc", "-c", "a.cu"]
    assert "compiled 1 file" in stranger.run(*command)
    assert "took 1 from the cache" in stranger.run(*command, HOME="/")
    assert "a.cu" in stranger.kiln("report") and sorted(os.listdir(stranger.root)) == ["a.cu", "a.o"]
    assert "no home folder" in stranger.kiln("cache", "cache=~/cache", fails=True)


def test_a_temporary_cache_that_another_user_has_made_is_not_used(stranger):
    (planted := stranger.root.with_name(f"kernelkiln-cache-{NO_ACCOUNT}")).mkdir()
    planted.chmod(0o777)
    assert "set XDG_CACHE_HOME" in stranger.kiln("cache", fails=True)


@pytest.mark.parametrize("is_outside", [True, False], ids=["fakeroot run", "run fakeroot"])
def test_under_fakeroot_files_are_cached_and_observed_as_ever(stranger, needs, is_outside):
    needs("fakeroot")
    stranger.write({"b.c": "#include <v.h>\nint b = V;\n", "late/v.h": "#define V 1\n"})
    script = ["sh", "-c", "nvcc -c a.cu && gcc -Iearly -Ilate -c b.c"]
    command = ["fakeroot", *RUN, "--", *script] if is_outside else [*RUN, "--", "fakeroot", *script]
    assert "compiled 2 files" in stranger.run(*command)
    assert "took 2 from the cache" in stranger.run(*command)
    assert "took 2 from the cache" in stranger.run(*RUN, "--", *script)
    output = stranger.write({"early/v.h": "#define V 2\n"}).run(*command)
    assert "compiled 1 file" in output and "took 1 from the cache" in output


def test_a_folder_whose_name_is_not_utf_8(empty, tmp_path):
    tree = empty.write({"a.cu": "__global__ void a() {}\n", "b.c": "int b;\n"}).copy_to(
        tmp_path / os.fsdecode(b"caf\xe9")
    )
    command = ["run", f"remote_cache={tree.root}/store", "--", "sh", "-c", "nvcc -c $PWD/a.cu && gcc -c $PWD/b.c"]
    for expected in ("compiled 2 files", "took 2 from the cache"):
        assert expected in (output := tree.kiln(*command)) and "failed" not in output
    tree.kiln("report", "page.html")
    assert "a.cu" in (tree.root / "page.html").read_text("utf-8") and tree.json("report")["files"]
    tree.kiln("init", "last-run", "name=p", "version=1")
    assert "a.cu" in "".join(path.read_text() for path in tree.root.glob("kernels/*/kernel.toml"))


def test_no_secret_reaches_the_journal_the_report_or_the_page(empty, tmp_path):
    makefile = (
        "all:\n\tgcc -DID=$(API_TOKEN) -DPASSWORD=$(SECOND) -c a.c\n\tg++ -Wa,--defsym,x$(API_TOKEN)=1 -c b.cpp\n"
    )
    empty.write({"a.c": "int a;\n", "b.cpp": "int b;\n", "Makefile": makefile})
    for number in (1, 2):
        secret = f"hunter{number}"
        script = [
            "sh",
            "-c",
            f"export X={secret}x; make SECOND={secret}y",
            f"-p{secret}",
            f"me:{secret}",
            f"{secret}==",
        ]
        said = empty.kiln("run", "verbose=1", "build=../state", "--", "env", f"API_TOKEN={secret}", *script)
    assert "its flags changed" in said
    report = empty.kiln("report", "build=../state", "page.html") + empty.kiln("report", "build=../state", "--json")
    assert "env API_TOKEN=… sh -c …" in report and "hunter" not in report
    written = [*empty.root.glob("page*"), *empty.root.with_name("state").rglob("*")]
    assert [path.name for path in written if path.is_file() and b"hunter" in path.read_bytes()] == ["commands.json"]
