"""What a step can tell of a preprocessed text."""

import copy
import hashlib
import re

from kernelkiln.sharing.folders import NamedFolders

_MARKER = re.compile(r'\n# (\d+) ("[^\n]*")([^\n"]*)')
_BLANK_LINE = re.compile(r"\n[ \t]*(?=\n|\Z)")
_RAW_STRING = re.compile(r'R"([^\s()\\]{0,16})\(.*?\)\1"', re.DOTALL)
_ASKS_WHERE = re.compile(r"__builtin_(?:LINE|FILE|COLUMN|source_location)")
# With these, the assembler reads files that the text does not hold.
_READS_FILES = (re.compile(r"incbin"), re.compile(r'\.include[\s\\"]'))
# Thrust and CUB put the list of all architectures into the name of an inline namespace.
_LISTING_NAME_END = re.compile(r"_SM(?:_\d+)+(?:_NS)?\b")
_LISTING_NAME_START = re.compile(r"\b(?:THRUST|CUB)_\d+\Z")


class TextDigest:
    """Digests of a text whose bytes are held as Latin-1 characters.

    `loose` covers its code, and which of that is the system's. `exact` also covers the file and line of every piece.
    Neither covers the fleeting folders or the `listing_names`, or depends on how the text was divided for `plus`.
    """

    def __init__(self, folders: NamedFolders) -> None:
        self._folders, self._is_system = folders, False
        self._code, self._positions, self._raw_strings = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        self.listing_names: dict[str, str] = {}
        self.asks_where = self.reads_files = self.names_arch_macro = False

    def plus(self, text: str) -> "TextDigest":
        """With more text, which starts with a line marker."""
        longer = copy.copy(self)
        longer._code, longer._positions = self._code.copy(), self._positions.copy()
        longer._raw_strings, longer.listing_names = self._raw_strings.copy(), dict(self.listing_names)
        longer._add(text)
        return longer

    def _without_listing_names(self, text: str) -> str:
        def general(end: re.Match[str]) -> str:
            start = _LISTING_NAME_START.search(text, max(end.start() - 20, 0), end.start())
            name = start and self.listing_names.setdefault(start[0], start[0] + end[0])
            return "\0" if start and name == start[0] + end[0] else end[0]

        return _LISTING_NAME_END.sub(general, text)

    def _add(self, text: str) -> None:
        self.asks_where |= bool(_ASKS_WHERE.search(text))
        self.reads_files |= any(directive.search(text) for directive in _READS_FILES)
        self.names_arch_macro |= "__CUDA_ARCH" in text
        text = self._folders.without_fleeting(self._without_listing_names(text))
        # In these, blank lines and what looks like a marker are data.
        self._raw_strings.update("".join(found[0] for found in _RAW_STRING.finditer(text)).encode("latin-1"))
        pieces, code, positions = iter(["1", "", "", *_MARKER.split(f"\n{text}")]), [], []
        for line, name, flags, piece in zip(pieces, pieces, pieces, pieces, strict=True):
            if piece and not piece.isspace():
                was_system, self._is_system = self._is_system, "3" in flags
                code.append("\n\0" * (was_system != self._is_system) + piece)
                first_line = int(line) + len(piece) - len(piece.lstrip("\n"))
                positions.append(f"\0{name}{first_line}{self._is_system}{piece.strip(chr(10))}")
        self._code.update(_BLANK_LINE.sub("", "".join(code)).encode("latin-1"))
        self._positions.update("".join(positions).encode("latin-1"))

    @property
    def loose(self) -> str:
        return self._code.hexdigest() + self._raw_strings.hexdigest()

    @property
    def exact(self) -> str:
        return self._positions.hexdigest() + self._raw_strings.hexdigest()
