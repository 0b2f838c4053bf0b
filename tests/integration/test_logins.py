"""The clouds' logins. Every key is a dummy, and every endpoint is a store on loopback."""

import datetime
import hashlib
import json
import ssl
import subprocess
import sys
from urllib.parse import parse_qs, unquote

import pytest

from support.stores import Answer, HttpStore, aws_variables, s3_error

S3 = "remote_cache=s3://kiln/team"
BUILD = ["--", "gcc", "-c", "a.c"]
ROLE = "role_arn = arn:aws:iam::123456789012:role/ci"
SSO = "sso_start_url = https://sso.invalid\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = ci"


def in_seconds(seconds):
    return (datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)).strftime("%FT%TZ")


@pytest.fixture
def tree(empty, store, tmp_path):
    """Its default profile has keys too, and no other login may fall through to them."""
    empty.environ |= aws_variables(store.origin, empty.root) | {"HOME": str(empty.root)}
    empty.environ |= {"KERNELKILN_TOOLS": str(tmp_path.parent / "tools")}
    del empty.environ["AWS_ACCESS_KEY_ID"], empty.environ["AWS_SECRET_ACCESS_KEY"]
    keys = "[default]\naws_access_key_id = DEFAULT\naws_secret_access_key = dummy\n"
    return empty.write({"a.c": "int a;\n", "credentials": keys})


def identities(store):
    """The keys that requests for entries were signed with."""
    signed = (each.headers["Authorization"] for each in store.requests if each.path.startswith("/kiln/"))
    return {text.partition("Credential=")[2].partition("/")[0] for text in signed}


def give_tokens(request):
    """As STS and the SSO portal do."""
    if request.method == "POST":
        action = parse_qs(request.body.decode())["Action"][0]
        keys = f"<AccessKeyId>{action}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
        result = f"<Credentials>{keys}<Expiration>{in_seconds(3600)}</Expiration></Credentials>"
        return Answer(200, f"<{action}Response><{action}Result>{result}</{action}Result></{action}Response>".encode())
    if request.path.startswith("/federation/credentials"):
        keys = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4 * 10**12}
        return Answer(200, json.dumps({"roleCredentials": keys}).encode())
    return None


@pytest.mark.parametrize(
    "profile, identity",
    [
        (f"{ROLE}\nsource_profile = default", "AssumeRole"),
        (f"{ROLE}\nweb_identity_token_file = a.c", "AssumeRoleWithWebIdentity"),
        (SSO, "SSO"),
        ("credential_process = cat keys.json", "PROCESS"),
    ],
    ids=["role", "web identity", "sso", "process"],
)
def test_an_aws_profile_gives_its_own_identity(tree, store, profile, identity):
    store.answer, session = give_tokens, {"accessToken": "dummy", "expiresAt": in_seconds(3600)}
    files = {"config": f"[profile ci]\n{profile}\n"}
    files["keys.json"] = json.dumps({"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "dummy"})
    files[f".aws/sso/cache/{hashlib.sha1(b'https://sso.invalid').hexdigest()}.json"] = json.dumps(session)
    assert "and took 1" in tree.write(files).kiln("run", S3, *BUILD, AWS_PROFILE="ci")
    assert identities(store) == {identity}


@pytest.mark.parametrize(
    "profile, cause",
    [
        (None, "there is no such profile"),
        (SSO, "aws sso login"),
        ("credential_process = sh -c 'echo hunter2 >&2; false'", "its credential_process has failed"),
        (f"{ROLE}\nsource_profile = default\nmfa_serial = 1", "mfa_serial"),
        (f"{ROLE}\nsource_profile = default", "AssumeRole denies access"),
    ],
    ids=["missing", "sso", "process", "mfa", "role"],
)
def test_a_login_that_fails_is_named_and_no_other_is_tried(tree, store, profile, cause):
    store.answer = lambda request: s3_error(403, "AccessDenied")
    tree.write({"config": f"[profile ci]\n{profile}\n" if profile else ""})
    output = tree.kiln("run", S3, *BUILD, AWS_PROFILE="ci")
    assert cause in output and output.count("the remote cache") == 1 and "hunter2" not in output
    assert not identities(store)


def test_a_profiles_endpoint_with_a_certificate_of_its_own(tree, store, needs):
    needs("openssl")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -keyout key -out ca.pem"
    tree.run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tree.root / "ca.pem", tree.root / "key")
    private = HttpStore(tls)
    del tree.environ["AWS_ENDPOINT_URL"]
    tree.write({"config": f"[default]\nendpoint_url = {private.origin}\n"})
    for address in (S3, f"remote_cache={private.url}"):
        assert "a certificate that is not trusted here" in tree.kiln("run", address, *BUILD)
    assert "and took 1" in tree.kiln("run", S3, *BUILD, AWS_CA_BUNDLE="ca.pem")
    assert "and took 1" in tree.kiln("run", f"remote_cache={private.url}", *BUILD, SSL_CERT_FILE="ca.pem")
    private.close()


def test_keys_that_expire_during_a_build_are_renewed(tree, store):
    """The store's first answer says so. The program then has new ones."""

    def expire(request):
        if "Credential=OLD/" in request.headers["Authorization"]:
            (tree.root / "new").replace(tree.root / "keys.json") if (tree.root / "new").exists() else None
            return s3_error(400, "ExpiredToken")
        return None

    def keys(name):
        return json.dumps({"Version": 1, "AccessKeyId": name, "SecretAccessKey": "s", "Expiration": in_seconds(3600)})

    store.answer, config = expire, "[profile ci]\ncredential_process = cat keys.json\n"
    output = tree.write({"config": config, "keys.json": keys("OLD"), "new": keys("NEW")}).kiln(
        "run", S3, *BUILD, AWS_PROFILE="ci"
    )
    assert "and took 1" in output and "going on without" not in output and identities(store) == {"OLD", "NEW"}


def test_a_bucket_in_another_region(tree, store):
    moved = s3_error(301, "PermanentRedirect", ("x-amz-bucket-region", "eu-west-1"))
    store.answer = lambda request: None if "/eu-west-1/s3/" in request.headers["Authorization"] else moved
    assert "and took 1" in tree.kiln("run", S3, *BUILD)


@pytest.mark.parametrize("is_given_tokens", [True, False])
def test_googles_workload_identity(tree, store, is_given_tokens):
    def answer(request):
        if request.path == "/token":
            token = {"access_token": "federated", "expires_in": 3600, "token_type": "Bearer"}
            return Answer(200, json.dumps(token).encode()) if is_given_tokens else Answer(400, b'{"error": "no"}')
        return None if request.headers["Authorization"] == "Bearer federated" else Answer(401)

    account = {"type": "external_account", "audience": "//dummy", "token_url": f"{store.origin}/token"}
    account |= {"subject_token_type": "urn:ietf:params:oauth:token-type:jwt", "credential_source": {"file": "a.c"}}
    store.answer, environ = answer, {"GOOGLE_APPLICATION_CREDENTIALS": "account.json", "NO_GCE_CHECK": "true"}
    environ |= {"STORAGE_EMULATOR_HOST": store.origin, "GCE_METADATA_HOST": store.origin.partition("//")[2]}
    output = tree.write({"account.json": json.dumps(account)}).kiln(
        "run", "remote_cache=gs://kiln/team", *BUILD, **environ
    )
    if is_given_tokens:
        assert "and took 1" in output and all(unquote(path).startswith("/kiln/team/v") for path in store.entries)
    else:
        assert "were given no token" in output and {request.path for request in store.requests} == {"/token"}


def test_an_azure_url_keeps_its_folder(tree, store):
    environ = {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk="}
    assert "and took 1" in tree.kiln(
        "run", "remote_cache=az://kiln/team", *BUILD, **environ, AZURE_ENDPOINT=store.origin
    )
    assert all(path.startswith("/kiln/team/v") for path in store.entries)


def test_a_build_with_no_remote_store_loads_no_clouds_library():
    code = (
        "import sys, kernelkiln.run.session; print({'botocore', 'google.auth', 'obstore', 'urllib3'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
