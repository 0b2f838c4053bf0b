"""Which tensors an operator allocates, its defaults in a schema, and the checks of its backward."""

import types

import msgspec
import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.library.record import family_record
from kernelkiln.runtime._signature import NEEDED, Signature
from support.projects import write_tree

FORWARD = """
params = ["const float* in", "const float* w", "float* y", "int n", "float lambda"]
call = "f"
axes.mask = ["none", "causal"]
operator.defaults = { mask = "none" }
operator.tensors.in = { shape = ["n"] }
operator.tensors.w = { shape = ["n"] }
operator.tensors.y = { shape = ["n"], written = true }
"""
BOTH = """
params = ["const float* grad_y", "const float* y", "float* one", "float* two", "int n", "float lambda", "int steps"]
call = "f"
axes.mask = ["none", "causal"]
operator.defaults = { mask = "none", steps = 1 }
operator.tensors.grad_y = { shape = ["n"] }
operator.tensors.y = { shape = ["n"] }
operator.tensors.one = { shape = ["n"], written = true }
operator.tensors.two = { shape = ["n"], written = true }
"""


def load(folder, forward, source=""):
    files = {"pyproject.toml": '[tool.kernelkiln]\nlibrary = "lib"', "kernels/both/kernel.toml": BOTH}
    return load_project(write_tree(folder, files | {"kernels/f/kernel.toml": forward, "kernels/f/b.py": source}))


def record_of(folder, forward):
    """As the package reads it."""
    return msgspec.json.decode(msgspec.json.encode(family_record(load(folder, forward).families[1], None)))


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('["n"], written', '["lambda_size"], written', "no input gives lambda_size"),
        ("float* y", "void* y", "gives the type of y"),
        ("written = true", "written = true, read = true", "reads y too"),
        ("written = true", "written = true, strides = [2]", "leave gaps"),
        ('["n"] }', '["n"], optional = true }', "which device"),
    ],
)
def test_a_tensor_that_does_not_follow_from_the_inputs_stays_an_argument(tmp_path, old, new, why):
    manifest = FORWARD.replace('"int n"', '"int n", "int lambda_size"').replace(old, new)
    record = record_of(tmp_path, manifest)
    assert record["outputs"] == []
    assert why in record["obstacles"][0]
    with pytest.raises(KilnError, match=f"operator.backward: only an operator that returns .*{why}"):
        load(tmp_path, manifest + 'operator.backward = "b.py"')


@pytest.mark.parametrize(
    ("kind", "default", "schema", "value"),
    [
        ("float", "inf", "float? lambda_=None", float("inf")),
        ("double", "-inf", "float? lambda_=None", -float("inf")),
        ("float", "nan", "float? lambda_=None", float("nan")),
        ("double", "5e-324", "float? lambda_=None", 5e-324),
        ("float", "2", "float lambda_=2.0", 2.0),
        ("int", "true", "SymInt lambda_=1", 1),
        ("bool", "1", "bool lambda_=True", True),
        ("uint64_t", "18446744073709551615", "SymInt? lambda_=None", 2**64 - 1),
    ],
)
def test_a_default_survives_the_record_and_the_schema(tmp_path, kind, default, schema, value):
    manifest = FORWARD.replace("float lambda", f"{kind} lambda").replace("{ mask", f"{{ lambda = {default}, mask")
    form = Signature("f", record_of(tmp_path, manifest)["operator"], ["y"])
    assert form.schema() == f"(Tensor in_, Tensor w, {schema}, str mask='none') -> Tensor"
    assert repr(form.from_torch((0, 0))[2]) == repr(form.from_torch((0, 0, None))[2]) == repr(value)


def test_a_default_that_its_parameter_cannot_hold_is_refused(tmp_path):
    with pytest.raises(KilnError, match=r"defaults\.lambda: 256 does not fit into uint8_t"):
        load(tmp_path, FORWARD.replace("float lambda", "uint8_t lambda").replace("{ mask", "{ lambda = 256, mask"))


def calls_of(backward, needed):
    """What the generated function returns, with each call written out."""

    def family(name):
        def new(**named):
            text = f"{name}({', '.join(f'{key}={value}' for key, value in sorted(named.items()))})"
            return (f"{text}[0]", f"{text}[1]") if name == "both" else text

        return types.SimpleNamespace(new=new)

    module = {"_library": types.SimpleNamespace(families={name: family(name) for name in ("f", "both")})}
    exec(backward.source.replace("from . import _library", ""), module)
    values = {
        parameter: frozenset(needed) if name == NEEDED else name.upper() for parameter, name in backward.takes.items()
    }
    return module["backward"](**values)


def test_a_call_takes_what_it_leaves_out_from_the_forward_call(tmp_path):
    backward = load(tmp_path, FORWARD + 'operator.backward = { "in, w" = "both" }').backwards["f"]
    call = "both(grad_y=GRAD_Y, lambda=LAMBDA, mask=MASK, y=Y)"
    assert calls_of(backward, {"w"}) == {"in": f"{call}[0]", "w": f"{call}[1]"}
    table = """operator.backward = { in = "f(f(grad_y), lambda_=-1, mask='none')", w = "f(in_, grad_y)" }"""
    inner = "f(in=GRAD_Y, lambda=LAMBDA, mask=MASK, w=W)"
    backward = load(tmp_path, FORWARD + table).backwards["f"]
    assert calls_of(backward, {"in"}) == {"in": f"f(in={inner}, lambda=-1, mask=none, w=W)"}


def test_a_function_gets_what_it_names(tmp_path):
    source = "\ufeffdef backward(grad_y, in_, *, needed):\r\n    pass\r\n".encode()
    backward = load(tmp_path, FORWARD + 'operator.backward = "b.py"', source).backwards["f"]
    assert backward.takes == {"grad_y": "grad_y", "in_": "in", "needed": NEEDED}


@pytest.mark.parametrize(
    ("backward", "source", "says"),
    [
        ('"missing.py"', "", "cannot read .*missing.py"),
        ('"both"', "", "name a .py file"),
        ('"b.py"', "def backward(:", "not valid Python"),
        ('"b.py"', "def forward(): pass", r"must define backward\(\)"),
        ('"b.py"', "def backward(grad_z): pass", "did you mean 'grad_y'"),
        ("{}", "", "name each input"),
        ('{ y = "f" }', "", "'y' is no input tensor"),
        ('{ w = "f", "in, w" = "both" }', "", "once"),
        ('{ w = "both" }', "", "returns 2, and the key names 1"),
        ('{ w = "boht" }', "", "did you mean 'both'"),
        ('{ w = "f(grad_w)" }', "", "has no 'grad_w'"),
        ('{ w = "f(w * 2)" }', "", "use a Python file"),
        ('{ w = "__import__(1).system(2)" }', "", "write a call of an operator"),
        ('{ w = "f(" }', "", "not a valid call"),
        ('{ w = "f(w, in_=w)" }', "", "each once"),
        ('{ w = "f(lambda_)" }', "", "cannot take `lambda_` as its in"),
        ('{ w = "f(both())" }', "", "cannot take `both..` as its in"),
        ("""{ w = "f(mask='odd')" }""", "", "cannot take `'odd'` as its mask"),
        ('{ w = "' + "f(" * 500 + ")" * 500 + '" }', "", "not a valid call"),
    ],
    ids=lambda value: value[:25],
)
def test_a_mistake_in_a_backward_is_named(tmp_path, backward, source, says):
    with pytest.raises(KilnError, match=f"f/kernel.toml: operator.backward: .*{says}"):
        load(tmp_path, f"{FORWARD}operator.backward = {backward}", source)
