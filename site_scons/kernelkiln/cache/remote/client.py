"""What a store's client does, and the ways in which a request fails."""

import re
import socket
import ssl
from collections.abc import Iterator
from typing import Protocol

CHUNK_BYTES = 2**18
CONNECT_SECONDS, SILENCE_SECONDS = 3.0, 10.0
USUAL_PAUSE_SECONDS = 1.2
NOT_A_STORE = "answers with a web page, such as a login page, and not as a cache"
_PASSING_STATUSES = (408, 423, 425, 429, 500, 502, 503, 504)
_NETWORK_CAUSES = {
    ssl.SSLCertVerificationError: "has a certificate that is not trusted here",
    ssl.SSLError: "does not speak TLS as expected",
    socket.gaierror: "cannot be reached: its name is not known",
    ConnectionRefusedError: "cannot be reached: it refuses connections",
    TimeoutError: "has not answered in time",
    ConnectionError: "has broken the connection",
}


class StoreFailed(Exception):
    """The text is ours alone: a store's own answer may quote a credential."""


class Unavailable(StoreFailed):
    """It may work after a pause, which the store may have named."""

    def __init__(self, text: str, pause_seconds: float = 0.0) -> None:
        super().__init__(text)
        self.pause_seconds = pause_seconds


class Forbidden(StoreFailed):
    """S3 also says this of a missing key, to a user who may not list the bucket."""


class Unusable(StoreFailed):
    """No other request can work either, as without a login."""


class Client(Protocol):
    """Any thread may call it. Each method raises `StoreFailed`, and tries only once."""

    def log_in(self) -> None:
        """Before each request. It takes long only if a token must be fetched or renewed."""

    def get(self, key: str) -> Iterator[bytes]:
        """Its chunks as they arrive, and none if it is missing."""

    def put(self, key: str, data: bytes) -> None: ...


def failure_of_status(status: int, code: str = "", retry_after: str = "") -> StoreFailed:
    """`code` is the store's own name for the error."""
    said = f"status {status}" + (f", {code}" if re.fullmatch("[A-Z][A-Za-z]{2,40}", code) else "")
    if status in _PASSING_STATUSES:
        pause_seconds = float(retry_after) if re.fullmatch("[0-9]+", retry_after) else USUAL_PAUSE_SECONDS
        return Unavailable(f"answers with {said}", pause_seconds)
    if status in (401, 403):
        is_about_the_key = status == 403 and code in ("", "403", "AccessDenied")
        return (Forbidden if is_about_the_key else StoreFailed)(f"denies access ({said}); check the credentials")
    if status == 407:
        return Unusable(f"is behind a proxy that needs a login ({said})")
    return StoreFailed(f"answers with {said}" + (": an entry is too large for it" if status == 413 else ""))


def _causes(error: BaseException) -> list[BaseException]:
    found = [error]
    for each in found:
        wrapped = (each.__cause__, each.__context__, *each.args)
        found += (other for other in wrapped if isinstance(other, BaseException) and other not in found)
    return found


def failure_of_network(error: BaseException) -> StoreFailed:
    """Libraries wrap the error of the socket, which tells the cause."""
    causes = _causes(error)
    for kind, text in _NETWORK_CAUSES.items():
        if any(isinstance(cause, kind) for cause in causes):
            return Unusable(text) if kind is ssl.SSLCertVerificationError else Unavailable(text)
    reason = next((cause.strerror for cause in causes if isinstance(cause, OSError) and cause.strerror), "")
    return Unavailable(f"cannot be reached: {reason}" if reason else "gave an incomplete answer")
