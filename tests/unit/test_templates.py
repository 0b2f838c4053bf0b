import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.expressions import Template, labelled

VARIABLES = {"n": 3, "flag": True, "type": labelled("fp16", "cutlass::half_t"), "scale": 0.5}


@pytest.mark.parametrize(
    "source",
    ["f<{{ n }}, {{flag}}, {{ type }}>({{ scale }})", "  a {{- n -}} b\r\n{# note #}\n{{ n }}\n", "{{ n }}\n\n"],
)
def test_filling_in_names_gives_what_jinja_gives(source):
    through_jinja = Template("{% if false %}{% endif %}{{ '' }}" + source, VARIABLES, "call")
    assert Template(source, VARIABLES, "call").render(VARIABLES, "k") == through_jinja.render(VARIABLES, "k")


@pytest.mark.parametrize(("variables", "error"), [({}, "'n' is undefined"), ({"n": "x" * 2**19}, "passes the limit")])
def test_filling_in_names_keeps_its_errors(variables, error):
    with pytest.raises(KilnError, match=error):
        Template("{{ n }}", ["n"], "call").render(variables, "k")
