"""The path map: names for the folders that differ between checkouts, environments and machines."""

import os
import re
from collections.abc import Collection, Iterable, Mapping

# Behind a root's name, this stands for its folder with all links resolved.
_RESOLVED = "*"
_ROOT_IN_TEXT = re.compile(rb"/@(@\w+\*?)(?=/)")
# Messages may have a colour's escape sequence just before a path.
_STARTS_A_PATH = re.compile(rb"(?<![\w./-])|(?<=\x1b\[K)|(?<=\x1b\[\dm)")


class PathMap:
    """`roots` has each such folder under a name like `@tree`. Where one lies within another, the inner one counts.

    Any other path stays as it is: a relative one moves with `cwd`, and an absolute one does not move. An object that
    names one of the `relocatable` roots may be reused where that root lies elsewhere.
    """

    def __init__(self, cwd: str | os.PathLike[str], roots: Mapping[str, str], relocatable: Collection[str] = ()):
        self.cwd, self.relocatable = os.fspath(cwd), list(relocatable)
        self.roots = {name: folder.rstrip("/") for name, folder in roots.items() if folder.rstrip("/")}
        self._folders = self.roots | {name + _RESOLVED: os.path.realpath(path) for name, path in self.roots.items()}
        names = {folder: name for name, folder in reversed(self._folders.items()) if folder != "/"}
        self._names = dict(sorted(names.items(), key=lambda entry: -len(entry[0])))
        self._prefixes = tuple(self._names)

    def portable(self, path: str) -> str:
        """A name from which `spelled` gives back every character."""
        if path.startswith(self._prefixes):
            for folder, name in self._names.items():
                if path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/"):
                    return name + path[len(folder) :]
        return f"@/{path}" if path.startswith(("@", "$", "=")) else path

    def spelled(self, portable: str) -> str:
        if not portable.startswith("@"):
            return portable
        name, slash, rest = portable.partition("/")
        return rest if name == "@" else f"{self._folders.get(name, name)}{slash}{rest}"

    def absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.cwd}/{path}"

    def real(self, portable: str) -> str:
        return self.absolute(self.spelled(portable))

    def argument(self, portable: str) -> str:
        """For a command that runs in `cwd`: relative where it can be, so that logs and caches travel."""
        path = self.spelled(portable)
        return path.removeprefix(f"{self.cwd}/") if portable.startswith("@") else path

    def roots_of(self, portables: Iterable[str]) -> set[str]:
        starts = {portable.partition("/")[0] for portable in portables if portable.startswith("@")}
        return {start.rstrip(_RESOLVED) for start in starts}.intersection(self.roots)

    def within_outermost_root(self, path: str) -> tuple[str, str]:
        """That root, and the way from there to a file. For a file in no root, they are "" and its absolute path."""
        path = os.path.normpath(self.absolute(path))
        for folder, name in reversed(self._names.items()):
            if path.startswith(f"{folder}/"):
                return name.rstrip(_RESOLVED), path.removeprefix(folder)
        return "", path

    def roots_in(self, text: bytes) -> set[str]:
        """Those whose folders a text holds."""
        folders = [os.fsencode(folder) for folder in self._names if os.fsencode(folder) in text]
        found = re.findall(rb"(%s)(?![\w.-])" % b"|".join(map(re.escape, folders)), text) if folders else []
        return {self._names[os.fsdecode(folder)].rstrip(_RESOLVED) for folder in set(found)}

    def portable_text(self, text: bytes, but_for: Collection[str] = ()) -> bytes:
        """Line markers, the strings of `__FILE__` or messages, with their paths as `/@@tree/...`."""
        folders = [os.fsencode(folder) for folder in self._names if os.fsencode(folder) in text]

        def marked(found: re.Match[bytes]) -> bytes:
            name = self._names[os.fsdecode(found[0])]
            starts_a_path = _STARTS_A_PATH.match(text, found.start())
            return b"/@" + name.encode() if starts_a_path and name.rstrip(_RESOLVED) not in but_for else found[0]

        return re.sub(rb"(?:%s)(?=/)" % b"|".join(map(re.escape, folders)), marked, text) if folders else text

    def spelled_text(self, text: bytes) -> bytes:
        return _ROOT_IN_TEXT.sub(lambda found: os.fsencode(self.spelled(found[1].decode())), text)

    def portable_messages(self, text: str, but_for: Collection[str] = ()) -> str:
        return os.fsdecode(self.portable_text(os.fsencode(text), but_for))

    def spelled_messages(self, text: str) -> str:
        return os.fsdecode(self.spelled_text(os.fsencode(text)))
