"""The check on the members' own text. Each hazard names the check that must refuse it."""

import random

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.sharing.cuttable import flag_against_cutting
from kernelkiln.sharing.fusing import check
from kernelkiln.sharing.fusing.alignment import has_one_alignment
from kernelkiln.sharing.fusing.declarations import Form, read_declarations
from kernelkiln.sharing.fusing.shared_text import Role, SharedText
from kernelkiln.sharing.fusing.tokens import read_tokens
from kernelkiln.sharing.preprocess import is_inert

DEVICE = "__attribute__((device))"
SHARED = "extern __attribute__((shared))"
LIBRARY = (
    "namespace std { template <class T> struct hash; template <class T> void sort(T a) { swap(a, a); visit(a); }"
    " template <class T> int key(T t) { return hash<T>()(t); } }"
)
B = "int b() { return 2; }"


def verdict(header, *bodies):
    shared = SharedText(f'# 1 "library"\n{LIBRARY}\n# 1 "own.h"\n{header}\n')
    return check.judge([check.read_members([f"m{n}" for n in range(len(bodies))], shared, bodies)])


def users(expression):
    return f"int one() {{ return {expression}; }}", f"int two() {{ return {expression}; }}"


GLOBAL = "__attribute__((global))"
RUN = "template <int N> void run() {}"
HAZARDS = [
    ("seen_by_neighbour", "", "static int pick(double) {}", "int b() { return pick(1); }"),
    ("seen_by_neighbour", "", "enum { width = 3 };", "int b() { return width; }"),
    ("seen_by_neighbour", "", "int a() {} typedef int T;", "int b() {} typedef int T;"),
    ("seen_by_neighbour", "", 'namespace mine { extern "C" int f() {} }', "int b() { return f(); }"),
    ("seen_by_neighbour", "", "namespace { int f() { return 1; } }", "namespace { int f() { return 2; } }"),
    ("seen_by_neighbour", "int one();", "int one() { return 1; }", "int b() { return one(); }"),
    ("seen_by_neighbour", "template <class> int f();", "template <> int f<int>() {}", "int b() { f<int>(); }"),
    ("seen_by_neighbour", "template <int> void f();", "template <int> void f() {}", "template void f<1>();"),
    ("seen_by_neighbour", f"{RUN} extern template void run<1>();", "template void run<1>();", "void b() { run<1>(); }"),
    ("seen_by_neighbour", RUN, "extern template void run<1>();", "template void run<1>();"),
    (
        "seen_by_neighbour",
        RUN,
        "extern template void run<1>();",
        "extern template void run<2>(); template void run<1>();",
    ),
    ("seen_by_neighbour", RUN, "extern template void run<1>();", "void b() { run<1>(); }"),
    ("seen_by_neighbour", "namespace d {}", "namespace n { namespace d {} }", "namespace n { int b() { d::f(); } }"),
    ("seen_by_neighbour", "namespace m {}", "namespace n::d {} namespace m::d {}", "namespace n::d {}"),
    ("seen_by_neighbour", "", "enum { small = N < 4, wide = N > 4 };", "int b() { return wide; }"),
    ("own_module_id", "namespace { int key; } auto n = __PRETTY_FUNCTION__;", *users("1")),
    ("own_module_id", "namespace { constexpr int key = 0; } auto n = __PRETTY_FUNCTION__;", *users("id<&::key>()")),
    ("different_opening", "namespace n {}", "using namespace n;", B),
    ("different_opening", "struct T {}; namespace o { void visit(T); }", "using o::visit;", B),
    ("different_opening", "", "typedef int T;", "typedef long T;"),
    *(
        ("seen_by_headers", header, first, B)
        for header, first in [
            ("namespace n {}", "int a() {} using namespace n;"),
            ("namespace n {}", "namespace { using namespace n; }"),
            ("struct T {};", "int operator+(T, T) {}"),
            ("struct T {};", "template <> struct std::hash<T> {};"),
            ("template <class> struct K {};", "struct Own {}; template <> struct K<Own> {};"),
            ("struct T {};", "void swap(T& x, T& y) {}"),
            ("struct T {};", "int* begin(T&) {}"),
            ("int one(); inline int via() { return one(); }", "int one() { return 1; }"),
            ("int one(); auto via = &one;", "int one() { return 1; }"),
            ("int one(); inline int via() { return (one)(); }", "int one() { return 1; }"),
            ("F one; inline auto via() { return &one; }", "int one() { return 1; }"),
            ("int (one)(); inline auto via() { return &one; }", "int one() { return 1; }"),
            ("template <class A, class T> void save(A a, T t) { a & one(t); }", "int one(Tag) { return 1; }"),
            ('int one() __asm__("two");', "int one() { return 1; }"),
            ("struct S { virtual int f(); };", "int S::f() { return 1; }"),
            ("extern const int n;", "const int n = 1;"),
            ("typedef struct Opaque* Handle;", "struct Opaque { int n; };"),
            ("template <int> int f(); int g() { return f<1>(); }", "template <> int f<1>() {}"),
            ("template <int> struct S { void f(); }; extern template struct S<1>;", "template void S<1>::f();"),
            ("template <int> inline void f() {}", "extern template void f<1>();"),
        ]
    ),
    *(
        ("counting_friend", f'# 1 "c++/f.h"\ntemplate <int> struct F {{ {announced} }}; {defined}', *users("1"))
        for announced, defined in [
            ("friend constexpr int flag(F);", "template <class> struct W { friend constexpr int flag(F<1>) {} };"),
            ("friend auto flag(F);", f"template <int N> struct W : F<N> {{ {DEVICE} friend auto flag(F<N>) {{}} }};"),
            (
                "template <class T> friend constexpr int flag(F, T);",
                "template <int N> struct W { template <class T> friend constexpr int flag(F<N>, T) {} };",
            ),
            ("friend constexpr int flag(F);", "template <int N> struct W { friend constexpr If<g(N)> flag(F<N>) {} };"),
            ("public: friend auto operator+(F);", "template <int N> struct W { friend auto operator +(F<N>) {} };"),
            ("", "constexpr int flag(W<1>*); template <int N> struct W { constexpr friend int flag(W*) {} };"),
        ]
    ),
    *(
        ("forced_definition", header, *users("1"))
        for header in [
            f"{RUN} template void run<1>();",
            "template <int> struct S {};\ntemplate\nstruct S<1>;",
            "__attribute__((noinline, used)) inline void f() {}",
            "[[gnu::used]] static int n;",
            "[[using gnu: used]] static int n;",
        ]
    ),
    *(
        ("own_module_id", f'namespace {{ const char* s = "}}"; {code} }}', *users("1"))
        for code in [
            "struct T {};",
            "enum class E : int {};",
            "auto f = [] {};",
            "auto f() { return __PRETTY_FUNCTION__; }",
        ]
    ),
    *(
        ("lasting_directive", f"\n#pragma {pragma}\n", *users("1"))
        for pragma in ['GCC diagnostic error "-Wunused-function"', "nv_diag_error 177", "redefine_extname one two"]
    ),
    *(
        ("unknown_code", "", first, B)
        for first in [
            "int pick(int);",
            "struct Opaque;",
            "extern const int n;",
            "extern template struct S<1>;",
            "inline namespace m {}",
            'namespace __attribute__((visibility("hidden"))) m {}',
            "static union { int x; };",
            'asm(".section x");',
            'void f() { asm(".section x"); }',
            "T (pick)(int) {}",
            "static const lib::Init init(kind, &function);",
            "struct Own { Own(); } own;",
            "struct Own { friend int pick(int) { return 1; } };",
            "static int n;",
            "const int id = add(1);",
            "const int one = 1, two = 2;",
            "constexpr bool small = WARPS < 4, wide = WARPS > 4;",
            "static const struct Tuned { int n; } limits = {64};",
            "int f() noexcept, g(); int f() noexcept {}",
            "int f(struct Context* c) {}",
            "using Mine = Tag<int, class Unknown>;",
            "int gr\\U000000f6sse() {}",
            f"template <> {DEVICE} int activate<1>(int x) {{}}",
            "namespace mine { Registrar r; }",
            "__attribute__((constructor)) static void hello() {}",
            'void f() { static int n __attribute__((used, section("list"))); }',
            'void f() { int g() __attribute__((visibility("hidden"))); }',
            "void f() { extern char buffer[]; }",
            'template struct __attribute__((visibility("default"))) S<1>;',
            f"template {GLOBAL} __attribute__((launch_bounds(1))) void k<1>();",
        ]
    ),
    *(
        ("lasting_pragma", "", "".join(f"#pragma {pragma}\n" for pragma in pragmas), B)
        for pragmas in [
            ["pack(1)"],
            ["STDC FP_CONTRACT OFF"],
            ["GCC diagnostic push"],
            ['GCC diagnostic ignored "-Wnarrowing"'],
            ["GCC diagnostic push", "nv_diag_suppress 177", "GCC diagnostic pop"],
        ]
    ),
]
HARMLESS = [
    *(
        (header, *users("1"))
        for header in [
            "struct S { friend constexpr int hidden(alias) { return 1; } }; auto n = hidden(S());",
            "struct A { friend constexpr void unpack(A) = delete; }; struct B { friend constexpr void unpack(B) {} };",
            "struct A { friend constexpr bool operator<(A x, A y); }; constexpr bool operator<(A x, A y) {}"
            " struct B { friend constexpr bool operator<(B, B) {} };",
            "constexpr Symbol swap(static_cast<int>(3)); struct B { friend constexpr void swap(B&) {} };",
            f"{RUN} extern template void run<1>(); template <class T> void f(T t) {{ t.template g<1>(); }} int used;",
            "namespace { using L = Layout<1>; template <class T> int f(T* p) { return p[0]; } }",
            "namespace { constexpr int most = 1; } int f(int& most) { return __PRETTY_FUNCTION__[most > 1]; }",
            '\n#pragma GCC diagnostic error "-Wmissing-field-initializers"\n',
        ]
    ),
    ("static int n; inline int next() { return ++n; }", *users("next() + (long)&n")),
    ("template <int N> void run(P&);", "template <> void run<1>(P& p) {}", "template <> void run<2>(P& p) {}"),
    (f"{RUN} void g() {{ run<3>(); }}", "template void run<1>();", "void b() { run<2>(); }"),
    ("template <int> struct S { void f(); };", "template struct S<1>;", "template void S<2>::f();"),
    (f"{RUN} extern template void run<1>();", "template void run<1>();", "template void run<2>();"),
    (f"{RUN} template <int N> void all() {{ run<N>(); }}", *(f"extern template void run<{n}>();" for n in (1, 2))),
    ("namespace n {}", *(f"using namespace n; using T = int; {code}" for code in users("1"))),
    ("struct Tensor { Tensor(); }; auto t = Tensor();", *(f"using at::Tensor; {code}" for code in users("1"))),
    ("", "namespace one { using namespace n; struct Mask {}; }", "namespace two { struct Mask {}; }"),
    ("", "namespace one { struct M { M(); }; M::M() : n{1} {} int operator+(M, M) {} }", B),
    ("", *(f"namespace lib::inner {{ {code} }}" for code in users("lib::x"))),
    (
        'namespace n { extern "C" std::vector<int> one(int, char = 1) noexcept; }',
        "std::vector<int> one(int, char) {}",
        B,
    ),
    ("inline float g(float one) { auto x = one; return s.one(one * 2); }", "int one(); int one() { return 1; }", B),
    ("", f"const int k = WARP * 4; static const char text[] = {{1, 2}}; {DEVICE} Own own;", B),
    ("", "template <class T, template <class> class U> void own() { struct Local* p; }", B),
    ("", "constexpr auto shape = make<1>(2); static_assert(1); struct Pair { int x; }; enum class E { x };", B),
    ("", *(f'{GLOBAL} void {name}() {{ {SHARED} char s[]; asm("exit;"); }}' for name in ("one", "two"))),
    ("", "void one() {\n#pragma unroll 4\nfor (;;) {} }", "#pragma GCC diagnostic push\n#pragma GCC diagnostic pop\n"),
]
CHECK_LISTS = ("HEADER_CHECKS", "ALONE_CHECKS", "PAIR_CHECKS")


@pytest.mark.parametrize(("name", "header", "first", "second"), HAZARDS)
def test_a_hazard_is_refused_by_its_check(monkeypatch, name, header, first, second):
    assert verdict(header, first, second).parts == verdict(header, second, first).parts == [[0], [1]]
    for checks in CHECK_LISTS:
        monkeypatch.setattr(check, checks, [each for each in getattr(check, checks) if each.__name__ == name])
    assert verdict(header, first, second)


def test_every_check_has_a_hazard():
    names = {each.__name__ for checks in CHECK_LISTS for each in getattr(check, checks)}
    assert names == {hazard[0] for hazard in HAZARDS}


@pytest.mark.parametrize(("header", "first", "second"), HARMLESS)
def test_harmless_members_fuse(header, first, second):
    assert verdict(header, first, second) is None


def test_only_those_that_clash_are_parted():
    refusal = verdict("", "constexpr int n = 1;", B, "int c() { return n; }", "int d() {}")
    assert refusal == ([[0, 1, 3], [2]], "m2 could see 'n' of m0")


@pytest.mark.parametrize(
    ("text", "role"),
    [
        ("namespace n { template <class T> const T* f(T = g(1)) noexcept; }", Role.PROTOTYPE),
        ('__attribute__((visibility("default"))) void\n# 3 "a.h"\n f();', Role.PROTOTYPE),
        ("template <> void n::f<a<1>>(int) {}", Role.DEFINITION),
        *(
            (f"void g() {{ {code} }}", Role.POSSIBLE_USE)
            for code in [
                *("f(x);", "return f();", "if (x) f(x);", "y = x * f(x);", "o << f(x);", "else f<1>(x);"),
                *("h(x, f(x));", "l: f(x);", "n::f(x);", "(f)(x);", "extern F f;", "x * f(x);"),
            ]
        ),
        *(
            (f"void g() {{ {code} }}", Role.OTHER_MEANING)
            for code in ("x.f();", "int f = 1;", "int e, f;", "h(f, 1);", "return f;")
        ),
    ],
)
def test_what_a_name_is_in_the_shared_text(text, role):
    assert SharedText(f'{text} int off, f2;\n# 1 "f(.h"\n').roles("f", "T") == {role}


@pytest.mark.parametrize(
    ("attributes", "is_one"),
    [
        (["", ""], True),
        (["", "__attribute__((aligned(8)))"], True),
        (["alignas(128)", "__attribute__((__aligned__((128u))))"], True),
        (["", "__attribute__((aligned(1024)))"], False),
        (["__attribute__((aligned(alignof(T))))"], False),
        (["alignas(16 * N)"], False),
    ],
)
def test_dynamic_shared_memory_has_one_alignment_only_if_all_spell_it_out(attributes, is_one):
    texts = [SharedText(f"void k() {{ {SHARED} {attribute} char s[]; s[0] = 1; }}") for attribute in attributes]
    assert has_one_alignment("s", texts) == is_one


@pytest.mark.parametrize(
    ("words", "against"),
    [
        (
            "-g -lineinfo -O3 -Xcompiler=-fPIC,-fcf-protection=full,-fstack-protector-strong,-fstack-clash-protection",
            "",
        ),
        ("-forward-unknown-to-host-compiler -Wall -fno-plt -march=nocona -isystem x -Xcompiler -Wp\\,-D_X=2", ""),
        (
            "-Werror cross-execution-space-call,reorder -Xcompiler=-Werror=format-security -Xcudafe --diag_suppress=1",
            "",
        ),
        *((flag, flag) for flag in ("-Werror=all-warnings", "-diag-error=177", "-Xcudafe=--promote_warnings")),
        *((f"-Xcompiler={flag}", flag) for flag in ("-Werror", "-Werror=unused-function")),
        *((flag, flag) for flag in ("-G", "-dlto", "-rdc=true", "-gencode=arch=compute_90,code=lto_90")),
        *((f"-Xcompiler={flag}", flag) for flag in ("-flto=auto", "-fsanitize=address", "--coverage", "-fnew-thing")),
    ],
)
def test_only_known_flags_are_cut_under(words, against):
    parsed = flags.parse(words.split())
    assert flag_against_cutting(parsed, flags.passed_to_host(parsed)) == against


DECLARATIONS = [
    ("const std::map<int, std::pair<A, B>> @ = {{1, {}}};", Form.CONSTANT),
    ("constexpr auto @ = [](int x) { return x; };", Form.CONSTANT),
    ('const char* @ = R"x(}")x";', Form.CONSTANT),
    ("[[nodiscard]] auto @(int a = (1 > 2)) noexcept(true) -> decltype(a) { return '}'; }", Form.FUNCTION),
    ("template <class T, enable_if_t<is_x<T>{}, int> = 0> void @(T) {}", Form.FUNCTION),
    ("@::@(int x) : a{x}, b(1'000) {}", Form.FUNCTION),
    ("struct Q* @(void) <% return 0; %>", Form.FUNCTION),
    ("at::Tensor @(at::Tensor, const at::Tensor& x);", Form.PROTOTYPE),
    ("template __attribute__((global)) void @<1, T>(T*);", Form.INSTANTIATION),
    ("struct __attribute__((aligned(8))) @ final : Base<1, 2> { int f() { return 0; } };", Form.TYPE),
    ("extern template int @<1>(int);", Form.EXTERN_TEMPLATE),
    ("typedef int* @;", Form.ALIAS),
    ("enum class @ : int { x };", Form.TYPE),
    ("template <class T> using @ = decltype(T{});", Form.ALIAS),
]


@pytest.mark.parametrize("seed", range(30))
def test_any_sequence_of_declarations_is_read_back(seed):
    chance = random.Random(seed)
    chosen = chance.choices(DECLARATIONS, k=12)
    gaps = [" ", "\n", '\n# 7 "a {.h" 3\n', ";"]
    text = "".join(code.replace("@", f"name{n}") + chance.choice(gaps) for n, (code, _) in enumerate(chosen))
    found = read_declarations(read_tokens(f'namespace a::b {{ extern "C++" {{ namespace {{ {text} }} }} }}'))
    expected = [([f"name{n}"], form, ("a", "b", "")) for n, (_, form) in enumerate(chosen)]
    assert [(declaration.names, declaration.form, declaration.namespace) for declaration in found][3:] == expected


@pytest.mark.parametrize("seed", range(200))
def test_any_text_gets_a_verdict(seed):
    chance = random.Random(seed)
    words = (
        "static const int x S :: < > , ; = * & () {} [] (x) {x;} template namespace using struct enum operator extern"
    )
    words += ' typedef asm __attribute__(()) "C" : ~ concept'
    texts = [" ".join(chance.choices(words.split(), k=chance.randint(1, 12))) + ";" for _ in range(3)]
    refusal = verdict(*texts)
    assert refusal is None or sorted(index for part in refusal.parts for index in part) == [0, 1]


@pytest.mark.parametrize(
    ("body", "inert"),
    [
        ("int x;\n#if A\n#pragma unroll\n#endif\n", True),
        ("/* */ #define A", False),
        ("%:undef A", False),
        ("x\\", False),
    ],
)
def test_only_code_without_lasting_directives_is_preprocessed_in_one_run(body, inert):
    assert is_inert(body) == inert
