"""Google's application default credentials: a key, a user's login, workload identity or the machine's account."""

import datetime
import threading
import warnings
from typing import Any

import google.auth
from google.auth import credentials, exceptions
from google.auth.transport.requests import Request

from kernelkiln.cache.remote.client import Unavailable, Unusable, failure_of_network

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_NONE_FOUND = (
    "has no login: there are no application default credentials, or their file cannot be used; "
    "check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
)
# These are about billing and the library's own age.
warnings.filterwarnings("ignore", module=r"google\.")


class GoogleLogin:
    """Any thread may ask for its token, which is renewed before it expires."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        try:
            # Given a scope, this would ask another service for the project's name.
            found, _ = google.auth.default()
        except (exceptions.GoogleAuthError, OSError, ValueError):
            raise Unusable(_NONE_FOUND) from None
        self._credentials = credentials.with_scopes_if_required(found, [_SCOPE])

    def _renew(self) -> None:
        kind = type(self._credentials).__module__.rpartition(".")[2].replace("_", " ")
        try:
            self._credentials.refresh(Request())
        except exceptions.TransportError as error:
            raise Unavailable(f"has no login: the service that gives tokens {failure_of_network(error)}") from None
        except (exceptions.GoogleAuthError, OSError, ValueError) as error:
            may_pass = getattr(error, "retryable", False) or self._credentials.token
            why = f"has no login: the application default credentials ({kind}) were given no token"
            raise (Unavailable if may_pass else Unusable)(why) from None

    def token(self) -> dict[str, Any]:
        with self._lock:
            if not self._credentials.valid:
                self._renew()
            expiry = self._credentials.expiry
            return {
                "token": self._credentials.token,
                "expires_at": expiry and expiry.replace(tzinfo=datetime.timezone.utc),
            }
