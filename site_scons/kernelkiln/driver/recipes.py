"""A recipe as a command, and as a key that is the same from any folder on any machine."""

import os
from dataclasses import dataclass, replace

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.codegen import unit as unit_code
from kernelkiln.cuda.host import NVCC_FLAG_VARIABLES, nvcc_command
from kernelkiln.driver.context import Context, check_path_for_nvcc
from kernelkiln.manifest.options import Options
from kernelkiln.plan import flags
from kernelkiln.plan.model import Kind, Recipe

_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")
_NVCC_PROFILE = ("CUDAFE_FLAGS", "PTXAS_FLAGS", "NVVM_FLAGS", "CICC_FLAGS", "INCLUDES", "SYSTEM_INCLUDES")
RESULT_VARIABLES = (*NVCC_FLAG_VARIABLES, *_SEARCH_PATHS, *_NVCC_PROFILE, "CUDA_NVCC_FLAGS", "SOURCE_DATE_EPOCH")


@dataclass(frozen=True)
class Command:
    """`include` and `portable_flags` use placeholders. Each of the `parts` is named for what its change means."""

    program: tuple[str, ...]
    flags: tuple[str, ...]
    include: tuple[str, ...]
    defines: tuple[tuple[str, str], ...]
    portable_flags: tuple[str, ...]
    parts: dict[str, str]
    key: str
    threads: int


class Commands:
    def __init__(self, context: Context, cores: int) -> None:
        self._context, self._cores = context, cores
        self._made: dict[Recipe, Command] = {}

    def __getitem__(self, recipe: Recipe) -> Command:
        if recipe not in self._made:
            self._made[recipe] = self._make(recipe)
        return self._made[recipe]

    @property
    def nvcc(self) -> tuple[str, ...]:
        context = self._context
        return nvcc_command(context.toolkit.nvcc, context.host, context.environ)

    def _implied(self, recipe: Recipe) -> Options:
        context, family = self._context, recipe.family
        include, defines = list[str](), dict[str, str]()
        if context.cutlass:
            include += ["@cutlass/include", "@cutlass/tools/util/include"]
        if family.torch and context.torch:
            include += ["@torch/include", "@torch/include/torch/csrc/api/include"]
            defines |= context.torch.defines
        if family.torch or family.module:
            include.append("@python/")
        if family.torch and family.module:
            defines["TORCH_EXTENSION_NAME"] = family.module.rpartition(".")[2]
        if recipe.kind is not Kind.LAUNCHER:
            include.append("@build/include")
        if not recipe.kind.uses_nvcc:
            include += [context.places.portable(folder) for folder in context.toolkit.include_dirs]
        return Options(("--expt-relaxed-constexpr",) * family.torch, tuple(defines.items()), tuple(include))

    def _make(self, recipe: Recipe) -> Command:
        context, settings = self._context, self._context.settings
        recipe = replace(recipe, options=self._implied(recipe) + recipe.options)
        include = recipe.options.include
        for folder in include:
            if folder.startswith("@") and folder.partition("/")[0] not in context.places.folders:
                fix = "set `cutlass` in pyproject.toml, or correct the name"
                raise KilnError(f"{recipe.family.manifest}: include: {folder} names nothing here; {fix}")
        development = settings.profile == "dev"
        if development and context.toolkit.version < "12.9":
            raise KilnError("profile=dev needs CUDA 12.9 or newer; add cuda=13.0, or drop it")
        real = [context.places.argument(folder) for folder in include]
        portable = tuple(flags.compile_flags(recipe, include, development))
        environment = [(name, context.environ[name]) for name in RESULT_VARIABLES if context.environ.get(name)]
        launchers = (context.project.library, [param.declaration for param in recipe.family.params])
        parts = {
            "the toolkit": context.toolkit.identity,
            "the host compiler": digest(context.host.identity, os.uname().machine),
            "its flags": digest(portable),
            "the compiler's environment variables": digest(environment),
            "its family's headers or parameters": digest(
                recipe.family.name, recipe.kind.value, unit_code.preamble(recipe), recipe.folder, launchers
            ),
            # nvcc alone writes the source's absolute path into an object, so a release takes only our own steps' work.
            "the way of compiling": digest(unit_code.REVISION, settings.fuse == "stable"),
        }
        from_environment = " ".join(context.environ.get(name, "") for name in NVCC_FLAG_VARIABLES).split()
        if not recipe.kind.uses_nvcc:
            threads = 1
        else:
            real = [check_path_for_nvcc(folder) for folder in real]
            threads = flags.threads([*from_environment, *recipe.options.flags], len(recipe.targets), self._cores)
        return Command(
            program=self.nvcc if recipe.kind.uses_nvcc else (context.host.path,),
            flags=tuple(flags.compile_flags(recipe, real, development)),
            include=include,
            defines=recipe.options.defines,
            portable_flags=portable,
            parts=parts,
            key=digest(sorted(parts.items())),
            threads=threads,
        )
