import json
import random

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.frontends.usage import parse_usage, read_used_kernels
from kernelkiln.model.lazy import WHOLE_FILE, DevicePass, Laziness, LazyFile
from kernelkiln.sharing.lazy import records
from kernelkiln.sharing.lazy.deferral import pass_for
from kernelkiln.sharing.lazy.device_state import users_of_folded_variables, why_not_alone
from kernelkiln.sharing.lazy.guards import switched_on, with_guards, without_guards

START = '# 0 "a.cu"\n# 1 "/cuda/cuda_runtime.h" 1\nint x;\n# 0 "<command-line>" 2\n# 1 "a.cu"\n'
G = "__attribute__((global))"
# Each with the number of kernels' bodies in it.
PIECES = {
    f"{G} void k() {{ BODY }}": 1,
    f"template <class T> static {G} void __attribute__((launch_bounds(N{{}}))) k(T t = T{{}}) noexcept {{ BODY }}": 1,
    f"template <class T> {G} enable_if_t<is<T>{{}}> k(T) {{ BODY }}": 1,
    f"template <> {G} void k<S{{1}}, 2>() {{ BODY }};": 1,
    f"template <class T> {G} void k(T t) requires requires {{ t + 1; }} {{ BODY }}": 1,
    f"namespace n {{ {G} auto k() -> void <% BODY %> }}": 1,
    f'{G} void k()\n# 7 "a}}.cu"\n{{ BODY }}\n#pragma pack()\n': 1,
    f"{G} void declared(); void host() {{ }}": 0,
    f'const char* text = "{G} void k() {{ }}";': 0,
    f'auto raw = R"x(\n{G} void k() {{ }}\n)x";': 0,
    f"char quote = '\"'; int many = 1'000; {G} void k() {{ BODY }}": 1,
}
BODIES = ["f();", "if (a) { b('}'); }", 'puts("}");', 'auto s = R"(\n}\n)";', "\n#pragma unroll\nfor (;;) {}"]


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_bodies_get_switches_and_lose_them_again(seed):
    chance = random.Random(seed)
    chosen = chance.choices(list(PIECES), k=6)
    code = chance.choice([" ", "\n"]).join(
        piece.replace("BODY", f"first; {chance.choice(BODIES)} last;") for piece in chosen
    )
    guarded, bodies = with_guards(START + code), sum(map(PIECES.get, chosen))
    assert guarded.count("if constexpr") == guarded.count(")) { first;") == guarded.count("last; } else {") == bodies
    assert without_guards(guarded).endswith(f'\n# 0 "<command-line>"\n# 1 "a.cu"\n{code}')
    assert "return key == 3ll || key == 7ll;" in switched_on(guarded, [7, 3])


@pytest.mark.parametrize(
    ("code", "is_guarded"),
    [
        ("__attribute__((managed)) int m;", False),
        ('auto s = "__attribute__((managed))";', True),
        ("template <class T> static __attribute__((device)) array<T, 3> v = {};", False),
        ("template <int N>\n__attribute__((constant)) const float v[N];", False),
        ("template <class T> __attribute__((device)) constexpr T v = 1;", True),
        ("template <class T> __attribute__((device)) __attribute__((always_inline)) pair<T, T> f(T = 1) {}", True),
        ("struct S { template <class T> __attribute__((device)) S& operator=(T); };", True),
    ],
)
def test_variables_that_need_a_whole_compile_leave_a_text_as_it_is(code, is_guarded):
    assert ("if constexpr" in with_guards(f"{START}{G} void k() {{}}\n{code}")) == is_guarded


@pytest.mark.parametrize("seed", range(10))
def test_texts_that_share_headers_share_chunks(seed):
    chance = random.Random(seed)
    headers = [
        f'\n# 1 "h{n}.h" 1\n{chance.randbytes(chance.choice([50, 2000])).hex()}\n# 1 "unit.cu" 2' for n in range(600)
    ]
    texts = [
        "".join([f'# 1 "{name}"', *headers[skipped:], f"\nint {name};\n"]).encode()
        for name, skipped in (("a", 0), ("b", 9))
    ]
    first, second = map(records.chunks_of, texts)
    assert [b"".join(first), b"".join(second)] == texts
    assert sum(map(len, set(second) - set(first))) < len(texts[1]) / 5


def lazy_file(*targets, kernels=()):
    passes = [DevicePass(each.split(), [["cicc"]], [], dict.fromkeys(kernels, 1)) for each in targets]
    return LazyFile("a.cu", "id", Laziness("13.0.88", "13.0.88"), passes)


@pytest.mark.parametrize("seed", range(20))
def test_records_are_found_among_other_bytes_and_damage_is_named(seed):
    chance, chunk = random.Random(seed), records.chunk_record(b"text" * seed)
    file = lazy_file("sm_90")
    file = file._replace(passes=[file.passes[0]._replace(chunks=[chunk.key.hex()] * 2)])
    parts = [chance.randbytes(seed), records.MAGIC + b"\xff" * 24, records.file_record(file).encode(), chunk.encode()]
    chance.shuffle(parts)
    (payload,) = records.payloads_of(records.records_in(b"".join(parts) + records.MAGIC))
    assert payload.file == file and payload.text_of(file.passes[0]) == "text" * seed * 2
    with pytest.raises(KilnError, match="damaged"):
        payload._replace(chunks={chunk.key.hex(): chunk._replace(data=chunk.data[:-2])}).text_of(file.passes[0])


def test_a_gpu_gets_the_pass_that_the_driver_would_take():
    file = lazy_file("sm_80 sm_86", "sm_90 compute_90", "sm_90a", "sm_100f")
    assert [pass_for(gpu, file) for gpu in (75, 80, 89, 90, 103, 120)] == [None, 0, 0, 2, 3, 1]


@pytest.mark.parametrize(("cuda", "on_orin"), [("12.9.86", None), ("13.2.51", 0)])
def test_a_jetson_gets_the_pass_that_its_toolkit_allows(cuda, on_orin):
    file = lazy_file("sm_80", "sm_101")._replace(laziness=Laziness(cuda, cuda))
    assert [pass_for(gpu, file) for gpu in (87, 110)] == [on_orin, 1]


PTX = """.version 9.0
.extern .func vprintf
(
)
;
.global .align 1 .b8 $str$1[2] = {104};
.global .align 4 .u32 state;
.global .align 4 .u32 __const_own;
.const .align 4 .b8 table[16];
.extern .shared .align 16 .b8 dynamic[];
.func helper()
{
	HELPER
}
.visible .entry other()
{
	trap; // kernelkiln left out 5
}
.visible .entry k()
{
	BODY
}
"""
CALL = "call.uni (retval0), \n\thelper, \n\t(\n\t);"


@pytest.mark.parametrize(
    ("body", "helper", "expected"),
    [
        (f"mov.u64 %rd1, $str$1;\n\tmov.u32 %r1, dynamic;\n\t{CALL}\n\tcall.uni \n\tvprintf, ();", "ret;", ""),
        ("ld.const.u32 %r1, [table+4];", "", "uses the variable table"),
        (CALL, "st.global.u32 [state], %r1;", "uses the variable state"),
        (f"{CALL}\n\tmov.u64 %rd1, helper;", "", "takes the address of helper"),
        ("prototype_0 : .callprototype ()_ ();", "", "calls a function through a pointer"),
        (CALL, "{ .global .u32 own; atom.global.inc.u32 %r1, [own], 9; }", "declares a variable"),
        ("ld.global.u32 %r1, [__const_own];", "", "uses the variable __const_own"),
        ("mov.u64 %rd1, other;", "", "takes the address of"),
        ("trap; // kernelkiln left out 6", "", "is missing when it is compiled separately"),
    ],
)
def test_a_kernel_stands_alone_only_if_it_uses_no_address(body, helper, expected):
    reason = why_not_alone("k", Module(PTX.replace("BODY", body).replace("HELPER", helper)), "int __const_own;")
    assert reason.startswith(expected) and bool(reason) == bool(expected)


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("int _ZZ1fvE1a[4];", "_ZZ1fvE1a"),
        ("int _ZZ1fvE1a __attribute__((__aligned__(16)));", "_ZZ1fvE1a"),
        ("const char *_ZZ1fvE1p = 0;", "_ZZ1fvE1p"),
        ("struct _ZZ1fvE1S _ZZ1fvE1s;", "_ZZ1fvE1s"),
        ("int (*_ZZ1fvE1g)(int);", "_ZZ1fvE1g"),
        ("const int _ZZ1fvE1c = 3;", ""),
        ("char *const _ZZ1fvE1q;", ""),
    ],
)
def test_a_writable_static_that_the_ptx_lacks_was_folded(declaration, expected):
    listing = f"""\
static  __device__  __var_used__ {declaration}
___device__(static  __no_sc__) int *_Z1fv(void);
___device__(static  __no_sc__) int *_Z1fv(void){{
return _ZZ1fvE1a + _ZZ1fvE1p + _ZZ1fvE1s + _ZZ1fvE1g + _ZZ1fvE1c + _ZZ1fvE1q;
}}
__global__ __launch_bounds__(128) __var_used__ void k(
int *o){{ *o = _Z1fv(); }}
__global__ __launch_bounds__(128) __var_used__ void other(void){{ }}
"""
    users = users_of_folded_variables(listing, Module(PTX))
    assert users.get("k", "") == expected and "other" not in users


def test_one_log_serves_manifests_and_lazy_files(tmp_path):
    def unnamed(digits):
        return f"_ZN39_GLOBAL__N__{digits}_7_unit_cu_{digits}1kEv"

    lines = [
        {"format": 1, "library": "tiny", "instance": "fill_1"},
        {"format": 1, "file": "a.cu", "kernel": unnamed("0123abcd")},
        {"format": 1, "file": "a.cu", "variable": "counter"},
        {"format": 1, "file": "b.cu", "kernel": "other"},
    ]
    text, notes = "".join(f"{json.dumps(line)}\r\n" for line in lines), []
    (tmp_path / "log").write_text(text, "utf-16")
    used = read_used_kernels(tmp_path / "log", notes.append)
    assert used.of(lazy_file("sm_90", kernels=[unnamed("99998888"), "other"])) == {WHOLE_FILE, unnamed("99998888")}
    assert parse_usage(text, "tiny", "log") == {"fill_1"} and not notes
