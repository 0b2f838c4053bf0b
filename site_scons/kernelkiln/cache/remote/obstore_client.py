"""A store in Google Cloud Storage or Azure, through the library obstore."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from obstore import store

from kernelkiln.cache.remote.client import CHUNK_BYTES, StoreFailed, Unavailable, Unusable, failure_of_status

if TYPE_CHECKING:
    from kernelkiln.cache.remote.google_login import GoogleLogin

# Our own code decides when a store is too slow, and when to try again.
_OPTIONS: dict[str, Any] = {
    "client_options": {"timeout": "1h", "connect_timeout": "3s", "allow_http": True},
    "retry_config": {"max_retries": 0},
}
# obstore signs requests with these itself.
_GOOGLE_KEY_VARIABLES = re.compile(r"GOOGLE_(?:SERVICE_ACCOUNT(?:_PATH|_KEY)?|BEARER_TOKEN|SKIP_SIGNATURE)")
_HOW_TO_LOG_IN = {
    "gs": "check GOOGLE_SERVICE_ACCOUNT and its file",
    "az": "it needs AZURE_STORAGE_ACCOUNT_NAME, with a key, a SAS token or an identity in the AZURE_… variables",
}


class ObstoreClient:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition(":")
        self._scheme, options = scheme.lower(), dict(_OPTIONS)
        self._google: GoogleLogin | None = None
        if self._scheme == "gs" and not any(map(_GOOGLE_KEY_VARIABLES.fullmatch, os.environ)):
            from kernelkiln.cache.remote import google_login

            self._google = google_login.GoogleLogin()
            options["credential_provider"] = self._google.token
        if self._scheme == "gs" and (host := os.environ.get("STORAGE_EMULATOR_HOST")):
            options["base_url"] = host if "://" in host else f"http://{host}"
        try:
            self._store: Any = store.from_url(f"{self._scheme}:{rest.rstrip('/')}", **options)
        except Exception:
            raise Unusable(f"cannot be opened; {_HOW_TO_LOG_IN[self._scheme]}") from None

    def log_in(self) -> None:
        if self._google:
            self._google.token()

    def _failure(self, error: Exception) -> StoreFailed:
        text = str(error)
        if re.search(r"token request|TokenRequest|az(?:ure)? ?cli", text, re.IGNORECASE):
            return Unavailable(f"has no login: no token was given; {_HOW_TO_LOG_IN[self._scheme]}")
        if status := re.search(r"status code: (\d{3})|\b([45]\d\d) [A-Z][a-z]+", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            return failure_of_status(int(status[1] or status[2]), code[1] if code else "")
        if "certificate" in text.lower():
            return Unusable("has a certificate that is not trusted here")
        return Unavailable("cannot be reached")

    def get(self, key: str) -> Iterator[bytes]:
        try:
            with contextlib.suppress(FileNotFoundError):
                yield from map(bytes, self._store.get(key).stream(CHUNK_BYTES))
        except Exception as error:
            raise self._failure(error) from None

    def put(self, key: str, data: bytes) -> None:
        try:
            self._store.put(key, data, use_multipart=False)
        except Exception as error:
            raise self._failure(error) from None
