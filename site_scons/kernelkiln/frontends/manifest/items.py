"""Instances as the engine's items."""

import os
from collections.abc import Iterable

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.base.tools import run_tool
from kernelkiln.compilers.arguments import has, words_of
from kernelkiln.compilers.gcc.host import nvcc_command
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.profiles import profile_flags
from kernelkiln.engine.device_code import with_targets
from kernelkiln.engine.recipes import complete, host_arguments, nvcc_arguments, with_options_files
from kernelkiln.engine.workspace import check_path_for_nvcc
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Instance, Variant
from kernelkiln.frontends.manifest.launchers import launcher_text, preamble
from kernelkiln.frontends.manifest.options import Options
from kernelkiln.model.items import Item, Kind, Recipe

WITHOUT_TORCH_FLAGS = (
    "it does not compile with PyTorch's C++ standard and __CUDA_NO_HALF macros, and was compiled again without them; "
    "to avoid compiling it twice, undo them with -std and -U in `flags`"
)


class Recipes:
    """The recipe of each variant, made when it is first asked for."""

    def __init__(self, context: Context, cores: int) -> None:
        self._context, self._cores = context, cores
        self._made: dict[Variant, Recipe] = {}

    def __getitem__(self, variant: Variant) -> Recipe:
        if variant not in self._made:
            try:
                self._made[variant] = self._make(variant)
            except KilnError as error:
                raise KilnError(f"{variant.family.manifest}: {error}") from None
        return self._made[variant]

    def items(self, instances: Iterable[Instance]) -> list[Item]:
        library = self._context.project.library
        return [
            Item(i.name, self[i.variant], i.key, i.order, i.source, "" if i.source else launcher_text(library, i))
            for i in instances
        ]

    @property
    def nvcc(self) -> tuple[str, ...]:
        context = self._context
        return nvcc_command(context.toolkit.nvcc, context.host, context.environ)

    def options(self, variant: Variant, as_extension: bool = True) -> Options:
        """The variant's own, after those that CUTLASS, PyTorch and Python imply.

        `as_extension` adds the standard and the macros that PyTorch's own extension builds have.
        """
        context, family = self._context, variant.family
        include, defines, implied_flags = list[str](), dict[str, str](), list[str]()
        if context.cutlass:
            include += ["@cutlass/include", "@cutlass/tools/util/include"]
        if family.torch and context.torch:
            include += ["@torch/include", "@torch/include/torch/csrc/api/include"]
            defines |= context.torch.defines
            implied_flags.append("--expt-relaxed-constexpr")
            if as_extension and variant.kind.is_cuda:
                defines |= dict.fromkeys(context.torch.cuda_macros, "1")
            own = flags.passed_to_host(with_options_files(context.workspace, flags.parse(variant.options.flags)))
            if as_extension and not any(word.startswith("-std=") for word in own):
                implied_flags.append(f"-std={context.torch.standard}")
        if family.torch or family.module:
            include.append("@python/")
        if family.torch and family.module:
            defines["TORCH_EXTENSION_NAME"] = family.module.rpartition(".")[2]
        if variant.kind is not Kind.GENERATED:
            include.append("@build/include")
        if not variant.kind.is_cuda:
            include += [context.paths.portable(folder) for folder in context.toolkit.include_dirs]
        return Options(tuple(implied_flags), tuple(defines.items()), tuple(include)) + variant.options

    def folders(self, variant: Variant) -> list[str]:
        """The include folders as the compiler is given them. Those of the project have a twin under `variant_dir`."""
        context, include = self._context, self.options(variant).include
        for folder in include:
            if folder.startswith("@") and folder.partition("/")[0] not in context.paths.roots:
                raise KilnError(
                    f"include: {folder} is an unknown folder; set `cutlass` in pyproject.toml, or correct it"
                )
        folders = [context.paths.argument(folder) for folder in include]
        if context.variant_dir:
            own = [folder for folder in include if not folder.startswith(("@", "/"))]
            folders += [os.path.relpath(context.variant_dir / folder, context.root) for folder in own]
        return folders

    def flags(self, variant: Variant, as_extension: bool = True) -> list[str]:
        """nvcc's flags, without the targets and the include folders."""
        context, options = self._context, self.options(variant, as_extension)
        # A section for each function lets `verify` compare host code.
        host = ["-fPIC", "-ffunction-sections"] if variant.kind.is_cuda else ["-fPIC"]
        # After the toolkit's own, since a wheel may hold another version of those too.
        host += [f"-idirafter{flags.tool_word(str(folder))}" for folder in context.library_headers]
        if variant.kind is Kind.GENERATED:
            # A unique symbol could not be made local to its family at the link.
            host += ["-fvisibility=hidden", "-fno-gnu-unique"] if context.host.is_gcc else ["-fvisibility=hidden"]
        return [
            *("-Xcompiler", ",".join(host), "-Xptxas", "-v"),
            *options.flags,
            *profile_flags(context.settings.profile, context.toolkit.version),
            *(f"-D{flags.escaped(f'{name}={text}')}" for name, text in options.defines),
        ]

    def host_flags(self, variant: Variant, as_extension: bool = True) -> list[str]:
        """What the host compiler gets of the flags, with the include folders."""
        folders = (f"-I{flags.quoted_path(folder)}" for folder in self.folders(variant))
        parsed = with_options_files(
            self._context.workspace, flags.parse([*self.flags(variant, as_extension), *folders])
        )
        return flags.passed_to_host(parsed, variant.kind is Kind.C_FILE)

    def _refuse_unknown_flags(self, variant: Variant) -> None:
        """C and C++ files do not pass through nvcc. It is asked, since it may be newer than our grammar."""
        context, parsed = self._context, flags.parse(variant.options.flags)
        unknown = words_of(flag for flag in parsed if not flag.known)
        if unknown and not has(parsed, *flags.FORWARDING_FLAGS):
            command = [*self.nvcc, *variant.options.flags, "--dryrun", "-c", "-x", "c++", os.devnull]
            if run_tool(command, context.environ, context.root).returncode:
                raise KilnError(
                    f'flags: nvcc has no {unknown[0]}; for the host compiler write "-Xcompiler={unknown[0]}"'
                )

    def _command(self, variant: Variant, as_extension: bool) -> tuple[str, ...]:
        if not variant.kind.is_cuda:
            return self._context.host.path, "-x", variant.kind.value, *self.host_flags(variant, as_extension)
        words = with_targets(self._context.workspace, variant.targets, self.flags(variant, as_extension))
        folders = (f"-I{check_path_for_nvcc(folder)}" for folder in self.folders(variant))
        return *self.nvcc, *words, *folders

    def _make(self, variant: Variant) -> Recipe:
        context, family = self._context, variant.family
        if not variant.kind.is_cuda:
            self._refuse_unknown_flags(variant)
        command, fallback = self._command(variant, True), self._command(variant, False)
        is_generated = variant.kind is Kind.GENERATED
        launchers = (context.project.library, [param.declaration for param in family.params]) if is_generated else ()
        recipe = Recipe(
            group=family.name,
            cost_key=f"{context.project.library}/{family.name}",
            kind=variant.kind,
            targets=variant.targets,
            limit=variant.most_members,
            fallback=fallback if fallback != command else (),
            fallback_warning=WITHOUT_TORCH_FLAGS,
            preamble=preamble(context.project.library, variant) if is_generated else "",
            parts={"its family's name or parameters": digest(family.name, launchers)},
            memory_hint_bytes=family.memory_bytes if variant.kind.is_cuda else None,
        )
        if variant.kind.is_cuda:
            arguments = nvcc_arguments(context.workspace, self.nvcc, command[len(self.nvcc) :])
        else:
            arguments = host_arguments(command[0], command[1:])
        return complete(recipe, context.workspace, arguments, self._cores)
