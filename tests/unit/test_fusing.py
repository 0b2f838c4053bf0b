"""The check on the members' own text. Each hazard names the check that must refuse it."""

import random

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.sharing.cuttable import flag_against_cutting
from kernelkiln.sharing.fusing import check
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


HAZARDS = [
    ("visible_name", "inline namespace v1 {}", "namespace v1 { int pick(int); }", "int b() { return pick(1); }"),
    *(
        ("visible_name", "template <auto> struct K {};", f"{own} template <> struct K<{argument}> {{}};", "K<4>* b();")
        for own, argument in [
            ("struct Own {};", "Own::Element"),
            ("struct Own {};", "sizeof(Own)"),
            ("struct Own {};", "std::conditional_t<true, int, Own>"),
            ("struct Own {};", "Other::Own"),
            ("enum { mine = 4 };", "mine"),
        ]
    ),
    ("visible_name", "", "static int pick(double);", "int b() { return pick(1); }"),
    ("visible_name", "", "enum { width = 3 };", "int b() { return width; }"),
    ("visible_name", "", "using other::max;", "int b() { return max(1, 2); }"),
    ("visible_name", "", "typedef int T;", "typedef long T;"),
    ("visible_name", "", "using T = int;", "int b(T); using T = int;"),
    ("visible_name", "", "int x = 1, y;", "int b() { return y; }"),
    ("visible_name", "", 'namespace mine { extern "C" int f(); }', "int b() { return f(); }"),
    ("visible_name", "", "namespace { int f() { return 1; } }", "namespace { int f() { return 2; } }"),
    ("visible_name", "int one();", "int one() { return 1; }", "int b() { return one(); }"),
    (
        "visible_name",
        "template <class T> int f() { return 1; }",
        "template <> int f<int>() {}",
        "int b() { f<int>(); }",
    ),
    (
        "visible_name",
        "template <int> void f() {} extern template void f<1>();",
        "template void f<1>();",
        "void b() { f<1>(); }",
    ),
    (
        "visible_name",
        "",
        f"void one() {{ {SHARED} __attribute__((aligned(1024))) char s[]; }}",
        f"void two() {{ {SHARED} char s[]; }}",
    ),
    ("different_opening", "namespace n {}", "using namespace n;", B),
    ("different_opening", "namespace n {}", "namespace { using namespace n; }", "using namespace n;"),
    ("different_opening", "", "inline namespace m {} namespace m { int pick(int); }", B),
    ("different_opening", "struct T {}; namespace o { void visit(T); }", "using o::visit;", B),
    ("different_opening", "template <class T> int via(T t) { return f(t); }", "int f(int x);", B),
    ("reachable_from_headers", "namespace n {}", "int b() {} using namespace n;", "int b() {} using namespace n;"),
    ("reachable_from_headers", "struct T {};", "int operator+(T, T);", B),
    ("reachable_from_headers", "struct T {};", "template <> struct std::hash<T> {};", B),
    ("reachable_from_headers", "struct T {};", "void swap(T& x, T& y) {}", B),
    ("reachable_from_headers", "struct T {};", "int* begin(T&) {}", B),
    ("reachable_from_headers", "struct T {};", "struct Own { Own(int); }; int operator+(T, Own);", B),
    ("reachable_from_headers", "int one(); inline int via() { return one(); }", "int one() { return 1; }", B),
    ("reachable_from_headers", "int one(); auto via = &one;", "int one() { return 1; }", B),
    ("reachable_from_headers", "int one(); inline int via() { return (one)(); }", "int one() { return 1; }", B),
    ("reachable_from_headers", "struct S { virtual int f(); };", "int S::f() { return 1; }", B),
    ("reachable_from_headers", "extern const int n; inline int via() { return n; }", "const int n = 1;", B),
    ("reachable_from_headers", "struct Opaque; void free(Opaque*);", "struct Opaque { int n; };", B),
    ("reachable_from_headers", "template <int> int f(); int g() { return f<1>(); }", "template <> int f<1>() {}", B),
    (
        "reachable_from_headers",
        f"template <int> void k() {{ {SHARED} char s[]; }}",
        f"void one() {{ {SHARED} __attribute__((aligned(1024))) char s[]; }}",
        B,
    ),
    *(
        ("injected_friend", f"template <int> struct F {{ {announced} }}; {header}", own, B)
        for announced in ("friend constexpr int flag(F);", "friend auto flag(F);")
        for header, own in [
            ("template <class T> struct W { struct In {}; friend constexpr int flag(F<1>) { return 1; } };", ""),
            (f"template <int N> struct W<F<N>> : F<N> {{ {DEVICE} friend auto flag(F<N>) {{}} }};", ""),
            ("", "struct Own { constexpr friend int flag(F<1>) { return 1; } };"),
        ]
    ),
    ("unknown_code", "", "extern template int f<int>();", B),
    ("unknown_code", "", "static union { int x; };", B),
    ("unknown_code", "", 'asm(".section x");', B),
    ("unknown_code", "struct T {};", "T (pick)(int);", B),
    ("unknown_code", "", "static const lib::Init init(kind, &function);", B),
    ("unknown_code", "", "lib::Init init(left * right);", B),
    ("unknown_code", "", "struct Own { Own(); } own;", B),
    ("unknown_code", "", "__attribute__((constructor)) static void hello() {}", B),
    ("unknown_code", "", "[[gnu::destructor]] static void bye() {}", B),
    ("unknown_code", "", 'void f() { static int n __attribute__((used, section("list"))); }', B),
    ("lasting_pragma", "", "#pragma pack(1)\n", B),
    ("lasting_pragma", "", "int one() {\n#pragma STDC FP_CONTRACT OFF\n}", B),
    ("lasting_pragma", "", "#pragma nv_diag_suppress 177\n", B),
    ("start_up_code", "", "int first = [] { return puts(0); }();", B),
    ("start_up_code", "", "static int tile = default_tile;", B),
    ("start_up_code", "", "const int id = add(1);", B),
    ("start_up_code", "", "const int id = add<1>();", B),
    ("start_up_code", "", "const int id = ++ids;", B),
    ("start_up_code", "", "int table[] = {1, add(1)};", B),
    ("start_up_code", "", "static const auto copy = registry;", B),
    ("start_up_code", "", "namespace mine { Registrar r; }", B),
    ("start_up_code", "", "Registrar *p = nullptr, r;", B),
    ("start_up_code", "", "struct Own { struct In { public: static inline int id = add(1); }; };", B),
]
HARMLESS = [
    (
        "template <class T> constexpr void unpack(T);"
        " template <class Op> struct Load { template <class T> friend constexpr void unpack(Traits<Op>, T) {} };",
        *users("1"),
    ),
    (
        'constexpr void swap(int&); template <class T> class __attribute__((visibility("default"))) View<T>::It final'
        " : Base { void f() { {} } friend constexpr void swap(It&) {} };",
        *users("1"),
    ),
    ("struct S { friend constexpr int hidden(alias) { return 1; } }; auto n = hidden(S());", *users("1")),
    ("static int n; inline int next() { return ++n; }", *users("next() + (long)&n")),
    ("int add(int); static const int id = add(1); struct R { R(); }; namespace { R r; }", *users("id")),
    ("template <int N> void run(P&);", "template <> void run<1>(P& p) {}", "template <> void run<2>(P& p) {}"),
    (
        "template <int N> void run(P&) {} void g() { run<3>(p); }",
        "template void run<1>(P&);",
        "void b() { run<1>(p); }",
    ),
    ("template <int> struct S { void f(); };", "template struct S<1>;", "template void S<2>::f();"),
    ("template <int> void f() {} extern template void f<1>();", "template void f<1>();", "template void f<2>();"),
    ("namespace n {}", "using namespace n; int one();", "using namespace n; int two();"),
    ("struct Tensor { Tensor(); }; auto t = Tensor();", *(f"using at::Tensor; {code}" for code in users("1"))),
    ("", "using T = int; T one();", "using T = int; T two();"),
    ("", "namespace one { using namespace n; struct Mask {}; }", "namespace two { struct Mask {}; }"),
    ("", "namespace one { struct M {}; int operator+(M, M) {} }", B),
    ("", "namespace lib { int one() { return 1; } }", "namespace lib { int two() { return 1; } }"),
    ("", "struct Own {}; template <> struct std::hash<Own> {};", B),
    ("", "namespace m { template <int> struct Own {}; } template <> struct std::hash<m::Own<1>*> {};", B),
    ("", "struct Own { Own(); ~Own(); bool operator==(Own); }; Own::Own() : n{1} {} Own::~Own() {}", B),
    ("", "struct Own { bool operator<(Own); }; bool Own::operator<(Own) { return true; }", B),
    (
        "namespace n { template <int> void run(); }",
        "template <> void n::run<1>() {}",
        "template <> void n::run<2>() {}",
    ),
    (
        'namespace n { extern "C" std::vector<int> one(int, char = 1) noexcept; }',
        "std::vector<int> n::one(int, char) {}",
        B,
    ),
    ("inline float g(float one) { return one * 2; }", "int one() { return 1; }", B),
    ("extern int counter;", "int counter = 0;", B),
    ("", f'static int n = -1, m[2] = {{1, 2}}; const char* s = "x"; const int k = WARP * 4; {DEVICE} Own own;', B),
    ("", "constexpr auto shape = make<1>(2); static_assert(1); typedef struct { int x; } Pair; enum class E { x };", B),
    ("", *(f"void {name}() {{ {SHARED} char s[]; }}" for name in ("one", "two"))),
    ("", "void one() {\n#pragma unroll 4\nfor (;;) {} }", "#pragma GCC diagnostic push\n#pragma GCC diagnostic pop\n"),
]


@pytest.mark.parametrize(("name", "header", "first", "second"), HAZARDS)
def test_a_hazard_is_refused_by_its_check(monkeypatch, name, header, first, second):
    assert verdict(header, first, second).parts == verdict(header, second, first).parts == [[0], [1]]
    for checks in ("ALONE_CHECKS", "PAIR_CHECKS"):
        monkeypatch.setattr(check, checks, [each for each in getattr(check, checks) if each.__name__ == name])
    assert verdict(header, first, second)


def test_every_check_has_a_hazard():
    assert {each.__name__ for each in check.ALONE_CHECKS + check.PAIR_CHECKS} == {hazard[0] for hazard in HAZARDS}


@pytest.mark.parametrize(("header", "first", "second"), HARMLESS)
def test_harmless_members_fuse(header, first, second):
    assert verdict(header, first, second) is None


def test_only_those_that_clash_are_parted():
    refusal = verdict("", "static int n;", B, "int c() { return n; }", "int d();")
    assert refusal == ([[0, 1, 3], [2]], "m2 could see 'n' of m0")


@pytest.mark.parametrize(
    ("text", "role"),
    [
        ("namespace n { template <class T> const T* f(T = g(1)) noexcept; }", Role.PROTOTYPE),
        ('__attribute__((visibility("default"))) void\n# 3 "a.h"\n f();', Role.PROTOTYPE),
        ("template <> void n::f<a<1>>(int) {}", Role.DEFINITION),
        *((f"void g() {{ {code} }}", Role.CALL) for code in ("f(x);", "return f();", "if (x) f(x);", "y = x * f(x);")),
        *((f"void g() {{ {code} }}", Role.CALL) for code in ("o << f(x);", "else f<1>(x);", "h(x, f(x));", "l: f(x);")),
        *((f"void g() {{ {code} }}", Role.MENTION) for code in ("n::f(x);", "x.f();", "int f = 1;", "(f)(x);")),
    ],
)
def test_what_a_name_is_in_the_shared_text(text, role):
    assert list(SharedText(f'{text} int off, f2;\n# 1 "f(.h"\n').roles("f")) == [role]


@pytest.mark.parametrize(
    ("words", "against"),
    [
        (
            "-g -lineinfo -O3 -Xcompiler=-fPIC,-fcf-protection=full,-fstack-protector-strong,-fstack-clash-protection",
            "",
        ),
        ("-forward-unknown-to-host-compiler -Wall -fno-plt -march=nocona -isystem x -Xcompiler -Wp\\,-D_X=2", ""),
        *((flag, flag) for flag in ("-G", "-dlto", "-rdc=true", "-gencode=arch=compute_90,code=lto_90")),
        *((f"-Xcompiler={flag}", flag) for flag in ("-flto=auto", "-fsanitize=address", "--coverage", "-fnew-thing")),
    ],
)
def test_only_known_flags_are_cut_under(words, against):
    parsed = flags.parse(words.split())
    assert flag_against_cutting(parsed, flags.passed_to_host(parsed)) == against


DECLARATIONS = [
    ("int @;", Form.VARIABLE),
    ("static std::map<int, std::pair<A, B>> @ = {{1, {}}};", Form.VARIABLE),
    ("auto @ = [](int x) { return x; };", Form.VARIABLE),
    ('const char* @ = R"x(}")x";', Form.VARIABLE),
    ("[[nodiscard]] auto @(int a = (1 > 2)) noexcept(true) -> decltype(a) { return '}'; }", Form.FUNCTION),
    ("template <class T, enable_if_t<is_x<T>{}, int> = 0> void @(T) {}", Form.FUNCTION),
    ("@::@(int x) : a{x}, b(1'000) {}", Form.FUNCTION),
    ("struct Q* @(void) <% return 0; %>", Form.FUNCTION),
    ("at::Tensor @(at::Tensor, const at::Tensor& x);", Form.PROTOTYPE),
    ("template __attribute__((global)) void @<1, T>(T*);", Form.INSTANTIATION),
    ("struct __attribute__((aligned(8))) @ final : Base<1, 2> { int f() { return 0; } };", Form.TYPE),
    ("enum class @ : int { x };", Form.TYPE),
    ("typedef void (*@)(int);", Form.ALIAS),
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
    assert [(declaration.names, declaration.form, declaration.namespace) for declaration in found] == expected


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
