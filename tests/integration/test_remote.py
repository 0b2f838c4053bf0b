"""A remote store behind the cache. Each machine has its own copy of the tree, and a cache that starts empty."""

import base64
import itertools
import subprocess

import pytest

from support.foreign import cuda_files, returned
from support.fuzz_store import check_seed
from support.projects import manifest
from support.stores import LOGIN_PAGE, Answer, HttpStore, aws_variables, nginx_server, rclone_server

C_BUILD = ["--", "sh", "-c", "gcc -fPIC -c a.c && gcc -shared a.o -o a.so"]


@pytest.fixture
def machine(empty, store, tmp_path):
    empty.write({"a.c": '#include "v.h"\nint a() { return V; }\n', "v.h": "#define V 1\n"})
    numbers = itertools.count()

    def machine(project=empty):
        folder = tmp_path / f"machine{next(numbers)}"
        copy = project.copy_to(folder / "tree")
        copy.environ |= {"KERNELKILN_CACHE": str(folder / "cache"), "KERNELKILN_REMOTE_CACHE": store.url}
        return copy

    return machine


def build(machine, *variables, value=1, **environ):
    output = machine.kiln("run", *variables, *C_BUILD, **environ)
    assert returned(machine.root / "a.so", "a") == [value]
    return output


def test_objects_and_steps_travel_by_get_and_put_alone(empty, machine, store, toolkit):
    empty.write(cuda_files(1)).environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)

    def compile_for(*numbers):
        targets, tree = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers], machine()
        output = tree.kiln("run", "--", "nvcc", *targets, "-Xcompiler=-fPIC", "-shared", "src/k1.cu", "-o", "k.so")
        assert returned(tree.root / "k.so", "k1") == [1]
        return output

    assert "gave 0 objects, and took 1" in compile_for(80, 90)
    assert "compiled 0 files" in compile_for(80, 90)
    assert "from 4 cached steps" in compile_for(80)
    assert store.methods == {"GET", "PUT"} and not store.written_twice_in_a_second


def test_each_version_of_a_header_keeps_its_object(machine):
    for value, expected in ((1, "compiled 1 file"), (2, "compiled 1 file"), (1, "took 1 from"), (2, "took 1 from")):
        assert expected in build(machine().write({"v.h": f"#define V {value}\n"}), value=value)


@pytest.mark.parametrize("kind", ["manifests", "results", "blobs"])
def test_a_damaged_entry_is_compiled_again_and_mended(machine, store, kind):
    build(machine())
    store.damage(lambda path: f"/{kind}/" in path)
    assert "compiled 1 file" in build(machine())
    assert "took 1 from the cache" in build(machine())


def test_what_the_cache_had_before_is_uploaded_once(machine, store):
    first = machine()
    build(first, "remote_cache=off")
    assert "and took 1" in build(first)
    store.requests.clear()
    build(first)
    assert store.methods == {"GET"}
    assert "took 1 from the cache" in build(machine())


@pytest.mark.parametrize("variable", ["remote_cache_readonly=1", "cache_readonly=1"])
def test_it_can_be_read_only(machine, store, variable):
    build(machine(), "cache=off")
    before, second = dict(store.entries), machine()
    assert "took 1 from the cache" in build(second, variable)
    build(second.write({"v.h": "#define V 2\n"}), variable, value=2)
    assert store.entries == before
    assert second.root.with_name("cache").exists() == variable.startswith("remote")


def quoting(status, *methods):
    """Real stores quote what they were sent."""
    return lambda _, asked: Answer(status, asked.headers["Authorization"].encode()) if asked.method in methods else None


@pytest.mark.parametrize(
    "answer, warning",
    [
        pytest.param(None, "it refuses connections", id="gone"),
        pytest.param(lambda store, _: store.closed.wait() and Answer(0), "has not answered", id="silent"),
        pytest.param(quoting(500, "GET"), "answers with status 500", id="broken"),
        pytest.param(quoting(403, "GET", "PUT"), "denies access (status 403)", id="closed"),
        pytest.param(quoting(405, "PUT"), "status 405; going on without 1 upload", id="takes nothing"),
        pytest.param(lambda *_: Answer(200, LOGIN_PAGE), "a login page", id="login page"),
        pytest.param(lambda _, asked: Answer(201) if asked.method == "PUT" else None, "does not keep", id="forgets"),
        pytest.param(lambda _, asked: Answer(307, b"", [("Location", asked.path)]), "in a circle", id="circle"),
    ],
)
def test_a_store_that_fails_costs_one_warning_and_shows_no_credential(machine, store, answer, warning):
    store.answer = lambda request: answer(store, request)
    if answer is None:
        store.close()
    tree = machine()
    output = build(tree, f"remote_cache={store.url.replace('//', '//me:s3cr%40t@')}", "verbose=1", "build=../state")
    assert output.count("the remote cache") == 1 and warning in output
    files = b"".join(path.read_bytes() for path in tree.root.parent.rglob("*") if path.is_file())
    for secret in ("s3cr", base64.b64encode(b"me:s3cr@t").decode()):
        assert secret not in output and secret.encode() not in files


def test_a_store_may_say_forbidden_of_what_it_lacks(machine, store):
    store.answer = lambda asked: Answer(403) if asked.method == "GET" and asked.path not in store.entries else None
    assert "refuses" not in build(machine())
    assert "took 1 from the cache" in build(machine())


def test_the_usual_credentials_reach_an_http_store(machine, store, tmp_path):
    wanted = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    store.answer = lambda request: None if request.headers["Authorization"] == wanted else Answer(401)
    assert "and took 1" in build(machine(), f"remote_cache={store.url.replace('//', '//me:p%40ss@')}")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    assert "gave 1 object" in build(machine(), NETRC=str(tmp_path / "netrc"))
    wanted = "Bearer token"
    assert "gave 1 object" in build(machine(), KERNELKILN_REMOTE_TOKEN="token")


def test_a_redirect_keeps_the_method_and_no_credential_follows_it_to_another_server(machine, store):
    other = HttpStore()
    store.answer = lambda request: Answer(302, b"", [("Location", other.origin + request.path)])
    assert "and took 1" in build(machine(), KERNELKILN_REMOTE_TOKEN="token")
    assert "gave 1 object" in build(machine(), KERNELKILN_REMOTE_TOKEN="token")
    assert {request.headers["Authorization"] for request in other.requests} == {None}
    other.close()


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (4, 5, 6))])
def test_a_store_that_fails_at_random(seed):
    assert check_seed(seed)


@pytest.fixture
def rclone(needs):
    needs("rclone")
    if subprocess.run(["rclone", "serve", "s3", "--auth-key=a,b", "--help"], capture_output=True).returncode:
        pytest.skip("this rclone cannot serve S3")
    return rclone_server


def test_a_real_s3_server(machine, rclone, tmp_path):
    (tmp_path / "s3/team").mkdir(parents=True)
    with rclone("s3", tmp_path / "s3", "--auth-key=dummy,dummy") as endpoint:
        store, keys = "remote_cache=s3://team/kiln", aws_variables(endpoint, tmp_path)
        assert "and took 1" in build(machine(), store, **keys)
        assert "gave 1 object" in build(machine(), store, **keys)
        assert "denies access" in build(machine(), store, **keys | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        assert "NoSuchBucket" in build(machine(), "remote_cache=s3://absent/kiln", **keys)


def test_a_real_webdav_server(machine, rclone, tmp_path):
    (tmp_path / "dav").mkdir()
    with rclone("webdav", tmp_path / "dav") as address:
        assert "and took 1" in build(machine(), f"remote_cache={address}/team/kiln")
        assert "gave 1 object" in build(machine(), f"remote_cache={address}/team/kiln")


def test_nginx_that_makes_no_folders_by_itself(machine, tmp_path, needs):
    needs("nginx")
    with nginx_server(tmp_path / "dav") as address:
        assert "and took 1" in build(machine(), f"remote_cache={address}/team/kiln")
        assert "gave 1 object" in build(machine(), f"remote_cache={address}/team/kiln")


def test_a_webdav_server_that_wants_no_slash_after_a_folder(machine, store):
    store.folders = {"/"}
    store.answer = lambda request: Answer(409) if request.path.endswith("/") else None
    assert "and took 1" in build(machine())


def test_a_shard_fails_until_its_objects_are_in_the_store(fake, machine, store):
    manifests, foreign = machine(fake), machine().write({"a.cu": "int a;\n"})
    commands = [
        lambda **options: manifests.scons("shard=1/1", **options),
        lambda **options: foreign.kiln("run", "shard=1/1", "--", "nvcc", "-c", "a.cu", **options),
    ]
    store.answer = lambda request: Answer(400) if request.method == "PUT" else None
    for command in commands:
        assert "did not reach the remote cache" in command(fails=True)
    store.answer = lambda request: None
    for command in commands:
        command()
    assert machine(fake).scons().compiled == 0
    assert "gave 1 object" in machine(foreign).kiln("run", "--", "nvcc", "-c", "a.cu")


def test_shards_of_manifests_and_their_costs_travel_through_a_folder(fake, machine, tmp_path):
    fake.write({"kernels/fill/kernel.toml": manifest(range(4))})
    store = f"remote_cache={tmp_path / 'shared'}"
    assert [machine(fake).scons(store, f"shard={n}/2", *["cache=off"] * (n - 1)).compiled for n in (1, 2)] == [2, 2]
    last = machine(fake)
    assert last.scons(store).compiled == 0 and len(last.results()) == 4
    edited = machine(fake).write({"kernels/fill/kernel.toml": manifest([7])})
    assert "guess" in edited.kiln("plan", "remote_cache=off") and "guess" not in edited.kiln("plan", store)


def test_after_a_hit_its_neighbours_are_fetched_and_none_is_compiled_on_a_guess(empty, machine):
    empty.write({"a.cu": "int a;\n", "b.cu": "int b;\n", "Makefile": "all:\n\tnvcc -c a.cu\n\tnvcc -c b.cu\n"})
    machine().kiln("run", "--", "make")
    output = machine().write({"unused.cu": "int unused;\n"}).kiln("run", "jobs=2", "--", "make")
    assert "compiled 0 files" in output and "took 2 from the cache" in output and "[1/" not in output
