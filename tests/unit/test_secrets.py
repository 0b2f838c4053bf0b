"""What is recorded of commands and flags."""

import random
import string

import pytest

from kernelkiln.base.secrets import Secrets, shown_command

FORMS = ["{}", "NAME={}", "--password={}", "-p{}", "-DX={}", "me:{}", "https://me:{}@host", "X={} make", "{}=", "{}=="]


@pytest.mark.parametrize("seed", range(20))
def test_no_argument_of_a_command_shows_a_secret(seed):
    chance = random.Random(seed)
    secret = "".join(chance.choices(string.ascii_letters + string.digits + "+/_", k=chance.randint(8, 40)))
    assert secret[2:] not in " ".join(shown_command(["tool", *(form.format(secret) for form in FORMS)]))


def test_a_usual_command_can_still_be_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        "pip install --no-build-isolation .",
        "cmake --build build -j 64",
        "python -m pip wheel .",
        "make -j8",
    ):
        assert shown_command(command.split()) == command.split()


@pytest.mark.parametrize(
    "text, shown",
    [
        ("-DX=hunter2 is new", "-DX=… is new"),
        ("-DAPI_KEY=abc became -DAPI_KEY='d e'", "-DAPI_KEY=… became -DAPI_KEY=…"),
        ("env GH_TOKEN=abc ccache", "env GH_TOKEN=… ccache"),
        ("-DURL=https://me:abc@host/x", "-DURL=https://host/x"),
        ('-DLICENCE="a-pw1234" is new', "-DLICENCE=… is new"),
        ("-DKEY_BITS=32, -DTOKENIZER=fast", "-DKEY_BITS=32, -DTOKENIZER=fast"),
    ],
)
def test_flags_lose_only_their_secrets(text, shown):
    assert Secrets({"HF_TOKEN": "hunter2", "TOKENIZERS_PARALLELISM": "became", "DB_PWD": "pw1234"}).hide(text) == shown
