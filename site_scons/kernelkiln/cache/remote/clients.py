"""Getting and putting bytes in a folder, or through obstore in S3, GCS, Azure or on an HTTP server."""

import base64
import configparser
import contextlib
import netrc
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from kernelkiln.base.addresses import without_credentials
from kernelkiln.base.files import write_atomic

TOKEN_VARIABLE = "KERNELKILN_REMOTE_TOKEN"
CHUNK_BYTES = 2**18
# The connection decides when a store is too slow.
_PATIENCE = {"timeout": "1h", "connect_timeout": "3s"}
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=2)}
_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


class StoreFailed(Exception):
    """The text is ours alone: a store's own answer may quote a credential."""


class Forbidden(StoreFailed):
    """S3 also says this of a missing key, to a user who may not list the bucket."""


class Client(Protocol):
    """Any thread may call it. Both methods raise `StoreFailed`."""

    def get(self, key: str) -> Iterator[bytes]:
        """Its chunks as they arrive, and none if it is missing."""

    def put(self, key: str, data: bytes) -> None: ...


class FolderClient:
    """A folder, as on a network file system."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> Iterator[bytes]:
        try:
            with contextlib.suppress(FileNotFoundError), (self._folder / key).open("rb") as stream:
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        except OSError as error:
            raise StoreFailed(f"cannot be read ({error.strerror})") from None

    def put(self, key: str, data: bytes) -> None:
        try:
            write_atomic(self._folder / key, data)
        except OSError as error:
            raise StoreFailed(f"cannot be written ({error.strerror})") from None


def _http_options(url: str) -> dict[str, Any]:
    parts, headers = urlsplit(url), {}
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if not login and (found := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or "")):
            login = found[0], found[2] or ""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        headers["Authorization"] = f"Bearer {token}"
    elif login:
        headers["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
    return {**_PATIENCE, "allow_http": True, "default_headers": headers}


def _aws_profile() -> dict[str, Any]:
    """obstore reads the variables and a machine's role, and not the files that `aws configure` writes."""
    files, profile = configparser.RawConfigParser(strict=False), os.environ.get("AWS_PROFILE") or "default"
    names = (("AWS_CONFIG_FILE", "~/.aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    files.read([os.path.expanduser(os.environ.get(name) or default) for name, default in names], encoding="utf-8-sig")
    found = {
        key: text for name in (f"profile {profile}", profile) if name in files for key, text in files[name].items()
    }
    wanted = [] if "AWS_ACCESS_KEY_ID" in os.environ else list(_AWS_KEYS)
    wanted += () if os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"} else ("region",)
    return {key: found[key] for key in wanted if key in found}


def _failure(error: Exception) -> StoreFailed:
    status = re.search(r"status code: (\d{3})|\b([45]\d\d) [A-Z][a-z]+", str(error))
    number = status and (status[1] or status[2])
    if number in ("401", "403"):
        return (Forbidden if number == "403" else StoreFailed)(f"refuses us (status {number}); check the credentials")
    return StoreFailed(f"answers with status {number}" if number else "cannot be reached, or has no credentials for us")


class ObjectStoreClient:
    """A store with a URL. It takes the credentials that its provider's own tools take."""

    def __init__(self, url: str) -> None:
        from obstore import store

        options: dict[str, Any] = {"retry_config": _RETRIES, "client_options": {**_PATIENCE, "allow_http": True}}
        scheme, _, rest = without_credentials(url).partition(":")
        url_alone = f"{scheme.lower()}:{rest.rstrip('/')}"
        try:
            if url_alone.startswith("http"):
                options["client_options"] = _http_options(url)
                self._store: Any = store.HTTPStore(url_alone, **options)
            else:
                self._store = store.from_url(url_alone, **options, **_aws_profile() if scheme.lower() == "s3" else {})
        except Exception:
            raise StoreFailed("cannot be opened; check its variables and credential files") from None

    def get(self, key: str) -> Iterator[bytes]:
        try:
            with contextlib.suppress(FileNotFoundError):
                yield from map(bytes, self._store.get(key).stream(CHUNK_BYTES))
        except Exception as error:
            raise _failure(error) from None

    def put(self, key: str, data: bytes) -> None:
        try:
            self._store.put(key, data, use_multipart=False)
        except Exception as error:
            raise _failure(error) from None


def client_for(address: str | Path) -> Client:
    return FolderClient(address) if isinstance(address, Path) else ObjectStoreClient(address)
