"""A recipe's options as compiler arguments."""

import re
from collections.abc import Iterator, Sequence

from kernelkiln.plan.model import Kind, Recipe

# The higher levels gain no more on light kernels, and make CUTLASS compile several times slower.
DEVELOPMENT_FLAG = "--Ofast-compile=min"
_TAKES_VALUE = re.compile(
    r"-X\w+|--\w+-options|-[IDUt]|-isystem|-include|-std|--std|--threads|-?-maxrregcount|-?-split-compile"
    r"|-?-diag-\w+|-?-Werror|-?-default-stream|-?-rdc|--relocatable-device-code|--pre-include"
)
_FOR_HOST_TOO = re.compile(r"-(?:[IDU].*|O\d|g|w|std=.*|isystem.*|include)")


def pairs(flags: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value, whether that follows a space or `=`."""
    words = iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if _TAKES_VALUE.fullmatch(name):
            yield name, value if equals else next(words, "")
        else:
            yield word, None


def threads(flags: Sequence[str], targets: int, cores: int) -> int:
    """How many cores one nvcc run keeps busy."""
    busy = 1
    for name, value in pairs(flags):
        if short := re.fullmatch(r"-t(\d+)", name):
            name, value = "-t", short[1]
        if value and value.isdecimal() and name in ("-t", "--threads"):
            busy = max(busy, min(int(value) or cores, targets))
        elif value and value.isdecimal() and name.endswith("-split-compile"):
            busy = max(busy, int(value) or cores)
    return max(min(busy, cores), 1)


def is_relocatable(flags: Sequence[str]) -> bool:
    return any(name in ("-rdc", "--relocatable-device-code") and value == "true" for name, value in pairs(flags))


def host_flags(flags: Sequence[str], kind: Kind = Kind.CXX_FILE) -> list[str]:
    """The part of nvcc's flags that a host compiler takes."""
    result = []
    for name, value in pairs(flags):
        if name in ("-Xcompiler", "--compiler-options"):
            result += [part.replace("\\,", ",") for part in re.split(r"(?<!\\),| +", value or "") if part]
        elif name in ("-std", "--std"):
            result += [] if kind is Kind.C_FILE else [f"-std={value}"]
        elif _FOR_HOST_TOO.fullmatch(name):
            result += [name] if value is None else [name, value]
    return result


def _through_nvcc(text: str) -> str:
    """nvcc removes one level of backslashes, splits at commas, and then gives the text to a shell."""
    return re.sub(r'([\\,"])', r"\\\1", re.sub(r"([\\$`])", r"\\\1", text))


def compile_flags(recipe: Recipe, include: Sequence[str], development: bool = False) -> list[str]:
    """Everything but the compiler, its input and its outputs."""
    options = recipe.options
    folders = [f"-I{folder}" for folder in include]
    if not recipe.kind.uses_nvcc:
        defines = [f"-D{name}={text}" for name, text in options.defines]
        language = "c" if recipe.kind is Kind.C_FILE else "c++"
        return ["-x", language, "-fPIC", *host_flags(options.flags, recipe.kind), *defines, *folders]
    # A section for each function lets the report tell which kernels an instance launches.
    host = "-fPIC,-ffunction-sections" + ",-fvisibility=hidden" * (recipe.kind is Kind.LAUNCHER)
    return [
        *(word for target in recipe.targets for word in target.gencode()),
        *("-Xcompiler", host, "-Xptxas", "-v"),
        *options.flags,
        *[DEVELOPMENT_FLAG] * development,
        *(f"-D{_through_nvcc(f'{name}={text}')}" for name, text in options.defines),
        *folders,
    ]
