"""The check on preprocessed text. Each hazard is refused by one check, and passes without it."""

import random

import pytest

from kernelkiln.sharing.fusing import check
from kernelkiln.sharing.fusing.declarations import Form, read_outline
from kernelkiln.sharing.fusing.headers import Headers
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.preprocess import is_inert

DEVICE = "__attribute__((device))"
LIBRARY = (
    "namespace std { template <class T> struct hash; template <class T> void sort(T a) { swap(a, a); visit(a); } }"
)


def verdict(header, *bodies):
    headers = Headers(f'# 1 "/usr/include/c++/12/library"\n{LIBRARY}\n# 1 "own.h"\n{header}\n', ())
    return check.check_unit([f"m{n}" for n in range(len(bodies))], [(headers, bodies)])[0]


def users(expression):
    return f"int a() {{ return {expression}; }}", f"int b() {{ return {expression}; }}"


HAZARDS = [
    ("shared_state", "static int n;", *users("++n")),
    ("shared_state", "static int n; inline int next() { return ++n; }", *users("next()")),
    ("shared_state", "namespace { int n, *p; }", *users("*p")),
    ("shared_state", "static const char* name = 0;", *users("!name")),
    ("shared_state", "static int (*hook)(int);", *users("hook(1)")),
    ("shared_state", "static int (*const fixed)(int) = 0, (*hook)(int);", *users("hook(1)")),
    ("shared_state", "static thread_local int n{1};", *users("n")),
    ("shared_state", "static struct { int n; } s;", *users("s.n")),
    ("shared_state", "static Table<int, 3> table(4);", *users("table.size()")),
    ("shared_state", "template <int N> static int n = 0;", *users("n<1>")),
    (
        "shared_state",
        "static int once(int x) { if (x) { static const int first = x; return first; } }",
        *users("once(1)"),
    ),
    ("shared_state", "const auto next = [] { static int n; return ++n; };", *users("next()")),
    ("shared_state", "namespace { struct S { public: int f() { static int n; return ++n; } }; }", *users("S().f()")),
    ("shared_state", "namespace { struct S { inline static int n; }; }", *users("S::n")),
    ("shared_state", "struct M { mutable int n; }; constexpr M m{};", *users("m.n")),
    ("shared_state", f"{DEVICE} int flag;", *users("flag")),
    ("shared_state", "extern __attribute__((constant)) int scale;", *users("scale")),
    ("shared_state", "__attribute__((constant)) float table[4];", *users("table[0]")),
    ("shared_state", f"inline {DEVICE} int next() {{ static int n; return ++n; }}", *users("next()")),
    ("shared_state", f"struct S {{ {DEVICE} int f() {{ static int n; return ++n; }} }};", *users("S().f()")),
    ("shared_state", "static int n; struct T {}; inline int operator-(T) { return ++n; }", *users("-T()")),
    ("shared_state", "struct M { mutable int n; }; constexpr M make(); constexpr auto m = make();", *users("m.n")),
    ("shared_state", "struct T {}; static void visit(T) { static int n; ++n; }", *users("std::sort(T{})")),
    ("shared_state", "template <int> struct Flag { friend auto seen(Flag); };", *users("sizeof(Flag<0>)")),
    ("shared_address", "static const char key = 0;", *users("find(&key)")),
    ("shared_address", "namespace n { constexpr int key = 0; }", *users("(long)&n::key")),
    ("shared_address", "const int key = 0; inline auto id() { return std::addressof(key); }", *users("find(id())")),
    ("shared_address", 'static const char key[] = "";', *users("find(1, key)")),
    ("shared_address", "static __attribute__((global)) void kernel() {}", *users("configure(kernel, 1)")),
    ("visible_name", "struct T {};", "T (pick)(int);", "int b() { return pick(1); }"),
    ("visible_name", "inline namespace v1 {}", "namespace v1 { int pick(int); }", "int b() { return pick(1); }"),
    ("visible_name", "", "inline namespace m {} namespace m { int pick(int); }", "int b() { return pick(1); }"),
    ("visible_name", "struct T {}; template <class U> void visit(U u) { on(u); }", "void on(T);", "int b();"),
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
    ("visible_name", "", 'namespace mine { extern "C" int f(); }', "int b() { return f(); }"),
    ("visible_name", "template <class T> int via(T t) { return f(t); }", "int f(int x);", "int b() { return via(1); }"),
    ("visible_name", "template <class T> struct K {};", "template <> struct K<int> {};", "K<int>* b();"),
    (
        "visible_name",
        "template <class T> int f() { return 1; }",
        "template <> int f<int>() {}",
        "int b() { f<int>(); }",
    ),
    (
        "visible_name",
        "namespace o {} namespace d {}",
        "namespace o::d { int x(); }",
        "namespace o { int b() { d::y(); } }",
    ),
    ("using_directive", "namespace n {}", "using namespace n;", "int b();"),
    ("using_directive", "namespace n {}", "namespace { using namespace n; }", "int b(); using namespace n;"),
    ("far_reaching_declaration", "struct T {};", "int operator+(T, T);", "int b();"),
    ("far_reaching_declaration", "struct T {};", "template <> struct std::hash<T> {};", "int b();"),
    ("far_reaching_declaration", "struct T {};", "void swap(T& x, T& y) {}", "int b();"),
    ("far_reaching_declaration", "struct T {};", "struct Own { Own(int); }; int operator+(T, Own);", "int b();"),
    ("far_reaching_declaration", "template <class> int hash();", "template <> struct std::hash<int*> {};", "int b();"),
    ("far_reaching_declaration", "struct T {}; namespace o { void visit(T); }", "using o::visit;", "int b();"),
    ("far_reaching_declaration", "", "extern template int f<int>();", "int b();"),
    ("far_reaching_declaration", "", "static union { int x; };", "int b();"),
    ("lasting_pragma", "", "#pragma pack(1)\n", "int b();"),
    ("lasting_pragma", "", "int a() {\n#pragma STDC FP_CONTRACT OFF\n}", "int b();"),
    ("lasting_pragma", "", "#pragma nv_diag_suppress 177\n", "int b();"),
    ("start_up_code", "int add(int); static const int id = add(1);", "int a();", "int b();"),
    ("start_up_code", "struct R { R(); }; namespace { R r; }", "int a();", "int b();"),
    ("start_up_code", "__attribute__((constructor)) static void hello() {}", "int a();", "int b();"),
    ("start_up_code", "", "int first = [] { return puts(0); }();", "int b();"),
    ("start_up_code", "", "static const lib::Init init(kind, &function);", "int b();"),
    ("start_up_code", "static const lib::Init init{kind, &function};", "int a();", "int b();"),
    ("start_up_code", "", 'asm(".section x");', "int b();"),
]
HARMLESS = [
    ("static int n;", "int a() { return ++n; }", "int b() { return 2; }"),
    ("static const int n = 3; constexpr float e = float(2); static int* const p = 0;", *users("n + e + *p")),
    ("inline int next() { static int n; return ++n; }", *users("next()")),
    ("static int f(int i) { static const int t[] = {1, 2}; static constexpr int k = N; return t[i]; }", *users("f(0)")),
    (f"{DEVICE} int f() {{ static __attribute__((shared)) int s[4]; return s[0]; }}", *users("f()")),
    ("extern int n; extern __attribute__((shared)) char bytes[];", *users("n + bytes[0]")),
    ("template <int N> void run(P&);", "template <> void run<1>(P& p) {}", "template <> void run<2>(P& p) {}"),
    ("template <int N> void run(P&) {}", "template void run<1>(P&);", "template void run<2>(P&);"),
    ("namespace n {}", "using namespace n; int a();", "using namespace n; int b();"),
    ("", "using T = int; T a();", "using T = int; T b();"),
    ("", "namespace one { using namespace n; struct Mask {}; }", "namespace two { struct Mask {}; }"),
    ("", "namespace lib { int a() { return 1; } }", "namespace lib { int b() { return 1; } }"),
    ("", "struct Own {}; template <> struct std::hash<Own> {};", "int b();"),
    ("", "namespace m { template <int> struct Own {}; } template <> struct std::hash<m::Own<1>*> {};", "int b();"),
    ("const int mask = 3, table[] = {1, 2};", *users("(f(1) & mask) + (table[0] & mask) + g(mask, sizeof(table))")),
    ("struct P { int n; }; const int k = 1; const P p = {k}; const std::array<int, 1> q{k};", *users("p.n + q[0]")),
    (
        "namespace n { template <int> void run(); }",
        "template <> void n::run<1>() {}",
        "template <> void n::run<2>() {}",
    ),
    ("static const at::ScalarType kind = at::kFloat;", *users("kind")),
    ("static int twice(int);", *users("twice(twice(1)) + s.twice")),
    ("static const char key = 0;", "int a() { return find(&key); }", "int b() { return key; }"),
    ("", "void a() {\n#pragma unroll 4\nfor (;;) {} }", "#pragma GCC diagnostic push\n#pragma GCC diagnostic pop\n"),
]


@pytest.mark.parametrize(("name", "header", "first", "second"), HAZARDS)
def test_a_hazard_is_refused_by_its_check_and_by_no_other(monkeypatch, name, header, first, second):
    assert verdict(header, first, second).parts == verdict(header, second, first).parts == [[0], [1]]
    for checks in ("ALONE_CHECKS", "PAIR_CHECKS"):
        monkeypatch.setattr(check, checks, [each for each in getattr(check, checks) if each.__name__ != name])
    assert verdict(header, first, second) is None


def test_every_check_has_a_hazard():
    assert {each.__name__ for each in check.ALONE_CHECKS + check.PAIR_CHECKS} == {hazard[0] for hazard in HAZARDS}


@pytest.mark.parametrize(("header", "first", "second"), HARMLESS)
def test_harmless_members_fuse(header, first, second):
    assert verdict(header, first, second) is None


def test_only_those_that_clash_are_parted():
    refusal = verdict("static int n;", "int a() { return ++n; }", "int b();", "int c() { return n; }", "int d();")
    assert refusal == ([[0, 1, 3], [2]], "m0 and m2 would share the state of 'n'", "own.h")


DECLARATIONS = [
    ("int @;", Form.VARIABLE),
    ("static std::map<int, std::pair<A, B>> @ = {{1, {}}};", Form.VARIABLE),
    ("auto @ = [](int x) { return x; };", Form.VARIABLE),
    ('const char* @ = R"x(}")x";', Form.VARIABLE),
    ("[[nodiscard]] auto @(int a = (1 > 2)) noexcept(true) -> decltype(a) { return '}'; }", Form.FUNCTION),
    ("template <class T, enable_if_t<is_x<T>{}, int> = 0> void @(T) {}", Form.FUNCTION),
    ("S::@(int x) : a{x}, b(1'000) {}", Form.FUNCTION),
    ("struct Q* @(void) <% return 0; %>", Form.FUNCTION),
    ("int @() try { } catch (...) { }", Form.FUNCTION),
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
    found = read_outline(f"namespace a::b {{ inline namespace v1 {{ {text} }} }}").declarations
    expected = [([f"name{n}"], form, ("a", "b")) for n, (_, form) in enumerate(chosen)]
    assert [(declaration.names, declaration.form, declaration.namespace) for declaration in found] == expected


@pytest.mark.parametrize("seed", range(200))
def test_any_text_gets_a_verdict(seed):
    chance = random.Random(seed)
    words = (
        "static const int x S :: < > , ; = * & () {} [] (x) {x;} template namespace using struct enum operator extern"
    )
    words += ' typedef asm __attribute__(()) "C" : ~ concept'
    texts = [" ".join(chance.choices(words.split(), k=25)) for _ in range(3)]
    try:
        refusal = verdict(*texts)
    except Unreadable:
        pytest.fail("the brackets match")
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


@pytest.mark.parametrize(
    ("folder", "is_cudas"),
    [
        ("site-packages/nvidia/cu13/include", True),
        ("nvidia/curand/include", True),
        ("/conda/targets/x86_64-linux/include", True),
        ("src/nvidia/kernels/include", False),
    ],
)
def test_cudas_libraries_are_left_to_the_check_on_the_object_wherever_they_lie(folder, is_cudas):
    """CUTLASS's library calls cuRAND, whose tables are not declared const."""
    text = f'# 1 "{folder}/random.h"\n{DEVICE} int table[4]; {DEVICE} int draw(State* s) {{ return *table; }}\n'
    text += '# 1 "/usr/include/fill.h"\ntemplate <class S> int fill(S* s) { return draw(s); }\n'
    refusal, _ = check.check_unit(["a", "b"], [(Headers(text, ()), users("1"))])
    assert (refusal is None) == is_cudas
