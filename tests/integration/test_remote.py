"""A remote store behind the cache. Each machine has its own copy of the tree, and a cache that starts empty."""

import base64
import itertools
import subprocess

import pytest

from support.foreign import cuda_files, returned
from support.projects import manifest
from support.stores import HttpStore, s3_server

C_BUILD = ["--", "sh", "-c", "gcc -fPIC -c a.c && gcc -shared a.o -o a.so"]


@pytest.fixture
def store():
    store = HttpStore()
    yield store
    store.close()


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
    assert {method for method, _ in store.requests} == {"GET", "PUT"}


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
    assert {method for method, _ in store.requests} == {"GET"}
    assert "took 1 from the cache" in build(machine())


@pytest.mark.parametrize("variable", ["remote_cache_readonly=1", "cache_readonly=1"])
def test_it_can_be_read_only(machine, store, variable):
    build(machine(), "cache=off")
    before, second = dict(store.entries), machine()
    assert "took 1 from the cache" in build(second, variable)
    build(second.write({"v.h": "#define V 2\n"}), variable, value=2)
    assert store.entries == before
    assert second.root.with_name("cache").exists() == variable.startswith("remote")


@pytest.mark.parametrize(
    "fault, warning",
    [
        (lambda store: store.close(), "cannot be reached"),
        (lambda store: setattr(store, "hangs", True), "has not answered"),
        (lambda store: store.statuses.update(GET=500), "answers with status 500"),
        (lambda store: store.statuses.update(GET=403, PUT=403), "refuses us (status 403)"),
        (lambda store: store.statuses.update(PUT=405), "status 405; going on without writing"),
    ],
    ids=["gone", "silent", "broken", "closed", "takes nothing"],
)
def test_a_store_that_fails_costs_one_warning_and_shows_no_credential(machine, store, fault, warning):
    fault(store)
    tree = machine()
    output = build(tree, f"remote_cache={store.url.replace('//', '//me:s3cr%40t@')}", "verbose=1", "build=../state")
    assert output.count("the remote cache") == 1 and warning in output
    files = b"".join(path.read_bytes() for path in tree.root.parent.rglob("*") if path.is_file())
    for secret in ("s3cr", base64.b64encode(b"me:s3cr@t").decode()):
        assert secret not in output and secret.encode() not in files


def test_a_store_may_say_forbidden_of_what_it_lacks(machine, store):
    store.missing_status = 403
    assert "refuses" not in build(machine())
    assert "took 1 from the cache" in build(machine())


def test_the_usual_credentials_reach_an_http_store(machine, store, tmp_path):
    store.authorization = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert "and took 1" in build(machine(), f"remote_cache={store.url.replace('//', '//me:p%40ss@')}")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    assert "gave 1 object" in build(machine(), NETRC=str(tmp_path / "netrc"))
    store.authorization = "Bearer token"
    assert "gave 1 object" in build(machine(), KERNELKILN_REMOTE_TOKEN="token")


def test_a_real_s3_server(machine, needs, tmp_path):
    needs("rclone")
    if subprocess.run(["rclone", "serve", "s3", "--auth-key=a,b", "--help"], capture_output=True).returncode:
        pytest.skip("this rclone cannot serve S3")
    (tmp_path / "s3/team").mkdir(parents=True)
    (tmp_path / "credentials").write_text("[ci]\naws_access_key_id = key\naws_secret_access_key = secret\n")
    with s3_server(tmp_path / "s3", "key", "secret") as endpoint:
        store, common = "remote_cache=s3://team/kiln", {"AWS_ENDPOINT_URL": endpoint}
        keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", **common}
        assert "and took 1" in build(machine(), store, **keys)
        profile = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"), "AWS_PROFILE": "ci", **common}
        assert "gave 1 object" in build(machine(), store, **profile)
        assert "refuses us" in build(machine(), store, **keys | {"AWS_SECRET_ACCESS_KEY": "wrong"})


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
