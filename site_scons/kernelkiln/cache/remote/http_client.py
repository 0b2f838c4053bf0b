"""A store on an HTTP or WebDAV server."""

import base64
import contextlib
import functools
import io
import netrc
import os
import urllib.request
from collections.abc import Iterator
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from kernelkiln.base.addresses import without_credentials
from kernelkiln.cache.encoding import starts_as_entry
from kernelkiln.cache.remote.client import (
    CHUNK_BYTES,
    CONNECT_SECONDS,
    NOT_A_STORE,
    SILENCE_SECONDS,
    StoreFailed,
    Unavailable,
    Unusable,
    failure_of_network,
    failure_of_status,
)

TOKEN_VARIABLE = "KERNELKILN_REMOTE_TOKEN"
MOST_REDIRECTS, MOST_CONNECTIONS = 5, 32
_MISSING, _LACKS_FOLDER = (404, 410), (404, 409)


def _basic(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(os.fsencode(f'{user}:{password}')).decode()}"


def _login_in(url: str) -> str:
    parts = urlsplit(url)
    return _basic(unquote(parts.username), unquote(parts.password or "")) if parts.username else ""


def _authorization(url: str) -> str:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not (token.isascii() and token.isprintable()):
            raise Unusable(f"cannot be given {TOKEN_VARIABLE}, which contains a character that is not valid in a token")
        return f"Bearer {token}"
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        found = not _login_in(url) and netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(url).hostname or "")
        if found:
            return _basic(found[0], found[2] or "")
    return _login_in(url)


@functools.cache
def _pool(scheme: str, host: str) -> urllib3.PoolManager:
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    if not (proxy := proxies.get(scheme) or proxies.get("all")):
        return urllib3.PoolManager(maxsize=MOST_CONNECTIONS)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    headers = {"Proxy-Authorization": _login_in(proxy)} if _login_in(proxy) else {}
    return urllib3.ProxyManager(without_credentials(proxy), proxy_headers=headers, maxsize=MOST_CONNECTIONS)


def _finish(answer: urllib3.BaseHTTPResponse) -> bytes:
    """Gives the start of its body. The connection is used again if that was all."""
    start = answer.read(CHUNK_BYTES)
    answer.close()
    answer.release_conn()
    return start


def _failure(answer: urllib3.BaseHTTPResponse) -> StoreFailed:
    return failure_of_status(answer.status, retry_after=answer.headers.get("Retry-After", ""))


@contextlib.contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        raise failure_of_network(error) from None


class HttpClient:
    def __init__(self, url: str) -> None:
        self._url, self._authorization = without_credentials(url).rstrip("/"), _authorization(url)
        self._has_read_back = False

    def log_in(self) -> None:
        """Its credentials do not change."""

    def _may_have_credentials(self, url: str) -> bool:
        """Only the same server gets them, or its twin that has TLS."""
        own, other = urlsplit(self._url), urlsplit(url)
        is_upgrade = (own.scheme, own.port, other.scheme, other.port) == ("http", None, "https", None)
        return own.hostname == other.hostname and (is_upgrade or (own.scheme, own.port) == (other.scheme, other.port))

    def _ask(self, method: str, url: str, data: bytes | None = None) -> tuple[urllib3.BaseHTTPResponse, bool]:
        """The last answer, and whether a redirect led there. The method is kept, or an upload would become a GET."""
        for redirects in range(MOST_REDIRECTS + 1):
            parts, headers = urlsplit(url), {} if data is None else {"Content-Length": str(len(data))}
            if self._authorization and self._may_have_credentials(url):
                headers["Authorization"] = self._authorization
            answer = _pool(parts.scheme, parts.netloc).urlopen(
                method,
                url,
                body=None if data is None else io.BytesIO(data),
                headers=headers,
                retries=False,
                redirect=False,
                preload_content=False,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENCE_SECONDS),
            )
            location = answer.get_redirect_location()
            if not location or (answer.status == 303 and method != "GET"):
                return answer, bool(redirects or location)
            _finish(answer)
            url = urljoin(url, location)
            if urlsplit(url).scheme not in (parts.scheme, "https"):
                raise StoreFailed("redirects to an address without TLS")
        raise StoreFailed("redirects in a circle")

    def _start_of(self, key: str) -> bytes:
        answer, _ = self._ask("GET", f"{self._url}/{key}")
        start = _finish(answer)
        if answer.status not in (200, 403, *_MISSING):
            raise _failure(answer)
        return start if answer.status == 200 else b""

    def get(self, key: str) -> Iterator[bytes]:
        with _network_errors():
            answer, _ = self._ask("GET", f"{self._url}/{key}")
            if answer.status != 200:
                _finish(answer)
                if answer.status in _MISSING:
                    return
                raise _failure(answer)
            try:
                start = answer.read(CHUNK_BYTES)
                # A damaged entry looks the same, but a store has nothing under a name that nobody has used.
                if not starts_as_entry(start) and self._start_of(f"{key}-{os.urandom(8).hex()}"):
                    raise StoreFailed(NOT_A_STORE)
                yield start
                yield from answer.stream(CHUNK_BYTES)
            finally:
                answer.close()
                answer.release_conn()

    def _ask_for_folder(self, folder: str) -> urllib3.BaseHTTPResponse:
        """RFC 4918 advises a slash at the end, and nginx insists on it. Some servers want none."""
        for url in (folder, folder.rstrip("/")):
            answer, _ = self._ask("MKCOL", url)
            _finish(answer)
            if answer.status not in _LACKS_FOLDER:
                break
        return answer

    def _make_folder_of(self, url: str) -> None:
        """Another upload may be first. RFC 4918 then answers 405, which is no failure."""
        folder = urljoin(url.rstrip("/"), ".")
        answer = self._ask_for_folder(folder)
        if answer.status in _LACKS_FOLDER and urlsplit(folder).path != "/":
            self._make_folder_of(folder)
            answer = self._ask_for_folder(folder)
        if isinstance(failure := _failure(answer), Unavailable):
            raise failure

    def put(self, key: str, data: bytes) -> None:
        with _network_errors():
            answer, was_redirected = self._ask("PUT", url := f"{self._url}/{key}", data)
            said = _finish(answer)
            if answer.status in _LACKS_FOLDER:
                self._make_folder_of(url)
                answer, was_redirected = self._ask("PUT", url, data)
                said = _finish(answer)
            elif answer.status == 500:
                # That is nginx's answer for a missing folder. The upload is tried again later.
                with contextlib.suppress(Unavailable):
                    self._make_folder_of(url)
            if answer.status >= 400:
                raise _failure(answer)
            # A login page answers with success too, so an upload is read back if there is any doubt.
            if was_redirected or (said and answer.status != 201) or not self._has_read_back:
                if not starts_as_entry(start := self._start_of(key)):
                    raise StoreFailed(NOT_A_STORE if start or said else "does not keep what it is given")
                self._has_read_back = True
