"""Architectures as people type them."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelkiln.base.errors import KilnError, closest
from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.nvcc.flags import last_value, values
from kernelkiln.model.arch import Target, merge
from kernelkiln.toolkits import catalog

MAX_CHARACTERS = 4096
_KEYWORDS = ("native", "all", "all-major")
_MODELS = {name.lower().replace(" ", ""): number for number, names in catalog.GPUS.items() for name in names}
_SPACED_MODEL = re.compile(
    r"\b(?:(?:nvidia|geforce|tesla|jetson|agx)[ _-]+)*"
    r"(rtx[ _-]*(?:pro[ _-]*|a)?\d{4}(?:[ _-]*ada)?|dgx[ _-]*spark|orin|thor|g?[abhltv]\d{1,3}[gs]?)"
    r"(?:[ _-]*(?:ti|super|sxm\d?|pcie|nvl|hbm\w+|\d+gb))*\b"
)
_GENCODE = re.compile(r"arch=compute_\w+\s*,\s*code=(\[[^\]]*\]|\w+)")
_OPTION = re.compile(r"(?<!\w)--?(?:gencode|generate-code|arch|gpu-architecture)\b=?")
_NUMBER = re.compile(r"(sm|cc|compute)?[_-]?(?:(\d{1,2})[._](\d)|(\d{1,3}))[._]?([af]?)(-real|-virtual)?")


@dataclass(frozen=True)
class TargetRequest:
    """The targets that were typed. `every` is "all" or "all-major", which only a toolkit can turn into targets."""

    targets: tuple[Target, ...]
    every: str = ""
    newest_has_ptx: bool = False


def _words(text: str) -> list[str]:
    text = re.sub(r"[\"'`\u2018\u2019\u201c\u201d\ufeff\u200b\\]", "", unicodedata.normalize("NFKC", text)).lower()
    text = _OPTION.sub(" ", _GENCODE.sub(r" \1 ", text))
    text = _SPACED_MODEL.sub(lambda match: re.sub("[ _-]", "", match[1]), text)
    return re.findall(r"[^\s;,|\[\]()\u3001]+", re.sub(r"\s*\+\s*ptx", "+ptx", text))


def parse_number(word: str) -> Target | None:
    """One target written by number, or None if the word is something else."""
    match = _NUMBER.fullmatch(word.lower())
    if not match:
        return None
    prefix, major, minor, digits, suffix, kind = match.groups()
    number = int(major + minor) if major else int(digits)
    if not major and number < 20:
        number *= 10
    virtual = prefix == "compute" or kind == "-virtual"
    return Target(number, suffix, cubin=not virtual, ptx=virtual)


def _by_name(word: str, groups: Mapping[str, Sequence[str]], gpus: Callable[[], Sequence[int]]) -> list[Target]:
    if word in groups:
        others = {name: group for name, group in groups.items() if name != word}
        return list(parse(" ".join(groups[word]), others, gpus).targets)
    if word in _MODELS:
        return [catalog.best_target(_MODELS[word])]
    if word in catalog.GENERATIONS:
        return [catalog.best_target(number) for number in catalog.GENERATIONS[word]]
    if word in ("native", "auto"):
        if present := gpus():
            return [catalog.best_target(number) for number in present]
        raise KilnError(f"'{word}' means the GPUs present, and there is none; name one, such as arch=sm_90a")
    if word == "blackwell":
        raise KilnError(
            "'blackwell' covers GPUs that need different code; choose from sm_100a (B200), sm_103a (B300), sm_110a "
            "(Thor), sm_120a (RTX 5090) and sm_121a (GB10), or define it in [tool.kernelkiln.matrix] targets"
        )
    if re.match(r"gfx\d|mi\d{2,3}", word):
        raise KilnError(f"'{word}' is an AMD target, and kernelkiln compiles CUDA only; write one like sm_90a")
    match = closest(word, [*groups, *catalog.GENERATIONS, "blackwell", *_KEYWORDS, *_MODELS])
    hint = f"did you mean '{match}'?" if match else "write one like sm_90a, 9.0a or H100"
    raise KilnError(f"'{word}' is not an architecture; {hint}")


def parse(
    text: str, groups: Mapping[str, Sequence[str]] | None = None, gpus: Callable[[], Sequence[int]] = tuple
) -> TargetRequest:
    """`groups` are the project's named lists; `gpus` is asked only for `native`."""
    if len(text) > MAX_CHARACTERS:
        raise KilnError(f"the list is longer than the limit of {MAX_CHARACTERS} characters")
    named_lists = {name.lower(): group for name, group in (groups or {}).items()}
    targets: list[Target] = []
    every = ""
    for typed in _words(text):
        word = typed.removesuffix("+ptx")
        if word in ("all", "all-major", "all_major") and word not in named_lists:
            every = word.replace("_", "-")
            continue
        number = None if word in named_lists else parse_number(word)
        for target in [number] if number else _by_name(word, named_lists, gpus):
            targets.append(Target(target.number, target.suffix, target.cubin, target.ptx or word != typed))
    if not targets and not every:
        raise KilnError("it names no architecture; write one like sm_90a")
    return TargetRequest(merge(targets), every)


def parse_variable(
    origin: str, text: str, groups: Mapping[str, Sequence[str]], gpus: Callable[[], Sequence[int]]
) -> TargetRequest:
    """CMake's and PyTorch's variables mean what those say. Any other origin has our own spellings."""
    if origin == "TORCH_CUDA_ARCH_LIST":
        return parse(text, {**groups, **{name: [listed] for name, listed in catalog.TORCH_NAMES.items()}}, gpus)
    if origin != "CUDAARCHS" or len(text) > MAX_CHARACTERS:
        return parse(text, groups, gpus)
    words = (f"{word}+ptx" if re.fullmatch(r"\d+[af]?", word) else word for word in _words(text))
    return replace(parse(" ".join(words), groups, gpus), newest_has_ptx=True)


def targets_in_flags(parsed: Sequence[Flag]) -> tuple[Target, ...]:
    """What nvcc's `-gencode`, `-arch` and `-code` compile for. A real `-arch` with no `-code` has PTX too.

    LTO code counts as PTX. Only nvcc can tell what `native` and `all` stand for, so they give none.
    """
    words = [f"-gencode {value}" for value in values(parsed, "-gencode")]
    if codes := values(parsed, "-code"):
        words += codes
    elif (arch := last_value(parsed, "-arch")) and arch not in _KEYWORDS:
        words.append(f"{arch}+ptx" if arch.startswith("sm_") else arch)
    return parse(" ".join(words).replace("lto_", "compute_")).targets if words else ()


def has_keyword_for_targets(parsed: Sequence[Flag]) -> bool:
    return last_value(parsed, "-arch") in _KEYWORDS
