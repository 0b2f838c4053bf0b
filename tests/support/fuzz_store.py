"""Seeded builds against a store that fails at random: `python -m support.fuzz_store FIRST_SEED BUILDS [AT_ONCE]`.

A seed has three machines in turn, each with an empty cache. The first two meet the faults, and each edits a file. Their
libraries must be right, and the store must get all that it does not refuse. The third meets none, and must find that.
"""

import random
import re
import sys
import tempfile
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelkiln.cache.action_cache import ActionCache, Query, entries_of
from kernelkiln.cache.store import MANIFESTS, Store
from support.foreign import returned
from support.projects import Project, clean_environment
from support.stores import LOGIN_PAGE, Answer, HttpStore, aws_variables, s3_error

NAMES = ["a", "b", "c"]
MAKEFILE = """\
all.so: a.o b.o c.o ; gcc -shared $^ -o $@
%.o: %.c ; gcc -fPIC -c $< -o $@
%.o: %.cu ; nvcc -arch=sm_80 -Xcompiler=-fPIC -c $< -o $@
"""
PASSING_FAULTS = {
    "slow down": s3_error(503, "SlowDown"),
    "error": s3_error(500, "InternalError"),
    "too many": Answer(429, headers=[("Retry-After", "1")]),
    "bad gateway": Answer(502, LOGIN_PAGE),
    "hung up": Answer(0),
}


class Faults:
    """Each request's fate follows from the seed, its key and how often that has been asked for."""

    def __init__(self, seed, store):
        chance, self._seed, self._store = random.Random(seed), seed, store
        self.kind = chance.choices(["http", "webdav", "s3", "login page"], [5, 3, 4, 1])[0]
        self._failing_share, self._refused_share = chance.choice([0.05, 0.15, 0.3]), chance.choice([0, 0, 0.1])
        self._tries, self.met, self.refused = Counter(), Counter(), set()
        store.folders = {"/"} if self.kind == "webdav" else None

    def _meet(self, fault, answer):
        self.met[fault] += 1
        return answer

    def _read(self, request, chance):
        answer = self._store.as_a_store(request)._replace(is_chunked=chance.random() < 0.5)
        if answer.status == 200 and chance.random() < self._failing_share:
            return self._meet("cut short", answer._replace(is_cut=True))
        if answer.status == 200 and "/blobs/" in request.path and chance.random() < self._failing_share / 3:
            return self._meet("damaged", answer._replace(body=answer.body[:60] + zlib.compress(bytes(2**24))))
        return self._meet("chunked", answer) if answer.is_chunked else answer

    def __call__(self, request):
        if self.kind == "login page":
            return self._meet("login page", Answer(200, LOGIN_PAGE))
        is_moved, path = request.path.startswith("/moved"), request.path.removeprefix("/moved")
        self._tries[request.method, path] += 1
        chance = random.Random(f"{self._seed} {request.method} {path} {self._tries[request.method, path]}")
        if self.kind == "s3" and "/eu-west-1/s3/" not in request.headers["Authorization"]:
            return self._meet("region", s3_error(301, "PermanentRedirect", ("x-amz-bucket-region", "eu-west-1")))
        if self.kind != "s3" and not is_moved and chance.random() < 0.2:
            return self._meet(
                "redirect", Answer(chance.choice([301, 302, 307, 308]), b"", [("Location", f"/moved{path}")])
            )
        if chance.random() < self._failing_share:
            return self._meet(*chance.choice(list(PASSING_FAULTS.items())))
        if request.method == "PUT" and random.Random(f"{self._seed} {path}").random() < self._refused_share:
            self.refused.add(path)
            return self._meet("refused", s3_error(chance.choice([400, 403, 413]), "EntityTooLarge"))
        request = request._replace(path=path)
        if request.method == "GET":
            return self._read(request, chance)
        answer = self._store.as_a_store(request)
        if request.method == "PUT" and chance.random() < self._failing_share / 3:
            return self._meet("answer lost", Answer(0))
        return self._meet("folder race", answer) if answer.status == 405 else answer


def _hits_in(folder):
    cache = ActionCache(Store.at(folder))
    for manifest in folder.glob(f"v2/{MANIFESTS}/*/*"):
        yield from cache.local_hits(Query(manifest.name, lambda *_: True))


def _check_store(store, refused, cache):
    """Returns whether all of this cache's results are whole in the store."""
    is_whole = True
    for hit in _hits_in(cache):
        *contents, manifest = (f"/kiln/{entry.path}" for entry in entries_of(hit))
        assert not (lost := set(contents) - refused - store.entries.keys()), f"the store lacks {lost}"
        if refused.isdisjoint([*contents, manifest]):
            listed = entries_of(hit)[-1].decode(store.entries.get(manifest, b"")) or b""
            assert hit.candidate.result.encode() in listed, f"{manifest} does not list its result"
        else:
            is_whole = False
    return is_whole


def check_seed(seed):
    """Returns the faults that were met."""
    chance, store = random.Random(seed), HttpStore()
    store.answer = faults = Faults(seed, store)
    values, has_cuda, is_whole = dict.fromkeys(NAMES, 0), seed % 5 == 0, False
    with tempfile.TemporaryDirectory() as folder:
        for number, meets_faults in enumerate([True, True, False]):
            top, store.write_times = Path(folder, str(number)), {}
            project = Project(top / "tree", clean_environment(top / "cache") | aws_variables(store.origin, top))
            if meets_faults:
                values[chance.choice(NAMES)] = chance.randrange(1, 1000)
            else:
                store.answer = lambda request: None
            files = {f"{name}.c": f"int {name}() {{ return {value}; }}\n" for name, value in values.items()}
            if has_cuda:
                files["c.cu"] = f'extern "C" {files.pop("c.c")}'
            makefile = MAKEFILE.replace("gcc -shared", "nvcc -shared") if has_cuda else MAKEFILE
            address = "s3://kiln" if faults.kind == "s3" else store.url
            words = [f"remote_cache={address}", f"build={top}/state", "paths=any", "--", "make", "-j3"]
            output = project.write({"Makefile": makefile, **files}).kiln("run", *words)
            try:
                assert returned(project.root / "all.so", *NAMES) == list(values.values())
                if faults.kind == "login page" and meets_faults:
                    assert "login page" in output and not re.search(r"and took [1-9]", output)
                elif meets_faults:
                    is_whole = _check_store(store, faults.refused, top / "cache")
                    assert not store.written_twice_in_a_second
                else:
                    assert "compiled 0 files" in output or not is_whole
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, {faults.kind}, machine {number}: {error}\n{output}") from error
    store.close()
    return faults.met


if __name__ == "__main__":
    first, builds, at_once = map(int, [*sys.argv[1:], 4][:3])
    with ThreadPoolExecutor(at_once) as threads:
        met = sum(threads.map(check_seed, range(first, first + builds // 2)), Counter())
    print(f"{builds} builds were right. They met: {dict(met)}")
