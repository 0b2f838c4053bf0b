"""Build variables: their names, their values and where each value came from."""

import importlib.util
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kernelkiln.base.addresses import is_url, without_credentials
from kernelkiln.base.endpoints import PRESETS, Endpoint, Pairs, is_endpoint, parse_headers, parse_properties
from kernelkiln.base.errors import KilnError, Problems, closest, suggest
from kernelkiln.base.quantities import GIB, parse_seconds, parse_size
from kernelkiln.base.secrets import HIDDEN
from kernelkiln.base.settings_files import SettingsFile, user_file
from kernelkiln.base.tls import check_certificates
from kernelkiln.base.user import claim_folder, is_writable, real_user

COMMAND_LINE = "the command line"
DEFAULT = "the default"
MOST_PIECES = 128
MAX_JOBS = 100_000
# The API does not tell how large a farm is.
DEFAULT_SLOTS = 32
# The most members of a unit, where nothing limits them.
UNLIMITED = 10**9
_STORES = ("s3", "gs", "az", "http", "https", "grpc", "grpcs")
_NO, _YES = ("0", "no", "off", "false", "none"), ("1", "yes", "on", "true")


def _switch(text: str) -> bool:
    if text.lower() not in _NO + _YES:
        raise KilnError("write 1 or 0")
    return text.lower() in _YES


def _number(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not re.fullmatch("[0-9]{1,9}", text) or not 0 < int(text) <= MAX_JOBS:
        raise KilnError(f"write auto, or a number from 1 to {MAX_JOBS}")
    return int(text)


def _choice(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise KilnError("unknown value" + suggest(text, words))
        return text.lower()

    return parse


def _fuse(text: str) -> str | int:
    if re.fullmatch("0*[1-9][0-9]{0,8}", text):
        return int(text)
    if text.lower() not in (*_NO, *_YES, "auto", "stable"):
        raise KilnError("write auto, off, stable or a number of instances")
    if text.lower() in _NO:
        return 1
    return "stable" if text.lower() == "stable" else "auto"


def _pieces(text: str) -> int | None:
    if text.lower() in ("auto", *_NO):
        return None if text.lower() == "auto" else 1
    if not re.fullmatch("[0-9]{1,3}", text) or not 0 < int(text) <= MOST_PIECES:
        raise KilnError(f"write auto, off, or a number from 1 to {MOST_PIECES}")
    return int(text)


def _files(text: str) -> int:
    if text.lower() in ("all", *_NO):
        return UNLIMITED if text.lower() == "all" else 0
    if not re.fullmatch("[0-9]{1,9}", text):
        raise KilnError("write all, off or a number of files")
    return int(text)


def _lazy(text: str) -> str | None:
    if text.lower() not in (*_NO, *_YES, "all"):
        raise KilnError("write 1, all or 0")
    return None if text.lower() in _NO else "1" if text.lower() in _YES else "all"


def _spills(text: str) -> int | None:
    if text.lower() in ("off", "none"):
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise KilnError("write off, or a number of bytes such as 0 or 64")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4}) */ *([0-9]{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise KilnError("write it like 2/8, from 1/8 to 8/8")
    return int(match[1]), int(match[2])


def _command(text: str) -> tuple[str, ...]:
    if text.lower() in _NO:
        return ()
    try:
        return (text,) if os.path.isfile(text) else tuple(shlex.split(text))
    except ValueError as error:
        raise KilnError(str(error).lower()) from None


def _path(text: str) -> Path:
    if re.match("~(?:/|$)", path := os.path.expanduser(text)):
        raise KilnError("there is no home folder for the ~; set HOME, or write the whole path")
    return Path(path)


def _cache(text: str) -> Path | None:
    if is_url(text):
        raise KilnError(f"it must be a folder; for a shared store, write remote_cache={without_credentials(text)}")
    return None if text.lower() in _NO else _path(text)


def _server(text: str) -> str:
    Endpoint.parse(text)
    if not all(map(importlib.util.find_spec, ("grpc", "google", "google.protobuf", "google.rpc"))):
        raise KilnError("it needs gRPC; run pip install 'kernelkiln[remote]'")
    return text


def _executor(text: str) -> str:
    if is_endpoint(text):
        return _server(text)
    if text.lower() not in ("local", "slurm"):
        hint = f"; did you mean '{match}'?" if (match := closest(text, ("local", "slurm"))) else ""
        raise KilnError(f"write local, slurm, or a server's URL such as grpcs://host:443{hint}")
    return text.lower()


def _remote_cache(text: str) -> str | Path | None:
    """A URL, or a folder."""
    if is_endpoint(text):
        return _server(text)
    if not is_url(text):
        return None if text.lower() in _NO else _path(text)
    try:
        url = urlsplit(text)
        has_host = bool(url.hostname) and url.port != 0 and "@" not in url.path
    except ValueError:
        raise KilnError("it is no URL; write one like https://host/folder, with any password percent-encoded") from None
    if url.scheme == "file":
        return Path(url.path)
    if url.scheme not in _STORES:
        raise KilnError(f"write a folder, or a URL that starts with one of {', '.join(f'{s}://' for s in _STORES)}")
    if not has_host:
        raise KilnError(
            "it names no host or bucket; write it like s3://bucket/folder, with any password percent-encoded"
        )
    if url.query or url.fragment or (url.username and not url.scheme.startswith("http")):
        raise KilnError("give the store's options and credentials in its own variables, such as AWS_ENDPOINT_URL")
    return text


def _ahead(text: str) -> bool:
    if text.lower() not in (*_NO, *_YES, "auto"):
        raise KilnError("write auto or off")
    return text.lower() not in _NO


def _variable(
    meaning: str,
    parse: Callable[[str], Any] = str,
    default: Any = None,
    also: tuple[str, ...] = (),
    only: str = "",
    under_run: str = "",
    examples: str = "",
) -> Any:
    """It is for `only` "scons" or "run", or for both. `under_run` is its meaning there, if that differs.

    A shell completes its value to one of the words of `examples`.
    """
    metadata = {"meaning": meaning, "parse": parse, "also": also, "only": only, "under_run": under_run}
    return field(default=default, metadata=metadata | {"examples": ("0 1" if parse is _switch else examples).split()})


@dataclass(frozen=True)
class Settings:
    """Each field with a meaning is a variable. Paths are absolute. `cache` is None when it is off."""

    arch: str | None = _variable(
        "The target architectures, in any common spelling. Default: the GPUs present.",
        also=("TORCH_CUDA_ARCH_LIST", "CUDAARCHS"),
        under_run="Keep only those of the build's architectures that these GPUs need. `native` means the GPUs present.",
        examples="native sm_80 sm_86 sm_89 sm_90 sm_90a sm_100a sm_120a",
    )
    cuda: str | None = _variable(
        "A toolkit's folder, a version to find or fetch, `auto` for any that fits, or `installed` to fetch none. "
        "Default: `CUDACXX`, `CUDA_HOME`, `CUDA_PATH`, then `PATH`.",
        under_run="Give the build this toolkit: a folder, a version to find or fetch, or `auto` for any that fits.",
        examples="auto installed",
    )
    cxx: str | None = _variable(
        "The host compiler. Default: `g++`.", also=("CUDAHOSTCXX", "NVCC_CCBIN", "CXX"), only="scons"
    )
    memory: int | None = _variable(
        "The memory for all compiles together, such as `12G`. Default: what is free, less a reserve.",
        lambda text: None if text.lower() == "auto" else parse_size(text),
    )
    jobs: int | None = _variable(
        "The most compiles at once, as with `-j`. Default: the usable cores.",
        _number,
        also=("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "BUILD_PARALLELISM"),
    )
    fuse: str | int = _variable(
        "Whether files are compiled together: `auto`, `off`, the most files or instances in one compile, "
        "or `stable` for groups that depend on the sources alone.",
        _fuse,
        "auto",
        examples="auto off stable",
    )
    pieces: int | None = _variable(
        "`auto` divides a file by kernel if the build would wait for it, and `off` never does. "
        "A number divides every file, into that many pieces at most. Default: `auto`, and `off` under `fuse=off`.",
        _pieces,
        examples="auto off",
    )
    ahead: bool = _variable(
        "`off` compiles no file before the build asks for it, so files share no work. Default: `auto`.",
        _ahead,
        True,
        examples="auto off",
        only="run",
    )
    only: tuple[str, ...] = _variable(
        "Build only these instances or families: globs, separated by commas.",
        lambda text: tuple(re.findall(r"[^\s,;'\"]+", text)),
        (),
        only="scons",
    )
    usage: Path | None = _variable(
        "Build only the instances that this usage log lists, or the logs in this folder.",
        _path,
        under_run="With `lazy=`: compile now the kernels that this usage log lists, or the logs in this folder.",
    )
    lazy: str | None = _variable(
        "`1` compiles each costly kernel on its first use, and `all` cheap ones too.",
        _lazy,
        only="run",
        examples="0 1 all",
    )
    profile: str = _variable(
        "`release`; `dev` to optimise less, so that light kernels compile faster but run slower; "
        "or `debug` for `-G` and `-g`, in `build/debug`.",
        _choice("release", "dev", "debug"),
        "release",
        under_run="`dev` optimises kernels less, so they compile faster but run slower. "
        "The next build without it compiles them again.",
        examples="release dev debug",
    )
    compile_commands: bool = _variable(
        "`1` updates `compile_commands.json` for clangd after the build.", _switch, False, only="run"
    )
    build: Path = _variable(
        "The build folder. Default: `build`.",
        _path,
        Path("build"),
        under_run="The folder for kernelkiln's own records of the build. Default: one in `tools`.",
    )
    cache: Path | None = _variable(
        "The folder for cached objects and learned costs, or `off`. Default: in the user's cache.",
        _cache,
    )
    cache_size: int = _variable("The cache is pruned to this size. Default: `20G`.", parse_size, 20 * GIB)
    cache_readonly: bool = _variable("Read the cache and the remote store, and write to neither.", _switch, False)
    remote_cache: str | Path | None = _variable(
        "A shared store behind the cache: `s3://`, `gs://`, `az://`, `http(s)://`, `grpc(s)://` or a folder.",
        _remote_cache,
    )
    remote_cache_readonly: bool = _variable("Read the remote store and never write to it.", _switch, False)
    remote_cache_headers: Pairs = _variable(
        "Headers for a `grpc(s)://` store. Default: `executor_headers`, if both are on one host and port.",
        parse_headers,
        (),
    )
    tools: Path = _variable("The folder for fetched toolkits and CUTLASS. Default: in the user's cache.", _path)
    paths: str | None = _variable(
        "`any` reuses an object from another copy of the tree even if `__FILE__` in it names that copy, and `exact` "
        "does not. Default: `any` for toolkits, virtual environments, JIT builds and wheels that are built in a "
        "temporary folder, and otherwise `exact`.",
        _choice("exact", "any"),
        examples="exact any",
        only="run",
    )
    verify: int = _variable(
        "Compile this many fused or divided files, or `all`, again with plain nvcc, and compare the objects.",
        _files,
        0,
        examples="all off",
        only="run",
    )
    launcher: tuple[str, ...] = _variable(
        "A command put before each compile, such as `ccache`.", _command, (), only="scons"
    )
    huge_pages: bool = _variable("Give heavy compiles huge pages when memory is ample. Default: `1`.", _switch, True)
    executor: str = _variable(
        "`local`, `slurm`, or a farm that serves the Remote Execution API: `grpc(s)://host:port/instance`.",
        _executor,
        "local",
        examples="local slurm",
    )
    executor_preset: str | None = _variable(
        f"Tell the farm each action's memory and cores, in the words of this server: `{'`, `'.join(PRESETS)}`.",
        _choice(*PRESETS),
        examples=" ".join(PRESETS),
    )
    executor_properties: Pairs = _variable(
        "Platform properties of each action, such as `Pool=big,mem={mib}`. "
        "`{bytes}`, `{kib}` and `{mib}` stand for its memory, and `{cores}` for its cores.",
        parse_properties,
        (),
    )
    executor_headers: Pairs = _variable(
        "Headers for the farm, such as `authorization=Bearer TOKEN`, separated by commas.", parse_headers, ()
    )
    tls_ca: Path | None = _variable("The certificates to trust for `grpcs://`, as PEM. Default: the system's.", _path)
    tls_cert: Path | None = _variable("This client's certificate for `grpcs://`, as PEM.", _path)
    tls_key: Path | None = _variable("The private key for `tls_cert`. Default: the one in that file.", _path)
    partition: str | None = _variable("The Slurm partition.")
    account: str | None = _variable("The Slurm account.")
    slots: int | None = _variable(
        f"How many cores of a farm to count on, or the most Slurm jobs in flight. Default: {DEFAULT_SLOTS}, "
        "or the partition's CPUs up to 256.",
        _number,
    )
    shard: tuple[int, int] | None = _variable("Compile one share, such as `2/8`, into the cache.", _shard)
    deadline: float | None = _variable(
        "Start no compile that cannot end within this time, such as `5h`, and then exit with status 75.",
        parse_seconds,
        only="run",
    )
    offline: bool = _variable("Fetch no toolkit, CUTLASS or tool.", _switch, False)
    verbose: bool = _variable(
        "Print each command, and for each file why it is compiled, not fused or not cached.", _switch, False
    )
    time_trace: bool = _variable(
        "Compile every CUDA file anew with nvcc's time trace, so that the report names what costs most.", _switch, False
    )
    max_spills: int | None = _variable(
        "Fail if a kernel spills more than this many bytes of registers. Default: `off`.", _spills
    )
    # Each variable's text, without credentials, and its origin, and those in the environment that another source beat.
    given: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    overridden: tuple[tuple[str, str, str], ...] = ()

    @property
    def most_members(self) -> int:
        return self.fuse if isinstance(self.fuse, int) else UNLIMITED

    @property
    def may_divide(self) -> bool:
        return self.most_members > 1 and self.pieces != 1

    @property
    def stable(self) -> bool:
        """Whether units depend on the sources alone, as a release needs."""
        return self.fuse == "stable"

    def _endpoint(self, url: str, headers: Pairs) -> Endpoint:
        key = self.tls_key or self.tls_cert
        return replace(Endpoint.parse(url), headers=headers, ca=self.tls_ca, cert=self.tls_cert, key=key)

    @property
    def farm(self) -> Endpoint | None:
        return self._endpoint(self.executor, self.executor_headers) if is_endpoint(self.executor) else None

    @property
    def remote_store(self) -> str | Path | Endpoint | None:
        """The farm's headers go to no other server."""
        if not is_endpoint(self.remote_cache):
            return self.remote_cache
        store, farm = self._endpoint(str(self.remote_cache), self.remote_cache_headers), self.farm
        is_the_farm = farm and (farm.authority, farm.uses_tls) == (store.authority, store.uses_tls)
        return replace(store, headers=self.executor_headers) if is_the_farm and not store.headers else store

    @property
    def writes_to_remote(self) -> bool:
        return bool(self.remote_cache) and not (self.remote_cache_readonly or self.cache_readonly)

    @property
    def keeps_objects(self) -> bool:
        """Whether what is compiled outlasts the build."""
        return self.writes_to_remote or bool(self.cache and not self.cache_readonly)

    def origin(self, name: str) -> str:
        return self.given[name][1] if name in self.given else DEFAULT


VARIABLES = {variable.name: variable.metadata for variable in fields(Settings) if variable.metadata}
# The meaning of each variable that `scons` takes, and of each that `kernelkiln run` takes.
SCONS_VARIABLES = {name: each["meaning"] for name, each in VARIABLES.items() if each["only"] != "run"}
RUN_VARIABLES = {
    name: each["under_run"] or each["meaning"] for name, each in VARIABLES.items() if each["only"] != "scons"
}


def as_text(value: object) -> str:
    return ";".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def shown_value(name: str, text: str) -> str:
    """Any header or property may be a credential, and so may a mistyped name."""
    return HIDDEN if text and name.endswith(("_headers", "_properties")) else without_credentials(text)


def about_arch(settings: Settings, error: KilnError) -> KilnError:
    """The error, led by the value of `arch=` and where it was set."""
    return KilnError(f"arch={(settings.arch or 'native')[:200]} (from {settings.origin('arch')}): {error}")


def temporary_home() -> Path:
    """It stands in for the user's cache folder. What lies there is run, so nobody else may have written it."""
    folder = Path(tempfile.gettempdir(), f"kernelkiln-cache-{real_user().uid}")
    if not claim_folder(folder):
        raise KilnError(f"neither your cache folder nor {folder} is yours to write; set XDG_CACHE_HOME to one that is")
    return folder


def _home(environ: Mapping[str, str]) -> Path:
    """A container's user may have no home, or `/` for one. A read-only folder that an image has filled is used."""
    named = environ.get("XDG_CACHE_HOME") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = Path(os.path.expanduser(named), "kernelkiln")
    is_usable = not str(home).startswith("~") and (is_writable(home) or os.access(home, os.R_OK | os.X_OK))
    return home if is_usable else temporary_home()


def _from_folder(name: str, value: object, folder: Path) -> object:
    if name == "cuda" and "/" in str(value):
        return str(folder / _path(str(value)))
    return folder / value if isinstance(value, Path) else value


def read_settings(
    arguments: Mapping[str, str],
    environ: Mapping[str, str],
    table: object,
    root: Path,
    defaults: Mapping[str, object] | None = None,
    variant: Path | None = None,
    files: Sequence[SettingsFile] = (),
) -> Settings:
    """The first of these counts: the command line, the environment, the SConstruct's `defaults`, the project's
    `table`, the `files`, and the top level of the user's own file.

    Paths start from `root`, or from the folder of the file that has them. The build folder starts from `variant`, if
    SCons builds the root in such a folder.
    """
    problems, files = Problems(), [*files, user_file(environ).for_all]
    folders = {str(file.path): file.path.parent for file in files}
    typed = {name.lower().replace("-", "_"): text for name, text in arguments.items()}
    for origin, names in (
        (COMMAND_LINE, typed),
        ("KernelLibrary()", defaults or {}),
        (str(files[-1].path), files[-1].values),
    ):
        for name in names:
            if name not in VARIABLES:
                problems.add(origin, f"unknown variable '{name}'" + suggest(name, VARIABLES))

    values: dict[str, Any] = {"build": Path("build")}
    given, overridden = {}, []
    for name, variable in VARIABLES.items():
        offers: list[tuple[object, str]] = [(typed.get(name), COMMAND_LINE)]
        offers += [(environ.get(key), key) for key in (f"KERNELKILN_{name.upper()}", *variable["also"])]
        offers += [((defaults or {}).get(name), "SConstruct"), (getattr(table, name, None), "pyproject.toml")]
        offers += [(file.values.get(name), str(file.path)) for file in files]
        text = ""
        for offer, origin in offers:
            if offer is not None and (text := as_text(offer).strip()):
                given[name] = (shown_value(name, text), origin)
                try:
                    if isinstance(offer, dict):
                        raise KilnError("it must be text, a number, true or false, and not a table")
                    value = variable["parse"](text)
                    values[name] = _from_folder(name, value, folders[origin]) if origin in folders else value
                except KilnError as error:
                    problems.add(f"{name}={given[name][0]} (from {origin})", str(error))
                break
        for key in (f"KERNELKILN_{name.upper()}", *variable["also"]):
            if (other := environ.get(key, "").strip()) not in ("", text):
                overridden.append((name, shown_value(name, other), key))
    if values.get("fuse") == 1 and (values.get("pieces") or 1) > 1:
        problems.add(f"pieces={given['pieces'][0]} (from {given['pieces'][1]})", "fuse=off allows no pieces; drop one")
    problems.raise_any()
    values |= {name: _home(environ) / name for name in ("cache", "tools") if name not in values}
    if values.get("profile") == "debug" and given.get("build", ("", ""))[1] != COMMAND_LINE:
        values["build"] /= "debug"
    values["build"] = (variant or root) / values["build"]
    values |= {name: Path(os.path.abspath(root / path)) for name, path in values.items() if isinstance(path, Path)}
    if any(name.startswith("tls_") for name in values):
        check_certificates(*(values.get(name) for name in ("tls_ca", "tls_cert", "tls_key")))
    return Settings(**values, given=given, overridden=tuple(overridden))


def parse_assignments(words: list[str]) -> dict[str, str]:
    """`name=value` words, as SCons takes them."""
    for word in words:
        if "=" not in word:
            raise KilnError(f"'{without_credentials(word)}' is not a variable; write name=value, such as arch=sm_90a")
    return {name: value for name, _, value in (word.partition("=") for word in words)}
