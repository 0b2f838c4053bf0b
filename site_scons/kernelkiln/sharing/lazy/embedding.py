"""Putting a file's records and the runtime into ELF objects. A linker keeps one copy of what they share."""

import contextlib
import mmap
import struct
from collections.abc import Iterable, Sequence

from kernelkiln.compilers.gcc import objects
from kernelkiln.compilers.gcc.objects import ObjectFile, Section, Symbol, UnknownObject, section_headers
from kernelkiln.sharing.lazy.records import ALIGNMENT, HEADER, Kind, Record

# The runtime stands in for a function of CUDA's under this prefix. The number is that of the records' format.
HOOK = "kernelkiln1_"
# Only nvcc's own stubs call these.
INTERNAL = "__cuda"
_RUNTIME = f"{HOOK}runtime"
_RECORDS_SECTION, _CHUNK_SECTION, _WRAPPER_SECTION = ".kernelkiln.file", ".kernelkiln.text", ".nvFatBinSegment"
_REGISTERS_FATBIN = "__cudaRegisterFatBinary"
_HELD_BACK = (_REGISTERS_FATBIN, "__cudaRegisterFatBinaryEnd", "__cudaRegisterFunction", "__cudaRegisterVar")
# A fatbin's wrapper has a field that nvcc leaves empty. That of a lazy object points to its records.
_SPARE_FIELD_OFFSET = 16
_NOT_FOR_OTHER_OBJECTS = (".note.gnu.property", ".eh_frame", ".sframe")
_OFFSET = struct.Struct("<i")
_END = Record(Kind.END).encode()


def _read_only(name: str, data: bytes) -> Section:
    return Section(name, objects.PROGBITS, objects.ALLOC, len(data), 0, 0, ALIGNMENT, 0, data)


def _section_named(file: ObjectFile, name: str) -> int | None:
    return next((number for number, section in enumerate(file.sections) if section.name == name), None)


def _undefined(file: ObjectFile) -> dict[str, int]:
    return {symbol.name: number for number, symbol in enumerate(file.symbols) if symbol.name and not symbol.section}


def _rename(file: ObjectFile, number: int, name: str) -> None:
    file.symbols[number] = file.symbols[number]._replace(name=name)


def _add_chunk(file: ObjectFile, chunk: Record) -> int:
    """Returns the number of its symbol."""
    data, name = chunk.encode(), f"{HOOK}text_{chunk.key.hex()}"
    symbol = file.add_symbol(Symbol(name, objects.WEAK << 4 | objects.OBJECT, objects.HIDDEN, 0, 0, len(data)))
    section = file.add_section(_read_only(_CHUNK_SECTION, data), file.add_group(symbol))
    file.symbols[symbol] = file.symbols[symbol]._replace(section=section)
    return symbol


def with_records(data: bytes, records: Sequence[Record], chunks: Iterable[Record]) -> bytes:
    """The object cannot be linked until it has the runtime too. Raises `UnknownObject`."""
    file = ObjectFile(data)
    wrapper, undefined = _section_named(file, _WRAPPER_SECTION), _undefined(file)
    unknown = [name for name in undefined if name.startswith("__cudaRegister") and name not in _HELD_BACK]
    if unknown or wrapper is None or _REGISTERS_FATBIN not in undefined or file.machine not in objects.ADDRESSING:
        raise UnknownObject(f"it calls {unknown[0]}" if unknown else "it does not register its kernels as nvcc does")
    absolute, relative = objects.ADDRESSING[file.machine]
    symbols, start = [_add_chunk(file, chunk) for chunk in chunks], b"".join(record.encode() for record in records)
    offsets = Record(Kind.CHUNK_OFFSETS, bytes(_OFFSET.size * len(symbols)))
    section = file.add_section(_read_only(_RECORDS_SECTION, start + offsets.encode() + _END))
    first = len(start) + HEADER.size
    file.add_relocations(section, [(first + _OFFSET.size * at, relative, to, 0) for at, to in enumerate(symbols)])
    own = file.add_symbol(Symbol(f"{HOOK}records", objects.LOCAL << 4 | objects.OBJECT, 0, section, 0, 0))
    file.add_relocations(wrapper, [(_SPARE_FIELD_OFFSET, absolute, own, 0)])
    _rename(file, undefined[_REGISTERS_FATBIN], HOOK + _REGISTERS_FATBIN)
    return file.encode()


def is_lazy(data: bytes | mmap.mmap) -> bool:
    """Whether an object, a library, a program or an archive has a lazy file. A large library is not read through."""
    with contextlib.suppress(UnknownObject, struct.error, IndexError):
        return _RECORDS_SECTION.encode() in section_headers(data)[2]
    return data[:8] in (b"!<arch>\n", b"\x7fELF\2\1\1\0", b"\x7fELF\2\1\1\3") and data.find(_END) >= 0


class Runtime:
    """The object that native/lazy.c gives. `hooks` are the functions of CUDA's that it stands in for."""

    def __init__(self, data: bytes) -> None:
        self._data, self._file = data, ObjectFile(data)
        self.machine = self._file.machine
        defined = (symbol.name for symbol in self._file.symbols if symbol.section > 0)
        self.hooks = sorted(name.removeprefix(HOOK) for name in defined if name.startswith(HOOK))
        # Any file may call these with a kernel or a variable of another file.
        self.public_hooks = [name for name in self.hooks if not name.startswith(INTERNAL)]

    def is_needed_by(self, data: bytes) -> bool:
        """Whether an object may call a public hook."""
        return b"cuda" in data and any(name.encode() + b"\0" in data for name in self.public_hooks)

    def for_wrapping(self) -> bytes:
        """An object for a link with `--wrap` for each public hook. It works beside the copy in the other objects.

        The link's own calls no longer name CUDA's runtime, so one strong reference keeps that in the link.
        """
        file = ObjectFile(self._data)
        kept = _undefined(file)["cudaGetDeviceCount"]
        file.symbols[kept] = file.symbols[kept]._replace(info=objects.GLOBAL << 4)
        for number, symbol in enumerate(file.symbols):
            if symbol.name.startswith(HOOK):
                _rename(file, number, f"__wrap_{symbol.name.removeprefix(HOOK)}")
            elif symbol.name in self.public_hooks:
                _rename(file, number, f"__real_{symbol.name}")
        return file.encode()

    def _add_to(self, file: ObjectFile, redirected: dict[str, int]) -> None:
        """`redirected` has the file's symbols that become hooks."""
        own, undefined = self._file, _undefined(file)
        binding_of_calls = {name: file.symbols[number].binding for name, number in redirected.items()}
        if own.machine != file.machine:
            raise UnknownObject("it is for another processor than this machine's")
        signature = file.add_symbol(Symbol(_RUNTIME, objects.LOCAL << 4, 0, 0, 0, 0))
        group = file.add_group(signature)
        file.symbols[signature] = file.symbols[signature]._replace(section=group)
        places = {
            number: file.add_section(section, group)
            for number, section in enumerate(own.sections)
            if section.flags & objects.ALLOC and section.name not in _NOT_FOR_OTHER_OBJECTS
        }
        numbers = {}
        for number, symbol in enumerate(own.symbols):
            if symbol.section in places and symbol.name.removeprefix(HOOK) in redirected:
                numbers[number] = redirected[symbol.name.removeprefix(HOOK)]
                file.symbols[numbers[number]] = symbol._replace(section=places[symbol.section])
            elif symbol.section in places:
                numbers[number] = file.add_symbol(symbol._replace(section=places[symbol.section]))
            elif symbol.name in undefined and symbol.name not in redirected:
                numbers[number] = undefined[symbol.name]
            elif symbol.name and not symbol.section:
                info = binding_of_calls.get(symbol.name, symbol.binding) << 4
                numbers[number] = file.add_symbol(symbol._replace(info=info))
        for section in places.keys() & own.relocations.keys():
            moved = [(at, kind, numbers[to], addend) for at, kind, to, addend in own.relocations[section]]
            file.add_relocations(places[section], moved)

    def put_into(self, data: bytes, more_records: bytes = b"") -> bytes | None:
        """An object whose calls go through the hooks, or None if it has no such call. Raises `UnknownObject`.

        The runtime refers weakly to all of CUDA, since releases differ. What the object called must still be there.
        """
        file = ObjectFile(data)
        records, undefined = _section_named(file, _RECORDS_SECTION), _undefined(file)
        if any(symbol.name == _RUNTIME for symbol in file.symbols):
            return None
        redirected = {name: undefined[name] for name in self.public_hooks if name in undefined}
        if records is not None:
            undefined[_REGISTERS_FATBIN] = undefined[HOOK + _REGISTERS_FATBIN]
            redirected = {name: undefined[name] for name in self.hooks if name in undefined}
            section = file.sections[records]
            file.sections[records] = section._replace(data=section.data.removesuffix(_END) + more_records + _END)
        if not redirected:
            return None
        self._add_to(file, redirected)
        return file.encode()
