"""Reading Ninja's files. Its own tools cannot serve: some write to the logs that the running Ninja has open."""

import os
import re
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

_BREAK = r"\$\r?\n *"
_GAP = rf"(?: |{_BREAK})*"
_NAME = r"[A-Za-z0-9_.-]+"
# A comment, or a line with all that continue it.
_LINE = re.compile(r" *#[^\n]*\n|([^$\r\n]*(?:\$(?:\r\n|[\s\S])[^$\r\n]*)*)(?:\r?\n|\Z)")
_ESCAPE = re.compile(rf"{_BREAK}|\$(?:\{{({_NAME})\}}|([A-Za-z0-9_-]+)|(.))")
_PATH_OR_MARK = re.compile(rf"{_GAP}(\|\||\|@|[|:]|(?:[^ |:$]+|{_BREAK}|\$.)+|\Z)")
_BINDING = re.compile(rf"{_GAP}({_NAME}){_GAP}={_GAP}(.*)", re.DOTALL)
_KEYWORD = re.compile(rf"({_NAME})(.*)", re.DOTALL)
_SAFE_IN_SHELL = re.compile(r"[A-Za-z0-9_+./-]*")
_DEPS_HEADER = b"# ninjadeps\n" + struct.pack("<i", 4)
MAX_DEPTH = 50


class NotUnderstood(Exception):
    """The file is not Ninja's, or from a later version."""


def _expand(text: str, lookup: Callable[[str], str]) -> str:
    def meaning(escape: re.Match[str]) -> str:
        name, character = escape[1] or escape[2], escape[3] or ""
        return lookup(name) if name else character.replace("^", "\n")

    return _ESCAPE.sub(meaning, text) if "$" in text else text


def canonical(path: str) -> str:
    """Ninja keeps a `..` at the root."""
    short = os.path.normpath(path.lstrip("/"))
    return short if path[:1] != "/" else "/" if short == "." else f"/{short}"


def _quoted(path: str) -> str:
    return path if _SAFE_IN_SHELL.fullmatch(path) else "'" + path.replace("'", "'\\''") + "'"


def _words(text: str) -> list[str]:
    return list(filter(None, _PATH_OR_MARK.findall(text)))


@dataclass
class Edge:
    """A `build` statement. `explicit_outputs` counts the outputs that stand in `$out`.

    The first map of its `scope` has its own bindings, or its file's if it has none. Only those come before its rule's.
    """

    rule: str
    rule_bindings: Mapping[str, str]
    scope: ChainMap[str, str]
    outputs: list[str] = field(default_factory=list)
    explicit_outputs: int = 0
    inputs: list[str] = field(default_factory=list)
    implicit: list[str] = field(default_factory=list)
    order_only: list[str] = field(default_factory=list)

    def variable(self, name: str, depth: int = 0, quoted: bool = True) -> str:
        """Paths in it are `quoted` for a shell."""
        if depth > MAX_DEPTH:
            raise NotUnderstood(f"the variable {name} refers to itself")
        if name in ("in", "in_newline", "out"):
            paths = self.outputs[: self.explicit_outputs] if name == "out" else self.inputs
            return ("\n" if name == "in_newline" else " ").join(map(_quoted, paths) if quoted else paths)
        if name in self.rule_bindings and name not in self.scope.maps[0]:
            return _expand(self.rule_bindings[name], lambda inner: self.variable(inner, depth + 1, quoted))
        return self.scope.get(name, "")


@dataclass
class Graph:
    """A build file with all that it includes. `files` are the paths of those."""

    edges: list[Edge] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[str, Edge]:
        return {output: edge for edge in self.edges for output in edge.outputs}

    def edges_for(self, targets: Sequence[str]) -> list[Edge]:
        """Those that these targets need, or the default ones. As in `ninja -t commands`, validations are left out."""
        pending, wanted = list(targets or self.defaults or self.producers), set()
        while pending:
            if (edge := self.producers.get(pending.pop())) and id(edge) not in wanted:
                wanted.add(id(edge))
                pending += [*edge.inputs, *edge.implicit, *edge.order_only]
        return [edge for edge in self.edges if id(edge) in wanted]


def _statements(text: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each statement's first line, and its indented bindings."""
    head, bindings = "", list[tuple[str, str]]()
    for line in _LINE.findall(text):
        if line[:1] == " " and (binding := _BINDING.fullmatch(line)):
            bindings.append((binding[1], binding[2]))
        elif line.strip(" "):
            if head:
                yield head, bindings
            head, bindings = line, []
    if head:
        yield head, bindings


def _edge(
    text: str, given: list[tuple[str, str]], scope: ChainMap[str, str], rules: Mapping[str, dict[str, str]]
) -> Edge:
    bindings = {name: _expand(value, lambda inner: scope.get(inner, "")) for name, value in given}
    words = _words(text)
    colon = words.index(":") if ":" in words[:-1] else -1
    # A rule's name ends at a line break, where a path would go on.
    named = _KEYWORD.fullmatch(words[colon + 1]) if colon > 0 else None
    if named is None or named[1] not in rules:
        raise NotUnderstood(f"build {text}")
    edge = Edge(named[1], rules[named[1]], scope.new_child(bindings) if given else scope)

    def path(word: str) -> str:
        return canonical(_expand(word, lambda name: edge.scope.get(name, "")))

    edge.outputs = [path(word) for word in words[:colon] if word != "|"]
    edge.explicit_outputs = words.index("|") if "|" in words[:colon] else colon
    lists, current = {"|": edge.implicit, "||": edge.order_only, "|@": []}, edge.inputs
    for word in (*_words(named[2]), *words[colon + 2 :]):
        if word in lists:
            current = lists[word]
        else:
            current.append(path(word))
    return edge


def read_graph(path: str, read: Callable[[str], str]) -> Graph:
    graph = Graph()

    def load(path: str, scope: ChainMap[str, str], rules: ChainMap[str, dict[str, str]], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise NotUnderstood(f"{path} includes itself")
        graph.files.append(path)

        def expanded(text: str) -> str:
            return _expand(text, lambda name: scope.get(name, ""))

        for head, bindings in _statements(read(path)):
            keyword, rest = statement.groups() if (statement := _KEYWORD.fullmatch(head)) else ("", "")
            if keyword == "build":
                graph.edges.append(_edge(rest, bindings, scope, rules))
            elif keyword == "rule":
                rules[expanded("".join(_words(rest)))] = dict(bindings)
            elif keyword == "default":
                graph.defaults += [canonical(expanded(word)) for word in _words(rest)]
            elif keyword == "include":
                load(expanded("".join(_words(rest))), scope, rules, depth + 1)
            elif keyword == "subninja":
                load(expanded("".join(_words(rest))), scope.new_child(), rules.new_child(), depth + 1)
            elif binding := _BINDING.fullmatch(head):
                scope[binding[1]] = expanded(binding[2])
            elif keyword != "pool":
                raise NotUnderstood(head)

    load(path, ChainMap(graph.variables), ChainMap({"phony": {}}), 0)
    return graph


def read_deps_log(data: bytes) -> dict[str, list[str]]:
    """The headers that Ninja has recorded for each output, from `.ninja_deps`. Another version gives none."""
    paths: list[str] = []
    recorded: dict[int, tuple[int, ...]] = {}
    position = len(_DEPS_HEADER) if data.startswith(_DEPS_HEADER) else len(data)
    while position + 4 <= len(data):
        (head,) = struct.unpack_from("<I", data, position)
        size = head & 0x7FFFFFFF
        record, position = data[position + 4 : position + 4 + size], position + 4 + size
        if len(record) < size or size % 4 or not size:
            break
        if head == size:
            paths.append(os.fsdecode(record[:-4].rstrip(b"\0")))
        else:
            numbers = struct.unpack(f"<{size // 4}I", record)
            # The output's number is followed by its time, in two words.
            recorded[numbers[0]] = numbers[3:]
    known = {output: ids for output, ids in recorded.items() if max((output, *ids)) < len(paths)}
    return {paths[output]: [paths[number] for number in ids] for output, ids in known.items()}
