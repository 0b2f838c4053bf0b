"""The pure parts of pieces: their texts, their layout, when they pay, and how their results are merged."""

import random
import re
from collections import Counter

import pytest

from kernelkiln.compilers.nvcc.front_end_listing import users_of_writable_statics
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.compilers.nvcc.stub import UnknownStub, with_all_variables
from kernelkiln.model.task import Offer
from kernelkiln.sharing.pieces import layout
from kernelkiln.sharing.pieces.forecast import Survey, Whole, forecast, is_worth_a_survey
from kernelkiln.sharing.pieces.merging import NotDivisible, merged_ptx
from kernelkiln.sharing.pieces.messages import merged_messages
from kernelkiln.sharing.pieces.texts import Kernel, PieceTexts
from kernelkiln.sharing.reuse.host_code import without_device_code
from kernelkiln.sharing.reuse.texts import FIRST_LINE

KERNEL = "__attribute__((global)) void"


def random_kernels(chance):
    counts = [chance.choice([0, 1, 1, 3, 40]) for _ in range(chance.randint(1, 9))]
    kernels = [Kernel(body, 100 * body + n) for body, count in enumerate(counts) for n in range(count)]
    return chance.sample(kernels, len(kernels)) + [Kernel(body, None) for body, n in enumerate(counts) if not n]


@pytest.mark.parametrize("seed", range(40))
def test_each_kernel_lies_in_one_piece(seed):
    chance = random.Random(seed)
    kernels, most, edited = random_kernels(chance), chance.randint(1, 20), {chance.randrange(4)}
    names = {kernel: bin(chance.randrange(16)) for kernel in kernels}
    even, apart = (
        layout.balanced(kernels, most, names),
        layout.after_edit(kernels, edited, chance.random() * 9, 1, most),
    )
    for pieces in (even, apart):
        assert Counter(kernel for piece in pieces for kernel in piece) == Counter(kernels) and all(pieces)
    sizes = [len(layout.instances(piece)) for piece in even]
    assert len(even) <= most and max(sizes) - min(sizes) <= layout.RUN_KERNELS
    assert all(len({kernel.body in edited for kernel in piece}) == 1 for piece in apart)


def test_a_dear_template_is_spread_over_all_pieces():
    kernels = [Kernel(body, key) for body in (0, 1) for key in range(48)]
    assert [sum(kernel.body for kernel in piece) for piece in layout.balanced(kernels, 4, {})] == [12] * 4


def test_kernels_of_unlike_tiles_share_no_piece_where_that_costs_nothing():
    names = {Kernel(0, key): f"kernel<tile{32 if key < 25 else 64}, {key:06b}>" for key in range(39)}
    pieces = layout.balanced(list(names), 15, names)
    assert max(map(len, pieces)) == 3 and all(len({names[kernel][:13] for kernel in piece}) == 1 for piece in pieces)


def text_with(bodies, first_line):
    """Each word `wN` lies on line N of the file."""
    lines = [f"template <int> {KERNEL} library() {{", "w }"]
    for number, length in enumerate(bodies):
        lines += [f"template <int> {KERNEL} k{number}() {{ w", *["w;"] * length, "w } w"]
    numbered = [line.replace("w", f"w{number}") for number, line in enumerate(lines, first_line)]
    library, own = "\n".join(numbered[:2]), "\n".join(numbered[2:])
    return f'# 1 "a.cu"\n# {first_line} "/cub/a.cuh"\n{library}\n# {first_line + 2} "a.cu"\n{own}\n'


def words_with_lines(text):
    line = 0
    for written in text.splitlines():
        marker = re.match(r"# (\d+) ", written)
        yield from ((int(word), line) for word in re.findall(r"\bw(\d+)", written))
        line = int(marker[1]) if marker else line + 1


@pytest.mark.parametrize("seed", range(20))
def test_code_keeps_its_lines_in_a_piece(seed):
    chance, is_renumbered = random.Random(seed), seed % 2 == 0
    bodies = [chance.randint(0, 4) for _ in range(5)]
    texts = PieceTexts(text_with(bodies, FIRST_LINE if is_renumbered else 1), is_renumbered)
    kernels = [Kernel(body, key) for body in range(6) for key in (1, 2)]
    rest = texts.rest(chance.sample(kernels, 4), kernels)
    found = list(words_with_lines(texts.start() + rest.text))
    assert len(found) > 6 and all(rest.with_lines_of_whole(f"a.cu({line})") == f"a.cu({word})" for word, line in found)


def test_a_piece_does_not_depend_on_the_bodies_that_it_leaves_out():
    def piece(bodies):
        texts, kernels = (
            PieceTexts(re.sub(r"\bw\d+", "w", text_with(bodies, FIRST_LINE)), True),
            [Kernel(1, 1), Kernel(2, 2)],
        )
        return texts.start(), texts.rest(kernels[1:], kernels).text

    assert piece([1, 2]) == piece([7, 2]) != piece([1, 3])
    assert "library" in piece([1, 2])[0] and "k0" not in piece([1, 2])[0]


@pytest.mark.parametrize(
    "code", ["\n#pragma pack(1)\n", "extern int elsewhere;", "extern __attribute__((shared)) alignas(64) char s[];"]
)
def test_a_body_that_reaches_outside_itself_is_only_switched_off(code):
    assert code in PieceTexts(f'# 1 "a.cu"\n{KERNEL} k() {{ {code} }}\n', False).rest(()).text


@pytest.mark.parametrize(
    ("later", "stays"),
    [
        ("void launch(int* p) { k<<<1, 1>>>(p); } static int helper(int x) { return asked(x); }", False),
        ("struct Own { int own(); }; int value = asked(1);", False),
        ("namespace n { int asked(Op); }", True),
        ("struct Op { int x; };", True),
        ("struct Own { friend int asked(Own) { return 1; } };", True),
        ("int operator+(Op, Op);", True),
        ("using other::asked;", True),
    ],
)
def test_a_plain_kernels_body_stays_if_a_template_could_see_a_later_declaration(later, stays):
    before = "struct Op; void launch(int*); template <class T> auto ask(T x) -> decltype(asked(x));"
    texts = PieceTexts(f'# 1 "a.cu"\n{before}\n{KERNEL} k() {{ body; }}\n{later}\n', False)
    assert ("body;" in texts.rest(()).text) == stays


def test_shared_memory_stays_in_every_body_if_one_declares_it_with_c_linkage():
    def declarations(linkage):
        kernels = (f"{head} {KERNEL} k() {{ extern __attribute__((shared)) int s[]; }}\n" for head in ("", linkage))
        return PieceTexts('# 1 "a.cu"\n' + "".join(kernels), False).rest(()).text.count("int s[]")

    assert (declarations("static"), declarations('extern "C"')) == (0, 2)


CUTLASS_FILE, TINY_KERNELS = Survey(39, 6, 2), Survey(3, 25, 12)


@pytest.mark.parametrize(
    ("offer", "elapsed", "survey", "expected"),
    [
        (Offer(0, 16, 16, 14), 7, CUTLASS_FILE, (15, True)),
        (Offer(0, 2, 2, 1), 1, Survey(48, 0.3, 0.3), (2, False)),
        (Offer(0, 16, 16, 14), 27, TINY_KERNELS, None),
        (Offer(0, 2, 2, 1), 30, Survey(96, 1, 1), None),
        (Offer(0, 16, 16, 0, others_seconds=170, doubt=0.5), 340, Survey(72, 45, 40), None),
        (Offer(0, 16, 16, 0, others_seconds=250, doubt=2), 250, Survey(156, 45, 40), (3, False)),
        (Offer(0, 16, 16, 0, others_seconds=300, seconds_left=550), 45, Survey(400, 40, 30), (2, False)),
    ],
    ids=["idle cores", "early", "all is headers", "too late", "hidden", "outlasts the rest", "known to be long"],
)
def test_pieces_are_chosen_only_where_the_build_would_end_sooner(offer, elapsed, survey, expected):
    plan = forecast(offer, Whole(elapsed), survey)
    assert (plan and (plan.pieces, plan.race)) == expected


def test_full_cores_are_spared_a_survey():
    assert not any(
        is_worth_a_survey(Offer(0, 2, 2, 0, 5, 0.5, 0, 1), Whole(elapsed, 96), 10**6) for elapsed in range(1, 500)
    )
    assert is_worth_a_survey(Offer(0, 16, 16, 0, 100, 2, 0, 30), Whole(300), 10**7)


def module(*statements):
    return Module("\n".join([".version 9.0\n.target sm_90\n.address_size 64\n", *statements, ""]))


def entry(name, code="trap; // kernelkiln marks 0 1"):
    return f".visible .entry {name}()\n{{\n\t{code}\n}}"


def string(name, byte):
    return f".global .align 1 .b8 {name}[2] = {{{byte}}};"


def function(number, code):
    return f".func f()\n{{\n$L__BB{number}_1:\n\t{code}\n}}"


def test_each_variable_string_and_function_is_merged_into_one():
    state, uses = ".global .align 4 .u32 state;", "mov.u64 %rd1, $str; mov.u64 %rd2, $str$1;"
    first = module(state, string("$str", 65), string("$str$1", 66), function(0, "ret;"), entry("a", uses), entry("b"))
    second = module(state, string("$str", 66), string("$str$1", 67), entry("a"), entry("b", uses), function(2, "ret;"))
    merged = Module(text := merged_ptx(["a", "b"], [first, second]))
    contents = dict(re.findall(r"(\$str\S+)\[2\] = \{(\d+)", text))
    used = [[contents[name] for name in re.findall(r"\$str\$\d+", merged.text_of(kernel))] for kernel in "ab"]
    assert (merged.kernels, used, len(contents)) == (["a", "b"], [["65", "66"], ["66", "67"]], 3)
    assert (text.count(state), text.count("$L__BB"), "marks" in text) == (1, 1, False)
    assert text.index(".func f()\n;") < text.index(".entry")


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (function(0, "ret;"), function(0, "trap;"), "'f' is not inlined"),
        (".extern .shared .align 16 .b8 s[];", ".extern .shared .align 64 .b8 s[];", "'s' differs"),
        (entry("b"), entry("b"), "'b' is missing"),
    ],
)
def test_pieces_that_disagree_are_not_merged(first, second, reason):
    with pytest.raises(NotDivisible, match=reason):
        merged_ptx(["b"], [module(first), module(second)])


def test_stubs_may_differ_only_in_their_variables():
    def stub(handle, *names):
        entries = (f"__cudaRegisterEntry({handle}, k, {name}, (-1));" for name in names if name.startswith("k"))
        variables = (f"__cudaRegisterVariable({handle}, __shadow_var({n},::{n}), 0);" for n in names if n[0] == "v")
        return (
            f"static void __nv_cudaEntityRegisterCallback( void **{handle}) {{ {' '.join([*entries, *variables])} }}\n"
        )

    merged = with_all_variables(stub("__T1", "k"), [stub("__T7", "k", "v2"), stub("__T9", "k", "v1", "v2")])
    assert (
        re.findall(r"\b[kv]\d", merged) == ["v1", "v1", "v2", "v2"]
        and len(set(re.findall(r"__kernelkiln_\d", merged))) == 1
    )
    with pytest.raises(UnknownStub):
        with_all_variables(stub("__T1", "k"), [stub("__T1", "k", "k2")])


def test_a_warning_is_given_once_and_only_if_it_holds_for_the_whole():
    def warning(line, number=177, name="x"):
        context = "detected during" * (number == 68)
        return f'a.cu({line}): warning #{number}-D: variable "{name}" was ...\n  int {name}; {context}\n\n'

    advice = 'Remark: The warnings can be suppressed with "-diag-suppress <warning-number>"\n\n'
    survey, optimisers = warning(1) + advice + warning(2), "Warning: Cannot tell what pointer points to\n"
    pieces = [
        warning(1, 550) + advice + warning(2) + warning(5, 68),
        warning(2) + advice + warning(5, 68, "y") + optimisers,
    ]
    assert merged_messages(survey, pieces) == warning(2) + advice + warning(5, 68) + optimisers
    assert merged_messages(warning(1) + advice, [warning(1) + advice, ""]) == ""


def test_the_users_of_a_functions_static_are_followed_to_the_kernels():
    listing = """\
static  __device__  __var_used__ int _ZZ1fvE4held;
static  __device__  __var_used__ int _ZZ1gvE6unused;
static  __device__  __var_used__ const int _ZZ1fvE5table[2];
 __device__ int _Z1fv(void) {
return _ZZ1fvE4held + _ZZ1fvE5table[1]; }
__global__ __var_used__ void _Z1av(void) {
_Z1fv(); }
__global__ __var_used__ void _Z1bv(void) {
}
"""
    ((static, users),) = users_of_writable_statics(listing).items()
    assert static == "_ZZ1fvE4held" and "_Z1av" in users and "_Z1bv" not in users


def test_host_code_loses_the_bodies_of_kernels_but_no_string():
    def code(body):
        return f'# 7 "a.cu"\nvoid k() ;\n#if 0\n# 7\n{body}\n#endif\n# {7 + len(body)} "a.cu"\nint x;\n'

    assert without_device_code(code("{ }"), False) == without_device_code(code("{\n\n# 9\nf(); }"), False)
    assert without_device_code(code("{ }"), True).split("\n").index("int x;") == code("{ }").split("\n").index("int x;")
    shader = 'auto s = R"(\n#if 0\nx\n#endif\n)";\n'
    assert without_device_code(shader, True) == shader
