"""How a command's flags let paths and line numbers reach its object."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class PrefixMap(NamedTuple):
    """`-ffile-prefix-map=OLD=NEW`, or one of its halves. It `applies_to` "macro", to "debug", or to both."""

    old: str
    new: str
    applies_to: Sequence[str]


class PathUse(NamedTuple):
    """`spelled_roots` are those whose folders stand in a flag's value, such as a macro's.

    With `has_other_tables`, a flag may add tables of positions that no prefix map applies to, as a sanitiser does.
    """

    prefix_maps: Sequence[PrefixMap] = ()
    spelled_roots: Sequence[str] = ()
    has_host_debug_information: bool = False
    has_device_debug_information: bool = False
    has_other_tables: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "PathUse":
        maps, *rest = fields
        return cls([PrefixMap(*each) for each in maps], *rest)

    @property
    def records_folders(self) -> bool:
        return self.has_host_debug_information or self.has_device_debug_information

    @property
    def embeds_line_numbers(self) -> bool:
        return self.records_folders or self.has_other_tables
