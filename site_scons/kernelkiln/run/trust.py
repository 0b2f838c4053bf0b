"""Which keys a tree's settings file may set by itself, and the user's record of the trees that may set the others.

The record holds a digest of those other keys, so a tree that changes them must be trusted again.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.base.files import digest, read_state, write_state
from kernelkiln.base.settings_files import SettingsFile, user_folder

FORMAT = 1
# These change only how the tree's own files are compiled, on this machine and with its usual cache.
_HARMLESS = (
    *("arch", "memory", "jobs", "fuse", "pieces", "ahead", "lazy", "usage", "profile", "paths", "verify"),
    *("huge_pages", "deadline", "verbose", "time_trace", "max_spills", "compile_commands"),
)
_HARMLESS_VALUES = {
    "cuda": re.compile(r"[\d.]+|auto|installed"),
    "cache": re.compile("0|no|off|false|none", re.IGNORECASE),
    "remote_cache": re.compile("0|no|off|false|none", re.IGNORECASE),
    "executor": re.compile("local", re.IGNORECASE),
    **dict.fromkeys(("offline", "cache_readonly", "remote_cache_readonly"), re.compile("1|yes|on|true", re.IGNORECASE)),
}


def guarded_keys(file: SettingsFile) -> list[str]:
    """Those that could choose a store, a farm, a program to run, or a folder to write to."""

    def is_harmless(name: str, value: object) -> bool:
        return name in _HARMLESS or (name in _HARMLESS_VALUES and bool(_HARMLESS_VALUES[name].fullmatch(str(value))))

    return sorted(name for name, value in file.values.items() if not is_harmless(name, value))


class TrustedTrees:
    """The record. It lies beside the user's own settings."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._path = user_folder(environ) / "trusted.json"
        self._digests: dict[str, str] = read_state(self._path, FORMAT).get("files", {})

    @staticmethod
    def _name(file: SettingsFile) -> str:
        return str(Path(file.path.parent.resolve(), file.path.name))

    @staticmethod
    def _digest(file: SettingsFile) -> str:
        return digest([(name, repr(file.values[name])) for name in guarded_keys(file)])

    def trusts(self, file: SettingsFile) -> bool:
        return self._digests.get(self._name(file)) == self._digest(file)

    def has_changed(self, file: SettingsFile) -> bool:
        """Whether it was trusted with other values."""
        return self._name(file) in self._digests and not self.trusts(file)

    def add(self, file: SettingsFile) -> None:
        write_state(self._path, FORMAT, files=self._digests | {self._name(file): self._digest(file)})

    def remove(self, file: SettingsFile) -> bool:
        """False if it was not in the record."""
        if self._digests.pop(self._name(file), None) is None:
            return False
        write_state(self._path, FORMAT, files=self._digests)
        return True
