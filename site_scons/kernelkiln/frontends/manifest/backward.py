"""`operator.backward`: a Python function, or calls of other operators, as one Python module for the package."""

import ast
import keyword
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.base.files import read_text
from kernelkiln.frontends.manifest.checking import MAX_MANIFEST_BYTES
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.operator import Operator
from kernelkiln.frontends.manifest.outputs import obstacles, outputs, returning_arguments
from kernelkiln.runtime._signature import NEEDED

MAX_CALL_CHARACTERS = 2000


@dataclass(frozen=True)
class Backward:
    """A module whose function `backward` returns a dictionary of gradients.

    `takes` says what each of its parameters gets: an argument or output of the call, `grad_<output>`, or `NEEDED`.
    """

    source: str
    takes: Mapping[str, str]


def _spellings(names: list[str]) -> dict[str, str]:
    """The names by how Python writes them: `in` is `in_`."""
    return {f"{name}_": name for name in names if keyword.iskeyword(name)} | {
        name: name for name in names if not keyword.iskeyword(name)
    }


def _known_names(operator: Operator) -> list[str]:
    gradients = [f"grad_{output.name}" for output in outputs(operator)]
    if clash := set(gradients) & set(operator.arguments):
        raise KilnError(f"'{min(clash)}' names an argument and the gradient of an output; rename the argument")
    return [*operator.arguments, *gradients]


def _from_file(path: Path, operator: Operator) -> Backward:
    """The file is only parsed here, so a build needs no PyTorch."""
    if path.suffix != ".py":
        raise KilnError("name a .py file, or write a table from each input to a call of an operator")
    source = read_text(path, MAX_MANIFEST_BYTES)
    try:
        statements = ast.parse(source, path.name).body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise KilnError(f"{path.name} is not valid Python: {error}") from None
    functions = [node for node in statements if isinstance(node, ast.FunctionDef) and node.name == "backward"]
    if not functions or functions[-1].args.posonlyargs:
        raise KilnError(f"{path.name} must define backward(), with parameters that can be given by name")
    known = {"needed": NEEDED} | _spellings(_known_names(operator))
    parameters = [parameter.arg for parameter in (*functions[-1].args.args, *functions[-1].args.kwonlyargs)]
    if unknown := [name for name in parameters if name not in known]:
        raise KilnError(f"backward() takes '{unknown[0]}', which the call does not have" + suggest(unknown[0], known))
    return Backward(source, {name: known[name] for name in parameters})


class _Calls:
    """Checks the calls of a table against the operators that they name, and writes them as Python."""

    def __init__(self, operator: Operator, families: Mapping[str, Family]) -> None:
        self._operator, self._known = operator, _known_names(operator)
        self._families = {name: family for name, family in families.items() if family.operator}
        self._numbers = set(operator.arguments) - {operand.name for operand in operator.operands}
        self.parameters: dict[str, str] = {}

    def _parameter(self, name: str) -> str:
        return self.parameters.setdefault(name, f"value{len(self.parameters)}")

    def _argument(self, node: ast.expr, family: Family, callee: Operator, name: str) -> str:
        operand = next((each for each in callee.operands if each.name == name), None)
        if isinstance(node, ast.Call):
            text, results = self.call(node)
            fits = operand is not None and results == 1
        elif isinstance(node, ast.Name):
            spellings = _spellings(self._known)
            if node.id not in spellings:
                raise KilnError(f"the forward call has no '{node.id}'" + suggest(node.id, spellings))
            text, fits = self._parameter(spellings[node.id]), (spellings[node.id] in self._numbers) == (operand is None)
        else:
            try:
                value = ast.literal_eval(node)
            except (ValueError, TypeError):
                raise KilnError(
                    f"`{ast.unparse(node)}` is not a name, constant or call of an operator; for more, use a Python file"
                ) from None
            text = ast.unparse(node)
            if operand:
                fits = value is None and operand.optional
            elif name in family.space.axes:
                fits = as_cxx(value) in [as_cxx(each.label) for each in family.space.values(name)]
            else:
                fits = isinstance(value, int | float)
        if not fits:
            raise KilnError(f"{family.name} cannot take `{ast.unparse(node)}` as its {name}")
        return text

    def _bind(self, node: ast.Call, family: Family, callee: Operator) -> dict[str, ast.expr]:
        """What a call leaves out takes the forward call's value of that name, and only then its default."""
        names = returning_arguments(callee)
        given, spellings = dict(zip(names, node.args, strict=False)), _spellings(names)
        for word in node.keywords:
            if word.arg in spellings:
                given.setdefault(spellings[word.arg], word.value)
        if len(given) < len(node.args) + len(node.keywords):
            raise KilnError(f"{family.name} takes {', '.join(names)}, each once")
        optional = {*callee.defaults, *(operand.name for operand in callee.operands if operand.optional)}
        for spelled, name in spellings.items():
            if name not in given and name in self._known:
                given[name] = ast.Name(spelled)
            elif name not in given and name not in optional:
                raise KilnError(f"{family.name} needs {name}, and the forward call has none; add {spelled}=")
        return given

    def call(self, node: ast.expr) -> tuple[str, int]:
        """Its Python text, and how many tensors it returns."""
        node = ast.Call(node, [], []) if isinstance(node, ast.Name) else node
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            raise KilnError("write a call of an operator, such as `scale(grad_y, factor)`; for more, use a Python file")
        spellings = _spellings(list(self._families))
        if node.func.id not in spellings:
            raise KilnError(f"no family '{node.func.id}' has an [operator]" + suggest(node.func.id, spellings))
        family = self._families[spellings[node.func.id]]
        callee = family.operator
        assert callee
        if reasons := obstacles(callee):
            raise KilnError(f"{family.name} cannot return its results: {reasons[0]}")
        given = self._bind(node, family, callee)
        pairs = (f"{name!r}: {self._argument(value, family, callee, name)}" for name, value in given.items())
        return f"_library.families[{family.name!r}].new(**{{{', '.join(pairs)}}})", len(outputs(callee))

    def statement(self, key: str, text: str) -> tuple[list[str], str]:
        """The inputs that one line of the table serves, and the code for them."""
        inputs = [operand.name for operand in self._operator.operands if not operand.written]
        targets = key.replace(",", " ").split()
        if unknown := [name for name in targets if name not in inputs]:
            raise KilnError(f"'{unknown[0]}' is no input tensor" + suggest(unknown[0], inputs))
        if len(text) > MAX_CALL_CHARACTERS:
            raise KilnError(f"the call passes the limit of {MAX_CALL_CHARACTERS} characters; use a Python file")
        try:
            call, results = self.call(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise KilnError(f"not a valid call: {error}") from None
        if results != len(targets):
            raise KilnError(f"the call returns {results}, and the key names {len(targets)} tensors")
        places = ", ".join(f"found[{name!r}]" for name in targets)
        return targets, f"    if needed.intersection({targets!r}):\n        {places} = {call}\n"


def _from_calls(table: Mapping[str, str], operator: Operator, families: Mapping[str, Family]) -> Backward:
    calls, served, body = _Calls(operator, families), list[str](), ""
    for key, text in table.items():
        try:
            targets, statement = calls.statement(key, text)
        except KilnError as error:
            raise KilnError(f"{key}: {error}") from None
        served += targets
        body += statement
    if not served or len(set(served)) < len(served):
        raise KilnError("name each input that has a gradient once")
    takes = {"needed": NEEDED} | {parameter: name for name, parameter in calls.parameters.items()}
    head = '"""Generated by kernelkiln."""\n\nfrom . import _library\n\n\n'
    return Backward(f"{head}def backward({', '.join(takes)}):\n    found = {{}}\n{body}    return found\n", takes)


def read_backward(family: Family, root: Path, families: Mapping[str, Family]) -> Backward | None:
    operator = family.operator
    if operator is None or operator.backward is None:
        return None
    if reasons := obstacles(operator):
        raise KilnError(f"only an operator that returns all that it writes can have one, and {reasons[0]}")
    if isinstance(operator.backward, str):
        return _from_file(root / family.folder / operator.backward.replace("\\", "/"), operator)
    return _from_calls(operator.backward, operator, families)
