"""A store in S3. botocore finds the login, the endpoint and the region as the `aws` command does, and renews tokens."""

import contextlib
import os
import ssl
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import botocore.session
from botocore import exceptions, handlers
from botocore.config import Config
from urllib3.exceptions import HTTPError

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

MOST_CONNECTIONS = 32
_CONFIG = Config(
    connect_timeout=CONNECT_SECONDS,
    read_timeout=SILENCE_SECONDS,
    retries={"total_max_attempts": 1},
    max_pool_connections=MOST_CONNECTIONS,
    # Entries have checksums of their own, and other providers refuse Amazon's.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_OTHER_REGION = ("301", "PermanentRedirect", "TemporaryRedirect", "AuthorizationHeaderMalformed")
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)
# Their own texts may quote a file or a program's output.
_LOGIN_ERRORS = {
    exceptions.ProfileNotFound: "there is no such profile",
    exceptions.ConfigParseError: "a file in ~/.aws cannot be parsed",
    exceptions.NoCredentialsError: "there are no AWS credentials",
    exceptions.PartialCredentialsError: "one of the two keys is missing",
    exceptions.InvalidConfigError: "its role_arn, source_profile or SSO settings are incomplete",
    exceptions.SSOError: "its SSO session is missing or has expired; run `aws sso login`",
    exceptions.TokenRetrievalError: "its SSO session has expired; run `aws sso login`",
    exceptions.MissingDependencyException: "that kind of login needs `pip install 'botocore[crt]'`",
}


def _no_prompt(_: str) -> str:
    raise Unusable("has no login: the role has an mfa_serial, and a build cannot ask for a code")


def _code_of(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _failure_of(error: Any) -> StoreFailed:
    about = error.response["ResponseMetadata"]
    return failure_of_status(about["HTTPStatusCode"], _code_of(error), about["HTTPHeaders"].get("retry-after", ""))


def _why_no_login(error: Exception, session: Any) -> str:
    if isinstance(error, exceptions.ClientError):
        return f"{error.operation_name} {_failure_of(error)}"
    if isinstance(error, _NETWORK_ERRORS):
        return f"the service that gives its tokens {failure_of_network(error)}"
    if known := next((text for kind, text in _LOGIN_ERRORS.items() if isinstance(error, kind)), ""):
        return known
    with contextlib.suppress(exceptions.BotoCoreError):
        if "credential_process" in session.get_scoped_config():
            return "its credential_process has failed, or printed no current keys"
    if isinstance(error, OSError):
        return f"{error.filename} cannot be read"
    return f"its settings or credentials cannot be used ({type(error).__name__})"


class S3Client:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._bucket, self._folder = parts.netloc, unquote(parts.path).strip("/")
        self._lock = threading.Lock()
        self._client: Any = None
        self._credentials: Any = None

    def _open(self) -> None:
        session = self._session
        # The `aws` command reads AWS_REGION, and botocore does not. S3 says where a bucket is if it is elsewhere.
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        session.set_config_variable("region", region)
        session.get_component("credential_provider").get_provider("assume-role")._prompter = _no_prompt
        is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        self._credentials = None if is_anonymous else session.get_credentials()
        if self._credentials is None and not is_anonymous:
            raise exceptions.NoCredentialsError
        bundle = session.get_config_variable("ca_bundle")
        if bundle:
            os.stat(bundle)
        client = session.create_client(
            "s3",
            endpoint_url=os.environ.get("AWS_ENDPOINT") or None,
            verify=bundle or ssl.get_default_verify_paths().cafile,
            config=_CONFIG.merge(Config(signature_version=botocore.UNSIGNED)) if is_anonymous else _CONFIG,
        )
        # A server that does not know this header would cost a second for each upload.
        client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
        self._client = client

    def _keys(self, anew: bool = False) -> object:
        try:
            with self._lock:
                if anew or self._client is None:
                    self._session = botocore.session.Session()
                    self._open()
            return self._credentials and self._credentials.get_frozen_credentials()
        except StoreFailed:
            raise
        except Exception as error:
            profile = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
            whose = f" for the profile {profile}" if profile else ""
            may_pass = self._client is not None and not isinstance(error, tuple(_LOGIN_ERRORS))
            kind = Unavailable if may_pass or isinstance(error, _NETWORK_ERRORS) else Unusable
            raise kind(f"has no login{whose}: {_why_no_login(error, self._session)}") from None

    def log_in(self) -> None:
        self._keys()

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        keys = self._keys()
        try:
            yield
        except exceptions.ClientError as error:
            failure, code = _failure_of(error), _code_of(error)
            if code in _EXPIRED:
                # Another program may have written new keys into the files.
                is_renewed = self._keys() != keys or self._keys(anew=True) != keys
                raise (Unavailable if is_renewed else StoreFailed)(f"{failure}: the session has expired") from None
            if code in _OTHER_REGION:
                raise StoreFailed(f"{failure}: the bucket is in another region; set AWS_REGION") from None
            raise (Unavailable(str(failure)) if code == "RequestTimeout" else failure) from None
        except exceptions.ParamValidationError:
            raise Unusable("has a bucket's name that S3 does not allow") from None
        except (exceptions.BotoCoreError, HTTPError, OSError) as error:
            raise failure_of_network(error) from None

    def _place(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._folder}/{key}".lstrip("/")}

    def get(self, key: str) -> Iterator[bytes]:
        with self._request():
            try:
                answer = self._client.get_object(**self._place(key))
            except exceptions.ClientError as error:
                if _code_of(error) in ("NoSuchKey", "404"):
                    return
                raise
            with contextlib.closing(answer["Body"]) as body:
                start = body.read(CHUNK_BYTES)
                if "ETag" not in answer and not starts_as_entry(start):
                    raise StoreFailed(NOT_A_STORE)
                yield start
                yield from body.iter_chunks(CHUNK_BYTES)

    def put(self, key: str, data: bytes) -> None:
        with self._request():
            answer = self._client.put_object(**self._place(key), Body=data)
        headers = answer["ResponseMetadata"]["HTTPHeaders"]
        # S3 answers an upload with a tag, and with no text.
        is_doubtful = "ETag" not in answer or headers.get("content-length", "0") != "0"
        if is_doubtful and not starts_as_entry(b"".join(self.get(key))):
            raise StoreFailed(NOT_A_STORE)
