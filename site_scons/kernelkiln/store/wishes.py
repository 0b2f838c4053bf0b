"""What other machines and other builds know an item by."""

from typing import NamedTuple

from kernelkiln.base.files import digest


class Wish(NamedTuple):
    """An item, and the digest of its source file if it has one. Only its headers are left open."""

    recipe: str
    name: str
    key: str
    source: str

    @property
    def digest(self) -> str:
        return digest(*self)
