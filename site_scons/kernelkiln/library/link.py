"""Objects into shared and static libraries."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError, ToolFailed
from kernelkiln.base.files import digest, holds, read_state, replacing, stamp, write_if_changed, write_state
from kernelkiln.base.tools import Notify, run_tool, tool_output
from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.gcc.elf import dynamic_needs
from kernelkiln.compilers.gcc.linking import device_link_inputs, library_candidates, parse_link_depfile, response_file
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.device_code import device_link
from kernelkiln.engine.recipes import with_options_files
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Variant
from kernelkiln.frontends.manifest.launchers import entry_symbol
from kernelkiln.library.codegen.dispatcher import dispatcher_source
from kernelkiln.library.contents import LinkedFile, LinkRole, libraries
from kernelkiln.library.layout import Layout
from kernelkiln.model.arch import merge
from kernelkiln.model.plan import Ready
from kernelkiln.toolkits.libraries import driver_stub_source, site_folder
from kernelkiln.toolkits.patchelf import Patchelf

FORMAT = 1
_LINK_VARIABLES = ("LIBRARY_PATH", "LD_RUN_PATH")


def link_entries(context: Context, variants: Iterable[Variant]) -> list[str]:
    """What the manifests' `link` keys add."""
    lists = dict.fromkeys(variant.options.link for variant in variants)
    return [context.paths.argument(entry) for entries in lists for entry in entries]


class Linker:
    """Links a project's libraries. `dispatcher` has the `sources` that they may call, if it is another build's."""

    def __init__(self, context: Context, echo: Notify = lambda _: None, dispatcher: Path | None = None) -> None:
        self._context, self._workspace, self._echo = context, context.workspace, echo
        self._layout = Layout(context.settings.build, context.project.library)
        self._dispatcher = dispatcher or self._layout.dispatcher
        self._has_sources = bool(dispatcher) or any(f.sources and not f.destination for f in context.project.families)

    @cached_property
    def _dispatcher_source(self) -> str:
        context, project = self._context, self._context.project
        return dispatcher_source(project.library, project.families, context.expansion, context.toolkit.version)

    def needs_dispatcher(self, library: LinkedFile) -> bool:
        return library.role is LinkRole.MODULE or (library.role is not LinkRole.DISPATCHER and self._has_sources)

    def siblings(self, library: LinkedFile) -> list[Path]:
        """The project's separate libraries that this one names in `link`."""
        named = link_entries(self._context, dict.fromkeys(instance.variant for instance in library.instances))
        return [path for name, path in self._separate.items() if f"-l{name}" in named and path != library.path]

    @cached_property
    def _separate(self) -> dict[str, Path]:
        own = (i for i in self._context.expansion.instances if i.source and i.variant.family.shared_library)
        return {lib.instances[0].variant.family.shared_library: lib.path for lib in libraries(self._layout, own)[1:]}

    def _nvcc_flags(self, variant: Variant) -> list[Flag]:
        return with_options_files(self._workspace, flags.parse(variant.options.flags))

    def _variant(self, ready: Ready) -> Variant:
        return self._context.expansion.instances[ready.item.order].variant

    def _dependencies(self, library: LinkedFile) -> list[str]:
        """The libraries of others, and where they are."""
        context, variants = self._context, dict.fromkeys(instance.variant for instance in library.instances)
        nvcc_flags = [self._nvcc_flags(variant) for variant in variants]
        words = [word for word in link_entries(context, variants) if word.removeprefix("-l") not in self._separate]
        found = context.cuda_libraries
        words = [str(found[word[2:]].path) if word[:2] == "-l" and word[2:] in found else word for word in words]
        words += [word for own in dict.fromkeys(tuple(flags.link_flags(own)) for own in nvcc_flags) for word in own]
        if context.torch and any(variant.family.torch for variant in variants):
            words += context.torch.link_flags(
                library.role is LinkRole.MODULE and not library.path.name.endswith(".abi3.so")
            )
        words += [f"-L{folder}{stubs}" for stubs in ("", "/stubs") for folder in context.toolkit.library_dirs]
        if any(map(flags.is_relocatable, nvcc_flags)):
            words.append("-lcudadevrt")
        runtimes = {flags.last_value(own, "-cudart") or "static" for own in nvcc_flags}
        if runtimes - {"none"}:
            words.append("-lcudart" if "shared" in runtimes else "-lcudart_static")
        if "-lcuda" in words:
            words.append(f"-L{self._workspace.argument(self._stub_folder)}")
        return [*words, "-lrt", "-lpthread", "-ldl"]

    @property
    def _stub_folder(self) -> Path:
        return self._workspace.folders.state / "stubs"

    def _write_driver_stub(self) -> None:
        """A toolkit from pip has no stub of the driver. This one is searched last."""
        stub, context = self._stub_folder / "libcuda.so", self._context
        source = stub.with_suffix(".c")
        if not holds(source, text := driver_stub_source(context.toolkit)) or not stub.exists():
            write_if_changed(source, text)
            with replacing(stub) as partial:
                words = ["-x", "c", "-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", source, "-o", partial]
                tool_output([context.host.path, *map(str, words)], context.environ)

    @cached_property
    def cuda_folders(self) -> dict[Path, Path]:
        """Links beside the libraries, by which they find CUDA's in a build folder without naming an absolute path."""
        folders = dict.fromkeys(library.path.parent for library in self._context.cuda_libraries.values())
        return {self._layout.lib / f"{self._layout.library}-cuda{n}": folder for n, folder in enumerate(folders)}

    def _search_paths(self, library: LinkedFile, own: bool) -> list[str]:
        """From the library's folder: to ours, and to CUDA's, both in a build folder and in site-packages."""
        layout, context = self._layout, self._context
        here = library.path.parent if library.role is LinkRole.MODULE else layout.package / "_lib"
        folders = [layout.package / "_lib"] if own else []
        named = link_entries(context, dict.fromkeys(instance.variant for instance in library.instances))
        if used := [name for name in context.cuda_libraries if f"-l{name}" in named]:
            folders += [layout.python / site_folder(name, context.toolkit.version.major) for name in used]
            folders += [layout.package / "_lib" / link.name for link in self.cuda_folders]
        return [f"$ORIGIN/{os.path.relpath(f, here)}".removesuffix("/.") for f in dict.fromkeys(folders)]

    def check_dependencies(self, library: LinkedFile) -> None:
        """Link nothing with the library's flags, so that a missing library shows before the compiles."""
        words, workspace = self._dependencies(library), self._workspace
        if link_entries(self._context, dict.fromkeys(instance.variant for instance in library.instances)):
            if "-lcuda" in words:
                self._write_driver_stub()
            output = workspace.argument(workspace.folders.scratch / "dependencies.so")
            result = run_tool(
                [self._context.host.path, "-shared", "-o", output, *words], workspace.environ, workspace.root
            )
            if result.returncode and re.search("cannot find|unable to find|No such file", result.stdout):
                raise ToolFailed(f"{workspace.argument(library.path)} could not be linked", result.stdout)

    def _flags(self, library: LinkedFile) -> list[str]:
        words = ["-Wl,--as-needed", "-Wl,--exclude-libs,libcudart_static.a"]
        if library.role is not LinkRole.MODULE:
            # A module leaves Python's own functions to the interpreter.
            words += ["-Wl,--no-undefined", f"-Wl,-soname,{library.path.name}"]
        own = [*self.siblings(library), *([self._dispatcher] if self.needs_dispatcher(library) else [])]
        words += map(self._workspace.argument, own)
        words += [word for path in self._search_paths(library, bool(own)) for word in ("-Xlinker", f"-rpath={path}")]
        return words + self._dependencies(library)

    def _fingerprint(self, library: LinkedFile, objects: Sequence[Ready]) -> str:
        context = self._context
        source = self._dispatcher_source if library.role is LinkRole.DISPATCHER else ""
        contents = [ready.stored.receipt.sha256 for ready in objects]
        variables = [context.environ.get(name) for name in _LINK_VARIABLES]
        return digest(
            context.toolkit.identity, context.host.identity, self._flags(library), variables, source, contents
        )

    def _receipt(self, path: Path) -> Path:
        return self._workspace.folders.state / "links" / f"{digest(path.relative_to(self._layout.build).parts)}.json"

    def why_stale(self, library: LinkedFile, objects: Sequence[Ready] | None) -> str | None:
        receipt, now = read_state(self._receipt(library.path), FORMAT), stamp(library.path)
        if now is None:
            return "it does not exist"
        if objects is None:
            return "one of its objects must be compiled"
        if receipt.get("file") != now[1:3] or not isinstance(receipt.get("inputs"), dict):
            return "it changed after it was linked, or the inputs of that link are unknown"
        if receipt.get("fingerprint") != self._fingerprint(library, objects):
            return "its objects or link flags changed"
        changed = (path for path, seen in receipt["inputs"].items() if stamp(self._context.root / path) != seen)
        return next((f"{path} changed" for path in changed), None)

    def _run(self, command: Sequence[str], library: LinkedFile, environ: Mapping[str, str] | None = None) -> None:
        workspace = self._workspace
        self._echo(" ".join(command))
        environ = {**(environ or workspace.environ), "TMPDIR": workspace.argument(workspace.folders.scratch)}
        result = run_tool(command, environ, workspace.root)
        if result.returncode:
            raise ToolFailed(f"linking {workspace.argument(library.path)} failed", result.stdout)

    def _with_device_link(self, library: LinkedFile, objects: Sequence[Ready], output: str) -> list[str]:
        """The objects' paths, and after them the result of their device link if they need one."""
        context, paths = self._context, [self._workspace.argument(ready.stored.object) for ready in objects]
        variants = dict.fromkeys(map(self._variant, objects))
        relocatable = [v for v in variants if v.targets and flags.is_relocatable(self._nvcc_flags(v))]
        if not relocatable:
            return paths
        targets = merge(target for variant in relocatable for target in variant.targets)
        parsed = [flag for variant in relocatable for flag in self._nvcc_flags(variant)]
        command, environ = device_link(self._workspace, targets, parsed, (context.root / output).parent)
        command += ["--keep", "--keep-dir", os.path.dirname(output), "-o", output]
        command += [path for path, ready in zip(paths, objects, strict=True) if self._variant(ready) in relocatable]
        self._run(command + device_link_inputs(self._dependencies(library)), library, environ)
        return [*paths, output]

    def _objects(self, library: LinkedFile, objects: Sequence[Ready], scratch: str) -> list[str]:
        """Launchers of different families or flags are first linked apart, with all but their entries made local.

        One template has the same weak symbol in each, and a single link would keep only one of them.
        """
        by_variant: dict[object, list[Ready]] = defaultdict(list)
        for ready in objects:
            variant = self._variant(ready)
            by_variant[variant.family.name, variant.options].append(ready)
        if library.role is not LinkRole.ARCH or len(by_variant) == 1:
            return self._with_device_link(library, objects, f"{scratch}/device.o")
        paths = []
        for number, alike in enumerate(by_variant.values()):
            part, root = f"{scratch}/part{number}", self._context.root
            inputs = self._with_device_link(library, alike, f"{part}-device.o")
            (root / f"{part}.objects").write_text(response_file(inputs))
            entries = (entry_symbol(self._layout.library, ready.item.name) for ready in alike)
            (root / f"{part}.entries").write_text("\n".join([*entries, "__cudaRegisterLinkedBinary*", ""]))
            command = [self._context.host.path, "-r", "-nostdlib", "-Wl,--force-group-allocation", "-o", f"{part}.o"]
            self._run([*command, f"@{part}.objects"], library)
            self._run(
                [
                    self._context.host.programs["objcopy"],
                    "--wildcard",
                    f"--keep-global-symbols={part}.entries",
                    f"{part}.o",
                ],
                library,
            )
            paths.append(f"{part}.o")
        return paths

    def _own_inputs(self, library: LinkedFile, scratch: str) -> list[str]:
        if library.role is LinkRole.DISPATCHER:
            source = self._workspace.folders.sources / "dispatcher.c"
            write_if_changed(source, self._dispatcher_source)
            return ["-O1", "-fPIC", "-fvisibility=hidden", "-x", "c", self._workspace.argument(source), "-x", "none"]
        if library.role is not LinkRole.ARCH:
            return []
        # Weak template symbols are the same in every architecture's library, and must not bind across them.
        exported = "".join(f"  {entry_symbol(self._layout.library, i.name)};\n" for i in library.instances)
        (self._context.root / scratch / "exports.map").write_text(f"{{\nglobal:\n{exported}local: *;\n}};\n")
        return ["-Xlinker", f"--version-script={scratch}/exports.map"]

    @cached_property
    def _writes_depfile(self) -> bool:
        """GNU ld does since 2.35. With an older one, nothing shows that a library is current."""
        context = self._context

        def ask() -> tuple[bool, list[str]]:
            said = run_tool([context.host.path, "-Wl,--help"], context.environ).stdout
            return "--dependency-file" in said, [shutil.which("ld") or "ld"]

        return self._workspace.probes.recall(("linker depfile", context.host.identity), bool, ask)

    def _stamps(self, paths: Iterable[str], began_ns: int) -> dict[str, list[int] | None]:
        """A file that changed during the link gets a stamp that no file has."""
        root, workspace = self._context.root, self._workspace
        ours = (str(workspace.folders.internal), str(workspace.folders.object_root), str(self._dispatcher))
        stamps = {path: stamp(root / path) for path in paths if not str(root / path).startswith(ours)}
        return {path: [] if seen and seen[0] >= began_ns else seen for path, seen in stamps.items()}

    def _drop_added_search_paths(self, file: Path, library: LinkedFile, link_flags: Sequence[str]) -> None:
        """conda's compilers add their environment's folder to every link."""
        asked = re.split("[ ,:=]", " ".join([*link_flags, self._workspace.environ.get("LD_RUN_PATH", "")]))
        folders = dynamic_needs(file).search_paths
        kept = [folder for folder in folders if folder.split()[0] in asked or f"-R{folder}" in asked]
        if len(kept) == len(folders):
            return
        fetcher = self._context.compilers.locator.fetcher
        try:
            patchelf = Patchelf(fetcher.patchelf(), self._workspace.environ)
        except KilnError as error:
            fetcher.notify(
                f"{library.path.name} keeps the compiler's own search path, so it cannot be shipped: {error}"
            )
        else:
            patchelf.set_search_paths(file, kept)

    def link(self, library: LinkedFile, objects: Sequence[Ready]) -> None:
        workspace = self._workspace
        folder = workspace.folders.scratch / f"link-{digest(str(library.path.relative_to(self._layout.build)))[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        scratch, fingerprint = workspace.argument(folder), self._fingerprint(library, objects)
        began_ns, is_static = folder.stat().st_ctime_ns, library.path.suffix == ".a"
        (folder / "objects").write_text(response_file(self._objects(library, objects, scratch)))
        words = self._flags(library)
        if "-lcuda" in words:
            self._write_driver_stub()
        with replacing(library.path) as partial:
            output = workspace.argument(partial)
            if is_static:
                command = [self._context.host.programs["ar"], "qcsD", output, f"@{scratch}/objects"]
            else:
                command = [self._context.host.path, "-shared", "-o", output, *self._own_inputs(library, scratch)]
                command += [f"@{scratch}/objects", *words]
                if self._writes_depfile:
                    command += ["-Xlinker", f"--dependency-file={scratch}/link.d"]
            self._run(command, library)
            if not is_static:
                self._drop_added_search_paths(partial, library, words)
        inputs = None
        if is_static or self._writes_depfile:
            read = [] if is_static else parse_link_depfile(os.fsdecode((folder / "link.d").read_bytes()))
            searched = library_candidates(words, workspace.environ.get("LIBRARY_PATH", "").split(os.pathsep))
            inputs = self._stamps([*read, *searched], began_ns)
        shutil.rmtree(folder)
        file = (stamp(library.path) or [])[1:3]
        write_state(self._receipt(library.path), FORMAT, fingerprint=fingerprint, file=file, inputs=inputs)
