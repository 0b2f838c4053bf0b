import random

import pytest

from kernelkiln.sharing.common_start import best_common_start, segments
from kernelkiln.sharing.precompiled import code_behind


def code_of(text):
    """Each line of code, with the marker before it."""
    found, marker = [], b""
    for line in text.splitlines():
        if line.startswith(b"# "):
            marker = line.removesuffix(b" 1").removesuffix(b" 2")
        elif line.strip():
            found.append((marker, line))
    return found


@pytest.mark.parametrize("seed", range(40))
def test_the_start_and_a_members_rest_are_that_members_code(seed):
    chance = random.Random(seed)

    def text(number):
        parts = [b'# 1 "%d.cu"\n' % number]
        for _ in range(chance.randint(0, 6)):
            header = chance.choice([1, 1, 1, 1, 2])
            parts.append(
                b'# %d "%d.h" %d\nint x%d;\n' % (chance.choice([1] * 9 + [2]), header, chance.randint(1, 2), header)
            )
            parts.append(b'# 7 "%d.cu" 2\n%s\n' % (number, chance.choice([b""] * 9 + [b"int own;"])))
        return b"".join(parts)

    texts = [text(number) for number in range(chance.randint(2, 6))]
    ends = best_common_start(list(map(segments, texts)))
    firsts = [code_of(each)[0] for each in texts if code_of(each)]
    assert bool(ends) == (len(set(firsts)) < len(firsts))
    for position, end in ends.items():
        assert code_of(texts[min(ends)][: ends[min(ends)]] + texts[position][end:]) == code_of(texts[position])


def test_one_odd_file_does_not_shorten_the_start_of_the_rest():
    small, large = b'# 1 "small.h"\nint a;\n', b'# 1 "large.h"\n' + b"int b;\n" * 100
    texts = [small + large, small + b'# 1 "odd.cu"\nint c;\n', small + large]
    assert best_common_start(list(map(segments, texts))) == dict.fromkeys((0, 2), len(small + large))


@pytest.mark.parametrize(
    ("code", "rest"),
    [
        (b'int a;\nc10::T b;\n# 1 "own"\nint c;', b'# 1 "own"\nint c;'),
        (b'int a;\n::T b;\n# 1 "own"\n', b'# 1 "own"\n'),
        (b'int a;\nc10::U b;\n# 1 "own"\n', None),
        (b"int a;\nc10::T b;\nint c;\n", None),
        (b"int a;\n", None),
    ],
)
def test_host_code_has_the_precompiled_start_if_it_differs_only_in_qualifiers(code, rest):
    assert code_behind(b"int a;\nc10::T b;\n", code) == rest
