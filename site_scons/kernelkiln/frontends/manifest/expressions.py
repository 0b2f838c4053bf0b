"""`when` expressions and templates, in Jinja's sandbox."""

from collections.abc import Collection, Mapping

import jinja2
from jinja2 import meta, nodes

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.frontends.manifest.sandbox import MAX_OUTPUT_CHARACTERS, Sandbox, begin

BUILT_IN_NAMES = ("sm", "arch", "cuda")


class Labelled:
    """An axis value that compares as its label and renders as its C++ text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _LabelledWord(Labelled, str):
    @property
    def label(self) -> str:
        return str.__str__(self)


class _LabelledNumber(Labelled, int):
    @property
    def label(self) -> int:
        return int(self)


def labelled(label: str | int, text: str) -> Labelled:
    value = _LabelledWord(label) if isinstance(label, str) else _LabelledNumber(label)
    value.text = text
    return value


def as_cxx(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


_SANDBOX = Sandbox(undefined=jinja2.StrictUndefined, finalize=as_cxx, trim_blocks=True, lstrip_blocks=True)


def _names_in(source: str, known: Collection[str]) -> tuple[str, ...]:
    names = sorted(meta.find_undeclared_variables(_SANDBOX.limited(source)))
    if unknown := [name for name in names if name not in known]:
        raise KilnError(" and ".join(f"undefined name '{name}'{suggest(name, known)}" for name in unknown))
    return tuple(names)


class Condition:
    """A `when`. It is evaluated once for each combination of the values that it reads."""

    def __init__(self, source: str, known: Collection[str], where: str) -> None:
        self.where = where
        self._answers: dict[tuple[object, ...], bool] = {}
        try:
            # This refuses a text that is more than one expression.
            _SANDBOX.compile_expression(source)
            text = "{% if (" + source + ") %}true{% endif %}"
            self._names, self._template = _names_in(text, known), _SANDBOX.from_string(_SANDBOX.limited(text))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            hint = "; write `and`, `or` and `not`" if any(word in source for word in ("&&", "||", "!(")) else ""
            raise KilnError(f"not a valid expression: {error}{hint}") from None

    def __call__(self, variables: Mapping[str, object]) -> bool:
        key = tuple([variables[name] for name in self._names])
        answer = self._answers.get(key)
        if answer is None:
            begin()
            try:
                answer = self._answers[key] = bool(self._template.render(zip(self._names, key, strict=True)))
            except Exception as error:
                raise KilnError(f"{self.where}: {error}") from None
        return answer


def _plain_parts(source: str) -> list[tuple[bool, str]] | None:
    """If a template is only text and `{{ name }}`s: each part, and whether it is a name."""
    parts = []
    for statement in _SANDBOX.parse(source).body:
        if not isinstance(statement, nodes.Output):
            return None
        for part in statement.nodes:
            if isinstance(part, nodes.TemplateData):
                parts.append((False, part.data))
            elif isinstance(part, nodes.Name) and part.name != "self":
                parts.append((True, part.name))
            else:
                return None
    return parts


class Template:
    """A `call`, or the text of a `template` file."""

    def __init__(self, source: str, known: Collection[str], where: str) -> None:
        self.where = where
        try:
            _names_in(source, known)
            self._template = _SANDBOX.from_string(_SANDBOX.limited(source))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise KilnError(f"not a valid template{line}: {error}") from None
        self._parts = _plain_parts(source)
        # Jinja copies these for each rendering, and its own chain of mappings makes that slow.
        self._template.globals = dict(self._template.globals)

    def render(self, variables: Mapping[str, object], instance: str) -> str:
        """Most templates only fill in names. Jinja takes ten times as long for that, and words any error."""
        if self._parts is not None:
            try:
                text = "".join([as_cxx(variables[part]) if is_name else part for is_name, part in self._parts])
            except KeyError:
                return self._render_in_sandbox(variables, instance)
            if len(text) <= MAX_OUTPUT_CHARACTERS:
                return text
        return self._render_in_sandbox(variables, instance)

    def _render_in_sandbox(self, variables: Mapping[str, object], instance: str) -> str:
        begin()
        pieces, size = [], 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                size += len(piece)
                if size > MAX_OUTPUT_CHARACTERS:
                    raise KilnError(f"the output passes the limit of {MAX_OUTPUT_CHARACTERS} characters")
        except Exception as error:
            raise KilnError(f"{self.where}: for {instance}: {error}") from None
        return "".join(pieces)
