"""URLs that may hold a credential."""

import re

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_credentials(text: str) -> str:
    """A URL as it may be shown: with no user, password or query. Other text stays as it is."""
    return re.sub(r"[?#].*", "", re.sub(r"(?<=:/)(/?).*@", r"\1", text, count=1)) if is_url(text) else text


def without_credentials_inside(word: str) -> str:
    """A word of a command, such as `--index-url=URL`."""
    return re.sub(r"[a-z][a-z0-9+.-]+://\S+", lambda url: without_credentials(url[0]), word, flags=re.IGNORECASE)
