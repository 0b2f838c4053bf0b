"""Code whose meaning a neighbour in one translation unit could change."""

HEADER = """\
#pragma once
#include "config.h"
#include "include/cutlass/library.h"
#if __has_include("tuning.h")
#include "tuning.h"
#else
#define TUNING 0
#endif
#define NEXT_ID __COUNTER__
#define PACKED _Pragma("pack(1)")
#define KEEP_SIZE _Pragma("push_macro(\\"SIZE\\")")
#define SIZE 3
static int counter;
static int bump() { return ++counter; }
namespace { int hidden; }
static int first_of(int value) { static const int first = value; return first; }
template <int N> static int calls() { static int made; return ++made; }
template <int*> int slot() { static int held; return ++held; }
inline int shared_by_all() { static int made; return ++made; }
struct Memo { mutable int hits; int hit() const { return ++hits; } };
static const Memo memo{0};
template <class T> int pick(T) { return 1; }
template <class T> struct Traits { static const int value = 1; };
struct Tag { int n; };
template <class T> int describe(T, long) { return 1; }
template <class T> int through_template(T tag) { return describe(tag, 0); }
template <class T> int operator+(const T&, Tag) { return 1; }
namespace wide { inline int width(int) { return 64; } }
inline int width(long) { return 32; }
namespace detail { inline int depth() { return 1; } }
namespace outer { inline int unused() { return 0; } }
int scaled(int value);
static inline int where() { return sizeof(__FILE__); }
template <int*> int per_address;
static const char key = 0;
inline int is_first(const void* address) { static const void* first = address; return first == address; }
inline namespace v1 { inline int version(long) { return 1; } }
inline int started;
inline int start(int n) { return started = (started * 10 + n) % 100003; }
static __device__ int on_device;
template <int N> __global__ void add() { on_device += N; }
template <int N> int launch() { if (started < 0) add<N><<<1, 1>>>(); return N; }
template <int N> int special();
template <int N> struct Runner { int go() { return launch<N>(); } };
template <int N> struct Enrolled { static inline int id = start(N); };
struct Next { int n = 0; virtual int operator()() { return ++n; } };
static Next next_one;
inline int uses(const char& key) { static const char* first = &key; return first == &key; }
"""
LIBRARY = {"src/include/cutlass/library.h": "#pragma once\ninline int library_calls;\n"}
LIBRARY_WITH_STATE = {name: text.replace("inline", "static") for name, text in LIBRARY.items()}
HEADER_EXTRAS = [
    "",
    "static int registered = start(7);\n",
    "struct Registrar { Registrar() { start(8); } };\nstatic Registrar registrar;\n",
    "static const int base = sizeof(__BASE_FILE__);\n#define TUNING_BASE base\n",
    "static const int counted = __COUNTER__;\n",
    "namespace { struct Local {}; }\n",
]
# What a file may hold before its function. `@` is the file's number.
DECLARATIONS = {
    "overload": "static int pick(int) { return 20 + @; }",
    "overload found by argument": "static int describe(Tag, int) { return 30 + @; }",
    "function specialisation": "template <> inline int pick<char>(char) { return 40; }",
    "class specialisation": "template <> struct Traits<int> { static const int value = 50; };",
    "specialisation through an own type": "struct Config@ { using Element = int; };\n"
    "template <> struct Traits<Config@::Element> { static const int value = 70; };",
    "reopened inline namespace": "namespace v1 { static int version(int) { return 80 + @; } }",
    "operator": "static int operator+(int, Tag) { return 60 + @; }",
    "using-directive": "using namespace wide;",
    "using-declaration": "using wide::width;",
    "hiding namespace": "namespace outer { namespace detail { inline int depth() { return 2; } } }",
    "define": "/* tuned */ #define TILE 128",
    "digraph define": "%:define TILE 64",
    "spliced undef": "#un\\\ndef SIZE\n#define SIZE 9",
    "pragma": '_Pragma("pack(2)")',
    "pragma in a macro": "PACKED",
    "pushed macro": "KEEP_SIZE\n#undef SIZE\n#define SIZE 5",
    "start-up code": "static int own_start@ = start(@);",
    "own static": "static int mine = @;\nint use_mine@() { return mine; }",
    "constant that is read at start-up": "static const int early@ = started;\nint use_early@() { return early@; }",
    "constructor": "__attribute__((constructor)) static void hello@() { start(@); }",
}
HARMLESS_DECLARATIONS = [
    "",
    "",
    "static int helper@(int x) { return x + @; }",
    "struct Own@ { int a; };",
    "using Int@ = int;",
    "template int launch<1@>();",
    "template struct Runner<2@>;",
    "template <> int special<@>() { return launch<3@>(); }",
    "namespace { __global__ void own@() { on_device = @; } }\nvoid launch_own@() { own@<<<1, 1>>>(); }",
    "const int table@[] = {@, 2};\n__constant__ int constant@ = @;",
]
# What its function may return.
EXPRESSIONS = {
    "static variable": "bump()",
    "unnamed namespace": "++hidden",
    "static constant": "first_of(@)",
    "static template": "calls<0>()",
    "template of a local address": "slot<&hidden>()",
    "variable template of a local address": "++per_address<&hidden>",
    "library's variable": "++library_calls",
    "address": "is_first(&key)",
    "inline namespace": "version(0)",
    "mutable member": "memo.hit()",
    "overloaded": "pick(0) + pick('c')",
    "traits": "Traits<int>::value",
    "dependent call": "through_template(Tag{})",
    "operator": "0 + Tag{}",
    "unqualified": "width(0)",
    "qualified": "outer::inside@()",
    "macro": "TILE + SIZE",
    "layout": "sizeof(Layout@)",
    "counter": "NEXT_ID * 10 + NEXT_ID",
    "start-up order": "started",
    "virtual call": "next_one()",
    "address by reference": "uses(key)",
}
REFUSED_EXPRESSIONS = ["Enrolled<@>::id"]
HARMLESS_EXPRESSIONS = [
    "@",
    "CONFIG + TUNING",
    "where() + sizeof(__FILE__) + __LINE__",
    "shared_by_all()",
    "__INCLUDE_LEVEL__",
    "launch<@>()",
    "launch<4@>() + launch<9>()",
]


def source(number, declaration="", expression="@"):
    needs = {
        "TILE": "#ifndef TILE\n#define TILE 16\n#endif",
        "Layout@": "struct Layout@ { char c; double d; };",
        "inside@": "namespace outer { int inside@() { return detail::depth(); } }",
    }
    lines = ['#include "common.h"', declaration, *(text for name, text in needs.items() if name in expression)]
    lines += ['extern "C" int f@() {', f"  return {expression};", "}", ""]
    return "\n".join(lines).replace("@", str(number))
