"""A switch on each kernel's body, in preprocessed text. A front end does not instantiate a body that is switched off.

Each instance of a kernel has a key, which is a hash of its own name. An instance that is switched off leaves that key
in its PTX, so the keys are read and never predicted.
"""

import re
from collections.abc import Collection

from kernelkiln.sharing.kernel_bodies import in_code, kernel_bodies

_MANAGED = re.compile(r"__attribute__\(\(managed\)\)")
_SPECIFIERS = r"(?:(?:static|inline|extern|volatile)\s+|# \d[^\n]*\s+)*"
_VARIABLE_TEMPLATE = re.compile(
    rf"template\s*<[^;{{}}()]*>\s*{_SPECIFIERS}__attribute__\(\((?:constant\)\)|device\)\)(?![^(;{{=]*\bconst))"
    r"(?![^(;{=]*\boperator\b)(?:__attribute__\(\(\w+(?:\(\w+\))?\)\)|[^(;{=<]|<[^;{}()]*>)*[;={]"
)
# The prelude goes here. With a device function before cuda_runtime.h, cudafe++'s output does not compile.
_BEHIND_FIRST_HEADER = re.compile(r'\n(# \d+ "<[\w -]+>") 2\b[^\n]*\n')
_WANTED = "return key != key;"
# Warning 2912 says that `if constexpr` is newer than C++14. The others would call unused what only a body uses.
_PRELUDE = f"""# 1 "<switches of kernelkiln>" 3
#pragma nv_diag_suppress 177, 550, 2912
namespace kernelkiln_lazy {{
__attribute__((host)) __attribute__((device)) constexpr long long key_of(const char* name) {{
  unsigned long long hash = 14695981039346656037ull;
  while (*name) hash = (hash ^ (unsigned char)*name++) * 1099511628211ull;
  return (long long)(hash >> 1);
}}
__attribute__((host)) __attribute__((device)) constexpr bool is_wanted(long long key) {{ {_WANTED} }}
template <long long Key> __attribute__((device)) __inline__ __attribute__((always_inline)) void leave_out() {{
  __asm__ volatile("trap; // kernelkiln left out %0" :: "n"(Key));
}}
}}
"""
_KEY = "::kernelkiln_lazy::key_of(__PRETTY_FUNCTION__)"
_OPENING = f" if constexpr (::kernelkiln_lazy::is_wanted({_KEY})) {{"
_CLOSING = f"}} else {{ ::kernelkiln_lazy::leave_out<{_KEY}>(); }} "
_EMPTY_LAUNCH, UNREGISTERED = b"::cudaLaunchKernel(0, 0, 0, 0, 0, 0);", "kernelkiln_unregistered"
_LEFT_OUT = re.compile(r"trap; // kernelkiln left out (\d+)")


def with_guards(text: str) -> str:
    """All bodies are switched off, unless the text has variables that only a whole compile registers rightly.

    The host reads `__managed__` ones with no call. It may also use an instance of a template that only a body makes.
    """
    place = _BEHIND_FIRST_HEADER.search(text, max(text.find('cuda_runtime.h" 1'), 0))
    if not place or any(in_code(_MANAGED, text)) or _VARIABLE_TEMPLATE.search(text):
        return text
    parts, done = [text[: place.end()], _PRELUDE, f"{place[1]}\n"], place.end()
    for body in kernel_bodies(text, done):
        parts += [text[done : body.start], _OPENING, text[body.start : body.end], _CLOSING]
        done = body.end
    return "".join([*parts, text[done:]])


def without_guards(text: str) -> str:
    return text.replace(_OPENING, "").replace(_CLOSING, "")


def with_marked_launches(host_code: bytes) -> bytes:
    """cudafe++'s output, in which a kernel's instance that the stub lacks leaves `UNREGISTERED` in the object.

    The host's pass can have an instance that the device's has only through a body.
    """
    return host_code.replace(
        _EMPTY_LAUNCH, b'__asm__ volatile(".globl %s"); %s' % (UNREGISTERED.encode(), _EMPTY_LAUNCH)
    )


def switched_on(text: str, keys: Collection[int]) -> str:
    condition = " || ".join(f"key == {key}ll" for key in sorted(keys))
    return text.replace(_WANTED, f"return {condition};", 1) if keys else text


def key_in(ptx: str) -> int | None:
    """That of the first body which is switched off."""
    found = _LEFT_OUT.search(ptx)
    return int(found[1]) if found else None
