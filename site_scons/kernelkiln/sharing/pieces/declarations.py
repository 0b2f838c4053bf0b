"""Whether something is declared late that an earlier template could ask about.

A class is instantiated where it is first needed, and keeps what it has found there. That may be in the body of a kernel
which is no template. So such a body cannot be left out of a piece while a later declaration could change the answer.
"""

import functools
import itertools
import re
from collections.abc import Iterator

from kernelkiln.sharing.fusing.shared_text import Role, SharedText
from kernelkiln.sharing.fusing.tokens import is_name, tokens_from

# Past this much text, it is cheaper to keep the bodies than to look.
MOST_CHARACTERS = 200_000
_CLASS_KEYS = ("struct", "class", "union", "enum")
_NO_FUNCTIONS = frozenset({
    "__attribute__", "__attribute", "alignas", "asm", "__asm__", "decltype", "noexcept", "requires", "sizeof",
    "static_assert", "throw", "typeof", "__typeof__", "void", "int", "_Pragma",
})  # fmt: skip


def _declared(head: list[str]) -> Iterator[str]:
    """The functions, the class and the used name of a statement, whose brackets have lost their contents."""
    head = head[: head.index("=")] if "=" in head and "operator" not in head and "template" not in head else head
    yield from (word for word in head if word == "operator")
    yield from (
        name for name, sign in itertools.pairwise(head) if sign == "(" and is_name(name) and name not in _NO_FUNCTIONS
    )
    if head[-1:] == ["{"] and (keys := [at for at, word in enumerate(head) if word in _CLASS_KEYS]):
        own = itertools.takewhile(lambda word: word != ":", head[keys[-1] + 1 :])
        yield from (word for word in own if is_name(word) and word not in _NO_FUNCTIONS and word != "final")
    if head[:1] == ["using"] and head[-1] == ";" and head[1] != "namespace":
        yield head[-2]


def _declarations(text: str, begin: int) -> Iterator[tuple[int, str]]:
    """Those outside functions, each with the offset at which its statement starts."""
    head, start, depth = list[str](), begin, 0
    for token in tokens_from(text, begin):
        word = token.text
        if depth:
            depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        elif not word.lstrip().startswith("#"):
            start = start if head else token.start
            head.append(word)
            if word in ("(", "["):
                depth = 1
            elif word in (";", "{", "}"):
                names = list(_declared(head))
                yield from ((start, name) for name in names)
                is_function = word == "{" and any(
                    sign == "(" and name in names for name, sign in itertools.pairwise(head)
                )
                head, depth = [], int(is_function or (word == "{" and "operator" in head))


def last_late_declaration(text: str, begin: int) -> int:
    """The offset of the last one behind `begin` whose name may be used before it. 0 if there is none."""
    if len(text) - begin > MOST_CHARACTERS:
        return len(text)
    before = functools.cache(lambda: SharedText(text[:begin]))
    for offset, name in reversed(list(_declarations(text, begin))):
        if name == "operator" or re.search(rf"(?<![\w$]){re.escape(name)}(?![\w$])", text[begin:offset]):
            return offset
        if before().roles(name) - {Role.PROTOTYPE, Role.DEFINITION}:
            return offset
    return 0
