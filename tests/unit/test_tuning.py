"""Choosing the set, reading shapes, and the operator's keys."""

import csv
import io
import itertools
import random

import numpy
import pytest

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.frontends.manifest.family import read_family
from kernelkiln.frontends.manifest.options import Options
from kernelkiln.tuning import elements
from kernelkiln.tuning.choosing import slowdown, smallest_set
from kernelkiln.tuning.shapes import read_shapes

MANIFEST = """
params = ["const void* a", "float* d", "int m", "int n"]
call = "f"
[axes]
dtype = { fp16 = "__half", bf16 = "__nv_bfloat16" }
tile = [1, 2]
[operator]
tune = ["tile"]
[operator.tensors]
a = { shape = ["m", "n/2"], dtype = "dtype" }
d = { shape = ["m", "n"], written = true }
"""


def family_of(folder, manifest=MANIFEST):
    (folder / "k").mkdir(exist_ok=True)
    (folder / "k/kernel.toml").write_text(manifest)
    problems = Problems()
    family = read_family(folder / "k", folder, Options(), False, problems)
    problems.raise_any()
    return family


def shapes_in(folder, data):
    family = family_of(folder)
    (folder / "shapes").write_bytes(data)
    return read_shapes(folder / "shapes", "lib", family, family.operator, print)


@pytest.mark.parametrize("seed", range(60))
def test_the_kept_set_is_near_the_best_everywhere_and_no_smaller_one_is(seed):
    chance = random.Random(seed)
    names, tolerance = "abcdefgh", chance.choice([0, 0.03, 0.1])
    times = [
        {name: chance.uniform(1, 1.4) for name in chance.sample(names, chance.randint(1, 8))}
        for _ in range(chance.randint(1, 14))
    ]

    def suffices(kept):
        return all(any(t.get(name, 9) <= min(t.values()) * (1 + tolerance) for name in kept) for t in times)

    kept = smallest_set(times, tolerance)
    assert suffices(kept)
    assert not any(map(suffices, itertools.combinations(names, len(kept) - 1)))
    assert 1 <= slowdown(times, kept) <= 1 + tolerance + 1e-9
    assert smallest_set(times[::-1], tolerance) == kept


@pytest.mark.parametrize(
    "data",
    [
        b"dtype=fp16 m=1 n=8\n# more\n\ndtype=fp16, m = 32, n=16  # wide\ndtype=fp16 m=1 n=8",
        b"\xef\xbb\xbfDtype,M,N\r\nFP16,1,8\r\nfp16, 32,16\r\n,,\r\n",
        "dtype\tm\tn\nfp16\t1\t8\nfp16\t32\t16\n".encode("utf-16"),
        b'sep=;\r\ndtype;m;n\r\n"fp16\n";1.0;8.00\r\nfp16;3.2E+01;16\r\n',
        b"dtype,m,n,remarks\nfp16,1,8,decode, as in layer #3\nfp16,32,16,k=4\n",
        b'Remark (a=b),dtype,m,n\nlayer #3,fp16,1,8\n"two\n# lines, ""5\x27"" wide",fp16,32,16\n',
        b'dtype,m,n # sizes\nfp16,1,8 # 5" wide, at least\n# a "quote\n"fp16" ,32,16,# x\n',
        b'"dtype";"m";"n"\n"fp16";1;8\n"fp16";32;16\n',
        b'{"format":1,"library":"lib","instance":"k_fp16_1"}\n'
        b'{"format":1,"library":"lib","instance":"k_fp16_1","family":"k","shape":" dtype=fp16 m=1 n=8"}\n'
        b'{"format":1,"library":"lib","instance":"k_fp16_1","family":"k","shape":" dtype=fp16 m=32 n=16"}\n',
    ],
)
def test_shapes_are_read_as_people_save_them(tmp_path, data):
    assert shapes_in(tmp_path, data) == [{"dtype": "fp16", "m": 1, "n": 8}, {"dtype": "fp16", "m": 32, "n": 16}]


@pytest.mark.parametrize("seed", range(40))
def test_remarks_never_change_the_shapes_and_get_a_note(tmp_path, capsys, seed):
    chance = random.Random(seed)
    heading = chance.sample(["dtype", "m", "n", "Why, or where"], 4)
    shapes = [{"dtype": "bf16", "m": m, "n": 2 * chance.randint(1, 99)} for m in range(1, 6)]
    text = io.StringIO()
    writer = csv.DictWriter(text, heading, delimiter=chance.choice(",;\t"), quoting=chance.choice([0, 1]))
    writer.writeheader()
    for shape in shapes:
        writer.writerow(shape | {"Why, or where": "w" + "".join(chance.choices('a1 ,;#="\n\t', k=8))})
    assert shapes_in(tmp_path, text.getvalue().encode()) == shapes
    assert "'Why, or where', so that is taken for a remark" in capsys.readouterr().out


def test_an_axis_that_a_shape_leaves_open_stands_for_all_its_values(tmp_path):
    assert [shape["dtype"] for shape in shapes_in(tmp_path, b"m=1 n=2")] == ["fp16", "bf16"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"m=1", "shapes:1: n is missing"),
        (b"m=1 n=-2", "n is '-2'"),
        (b"m,n\n1,2\n1,4.000", "shapes:3: n is '4.000'"),
        (b"m=1 n=2.5", "n is '2.5'"),
        (b"m=1 n=inf", "n is 'inf'"),
        (b"m=1 n=99999999999", "fits into int"),
        (b"m=1 n=2 tile=1", "has no 'tile'"),
        (b"m=1 n=2 dtype=fp8", "there are fp16, bf16"),
        (b'm,n\n1,2\n"3,4\n5,6\n', "shapes:3: a quote opens"),
        (b'm,n\n"1,2\n' + b"1000,2\n" * 30000, "shapes:2: a quote opens"),
        (b'm,n,why\n1,2,"one\n3,4,x\n5,6,"three\n', "shapes:2: a quote opens"),
        (b'm,n,why\n1,2,"open', "shapes:2: a quote opens"),
        (b"m,n,dtyp\n1,2,fp16", "call it 'dtype'"),
        (b"m,n,M\n1,2,3", "two columns are called m"),
        (b"1,2\n3,4", "the heading names none of dtype, m, n"),
        (b"m,n\n1,024,8", "more cells than the heading"),
        (b"m,n,why\n1,024,8,wide", "more cells than the heading"),
        (b"m=1 n", "not of the form"),
        ("".join(f"m={m} n=2\n" for m in range(1, 1100)).encode(), "more than 2000 shapes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_shape_is_named(tmp_path, data, message):
    with pytest.raises(KilnError, match=message):
        shapes_in(tmp_path, data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"n/2"', '"n*m"', "is no length"),
        ('"n/2"', '"q"', "'q' is no integer parameter or axis"),
        ('tune = ["tile"]', 'tune = ["dtype"]', "follows from the tensors"),
        ('tune = ["tile"]', "defaults = { tile = 3 }", "it has 1, 2"),
        ('dtype = "dtype"', 'dtype = "tile"', "must be another type"),
        ('dtype = "dtype"', "strides = [1]", "one stride for each length"),
        ('dtype = "dtype"', "written = true", "points to const"),
        ("\na = ", "\nb = ", "describe the parameter 'a' too"),
        ("written = true", "written = true, read = true, zeroed = true", "rule each other out"),
        ('dtype = "dtype"', "zeroed = true", "need written = true"),
        ('tune = ["tile"]', "max-error = nan", "give a share"),
        ("written = true", "writen = true", "writen"),
    ],
)
def test_a_mistake_in_an_operator_is_named(tmp_path, old, new, message):
    with pytest.raises(KilnError, match=message):
        family_of(tmp_path, MANIFEST.replace(old, new))


@pytest.mark.parametrize(
    ("element", "codes"),
    [((4, 16), [0x3F80, 0xBF00, 0x43E0]), ((10, 8), [0x38, 0xB0, 0x7E]), ((12, 8), [0x3C, 0xB8, 0x5F])],
)
def test_types_that_numpy_lacks_have_their_published_bits(element, codes):
    values = numpy.array([1, -0.5, 448])
    assert elements.encode(values, element).tolist() == codes
    assert elements.decode(elements.encode(values, element), element).tolist() == values.tolist()


@pytest.mark.parametrize("element", [(4, 16), (10, 8), (12, 8), (2, 16), (0, 32)])
def test_elements_are_stored_row_by_row_however_they_are_given(element):
    turned, repeated = numpy.arange(6).reshape(3, 2).T, numpy.broadcast_to(numpy.arange(3), (2, 3))
    for given in (turned, repeated, turned[:, ::-1]):
        memory = elements.encode(given, element).tobytes(order="A")
        stored = numpy.frombuffer(memory, elements.storage_type(element))
        assert elements.decode(stored, element).tolist() == list(given.flat)


def test_a_result_that_is_not_a_number_is_never_near():
    assert elements.error_share(numpy.array([1, numpy.nan]), numpy.array([1.0, 2.0])) > 1e30
    assert elements.error_share(numpy.array([1, -numpy.inf]), numpy.array([2, -numpy.inf])) == 0.5
