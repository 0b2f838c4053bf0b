"""The check on a fused unit's object, on what the real compiler and nm write."""

import subprocess

import pytest

from kernelkiln.sharing.fusing.check import check_unit
from kernelkiln.sharing.fusing.headers import Headers

LOCAL = "namespace { struct Local {}; }"
SLOT = "template <class T> int slot() { static int n; return ++n; }"
MEMBER = "template <class T> struct Holder { static inline int n; };"
TEXT = "struct Text { Text(); int size; };"
TYPE_INFO = "namespace std { class type_info { public: virtual ~type_info(); const char* name; }; }"


def shared_symbol(folder, library, header, expression, own=""):
    """What the object shows, of two members that have passed the check on their text."""
    shared = f'# 1 "/usr/include/library.h"\n{library}\n# 1 "own.h"\n{header}\n'
    bodies = [f"{own} long a() {{ return {expression}; }}", f"long b() {{ return {0 if own else expression}; }}"]
    refusal, accounted = check_unit(["a", "b"], [(Headers(shared, ()), bodies)])
    assert refusal is None
    (folder / "unit.ii").write_text(shared + "\n".join(bodies))
    subprocess.run(["g++", "-std=c++17", "-fPIC", "-c", "unit.ii"], cwd=folder, check=True)
    return accounted.shared_symbol(subprocess.check_output(["nm", "--format=sysv", "unit.o"], cwd=folder, text=True))


@pytest.mark.parametrize(
    ("library", "header", "expression"),
    [
        ("", LOCAL + SLOT, "slot<Local>()"),
        ("", LOCAL + MEMBER, "++Holder<Local>::n"),
        ("", LOCAL + "template <class T> int held;", "++held<Local>"),
        ("", LOCAL + "inline int next(Local) { static thread_local int n; return ++n; }", "next({})"),
        ("const int n = 1;", MEMBER + "static constexpr auto lambda = [] {};", "++Holder<decltype(lambda)>::n"),
        ("", "static int* const cell = (int[]){0};", "++*cell"),
        (TYPE_INFO, LOCAL, "(long)typeid(Local).name"),
        ("int enrol();\nstatic const int once = enrol();", "", "0"),
        ("static void** api;", "", "(long)api"),
        ("namespace lib {\nstatic int count; }\nconst int count = 1;", "", "++lib::count"),
        ("namespace lib { namespace { int count; } }", "", "++lib::count"),
        ("static int next() { static int __n; return ++__n; }", "", "next()"),
    ],
)
def test_what_each_file_would_have_had_is_found(tmp_path, library, header, expression):
    assert shared_symbol(tmp_path, library, header, expression)


@pytest.mark.parametrize(
    ("library", "header", "own"),
    [
        ("", LOCAL + SLOT, "namespace mine { int n; } long c() { return slot<Local>(); }"),
        ("", LOCAL + SLOT, "template <> int slot<char>() { return 1; } long c() { return slot<Local>(); }"),
        ("static int count;", "", "namespace mine { static int count; } long c() { return ++count; }"),
    ],
)
def test_a_members_own_name_excuses_no_other_variable(tmp_path, library, header, own):
    assert shared_symbol(tmp_path, library, header, "0", own)


@pytest.mark.parametrize(
    ("library", "header", "own", "expression"),
    [
        ("", SLOT, "", "slot<int>()"),
        ("", 'static const char* const names[] = {"x", "y"};', "", "*names[1]"),
        (f"{TEXT}\nstatic const Text version;", "", "", "version.size"),
        (TEXT, "static const Text title;", "", "title.size"),
        ("", "static int only_for_a;", "static int mine;", "++only_for_a + ++mine"),
        ("", SLOT, "namespace { struct Own { Own() { static int n; ++n; } }; }", "(Own(), slot<Own>())"),
        ("", MEMBER, "int twice() { static int n; { static int n; ++n; } return ++n; }", "twice()"),
        (TYPE_INFO, "", "namespace { struct Own {}; }", "(long)typeid(Own).name"),
        ("", "void risk();", "namespace { struct Own {}; } void c() { try { risk(); } catch (Own&) {} }", "0"),
    ],
)
def test_harmless_data_passes(tmp_path, library, header, own, expression):
    assert shared_symbol(tmp_path, library, header, expression, own) is None
