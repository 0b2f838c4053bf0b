"""Reading Ninja's files. Its own tools cannot serve: some write to the logs that the running Ninja has open."""

import os
import re
import shlex
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(r"\$(?:\{([\w.-]+)\}|([\w-]+)|(.))", re.DOTALL | re.ASCII)
_PATH_OR_MARK = re.compile(r"\|\||\|@|[|:]|(?:\$.|[^\s|:$])+", re.DOTALL)
_BINDING = re.compile(r"([\w.-]+)\s*=\s*(.*)", re.DOTALL | re.ASCII)
_CONTINUATION = re.compile(r"\$(?:\r?\n *|(.))", re.DOTALL)
_DEPS_HEADER = b"# ninjadeps\n" + struct.pack("<i", 4)
MAX_DEPTH = 50


class NotUnderstood(Exception):
    """The file is not Ninja's, or from a later version."""


def _expand(text: str, lookup: Callable[[str], str]) -> str:
    return _TOKEN.sub(lambda token: token[3] or lookup(token[1] or token[2]), text) if "$" in text else text


@dataclass
class Edge:
    """A `build` statement. `explicit_outputs` counts the outputs that stand in `$out`."""

    rule: str
    rule_bindings: Mapping[str, str]
    scope: Mapping[str, str]
    bindings: dict[str, str]
    outputs: list[str] = field(default_factory=list)
    explicit_outputs: int = 0
    inputs: list[str] = field(default_factory=list)
    implicit: list[str] = field(default_factory=list)
    order_only: list[str] = field(default_factory=list)

    def variable(self, name: str, depth: int = 0, quoted: bool = True) -> str:
        if depth > MAX_DEPTH:
            raise NotUnderstood(f"the variable {name} refers to itself")
        if name in ("in", "out"):
            return shlex.join(self.inputs if name == "in" else self.outputs[: self.explicit_outputs])
        if name in self.bindings:
            return self.bindings[name]
        if name in self.rule_bindings:
            return _expand(self.rule_bindings[name], lambda inner: self.variable(inner, depth + 1))
        return self.scope.get(name, "")


@dataclass
class Graph:
    """A build file with all that it includes. `files` are the paths of those."""

    edges: list[Edge] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    def edges_for(self, targets: Sequence[str]) -> list[Edge]:
        """Those that Ninja builds when it is given these targets, or none."""
        producers = {output: edge for edge in self.edges for output in edge.outputs}
        pending, wanted = list(targets or self.defaults or producers), set()
        while pending:
            if (edge := producers.get(pending.pop())) and id(edge) not in wanted:
                wanted.add(id(edge))
                pending += [*edge.inputs, *edge.implicit, *edge.order_only]
        return [edge for edge in self.edges if id(edge) in wanted]


def _statements(text: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each statement's first line, and its indented bindings."""
    text = re.sub(r"(?<!\$\n)^ *#.*\n?", "", text, flags=re.MULTILINE)
    text = _CONTINUATION.sub(lambda match: match[0] if match[1] else "", text)
    head, bindings = "", list[tuple[str, str]]()
    for line in text.replace("\r\n", "\n").split("\n"):
        if line[:1] == " " and (binding := _BINDING.fullmatch(line.lstrip(" "))):
            bindings.append((binding[1], binding[2]))
        elif line.strip():
            if head:
                yield head, bindings
            head, bindings = line, []
    if head:
        yield head, bindings


def _edge(
    text: str, given: list[tuple[str, str]], scope: ChainMap[str, str], rules: Mapping[str, dict[str, str]]
) -> Edge:
    bindings = {name: _expand(value, lambda inner: scope.get(inner, "")) for name, value in given}
    words = _PATH_OR_MARK.findall(text)
    if ":" not in words[:-1] or (rule := words[words.index(":") + 1]) not in rules:
        raise NotUnderstood(f"build {text}")
    edge, colon = Edge(rule, rules[rule], scope, bindings), words.index(":")

    def path(word: str) -> str:
        return os.path.normpath(_expand(word, lambda name: bindings.get(name, scope.get(name, ""))))

    edge.outputs = [path(word) for word in words[:colon] if word != "|"]
    edge.explicit_outputs = words.index("|") if "|" in words[:colon] else colon
    lists, current = {"|": edge.implicit, "||": edge.order_only, "|@": []}, edge.inputs
    for word in words[colon + 2 :]:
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
            keyword, _, rest = head.partition(" ")
            if binding := _BINDING.fullmatch(head):
                scope[binding[1]] = expanded(binding[2])
            elif keyword == "build":
                graph.edges.append(_edge(rest, bindings, scope, rules))
            elif keyword == "rule":
                rules[rest.strip()] = dict(bindings)
            elif keyword == "default":
                graph.defaults += [os.path.normpath(expanded(word)) for word in _PATH_OR_MARK.findall(rest)]
            elif keyword == "include":
                load(expanded(rest.strip()), scope, rules, depth + 1)
            elif keyword == "subninja":
                load(expanded(rest.strip()), scope.new_child(), rules.new_child(), depth + 1)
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
