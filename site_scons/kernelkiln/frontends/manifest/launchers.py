"""The code that is generated for an instance."""

import functools

from kernelkiln.frontends.manifest.instances import Instance, Variant
from kernelkiln.frontends.manifest.options import Options
from kernelkiln.model.items import generated_place

THREW_STATUS = -32768
# The dispatcher keeps the message. An architecture's library does not link it, and finds it only if it is loaded.
# The one in its own folder comes first, since a process may hold several versions of a library. That path
# is spelled out: glibc would remember "$ORIGIN/…" as a name of the first library that it led to.
_THROWN = """\
#include <dlfcn.h>
#include <exception>
inline int kernelkiln_thrown() {
  const char* kernelkiln_what = "an exception that is no std::exception";
  try {
    throw;
  } catch (const std::exception& kernelkiln_error) {
    kernelkiln_what = kernelkiln_error.what();
  } catch (...) {
  }
  Dl_info kernelkiln_self;
  void* kernelkiln_library = nullptr;
  if (dladdr(reinterpret_cast<void*>(&kernelkiln_thrown), &kernelkiln_self)) {
    const char* kernelkiln_file = kernelkiln_self.dli_fname;
    const char* kernelkiln_slash = __builtin_strrchr(kernelkiln_file, '/');
    char kernelkiln_path[4400];
    __builtin_snprintf(kernelkiln_path, sizeof kernelkiln_path, "%.*slibLIBRARY.so",
                       kernelkiln_slash ? int(kernelkiln_slash - kernelkiln_file + 1) : 0, kernelkiln_file);
    kernelkiln_library = dlopen(kernelkiln_path, RTLD_NOW | RTLD_NOLOAD);
  }
  if (!kernelkiln_library) kernelkiln_library = dlopen("libLIBRARY.so", RTLD_NOW | RTLD_NOLOAD);
  if (kernelkiln_library) {
    if (void* kernelkiln_keep = dlsym(kernelkiln_library, "kernelkiln_keep_error")) {
      reinterpret_cast<void (*)(const char*)>(kernelkiln_keep)(kernelkiln_what);
    }
    dlclose(kernelkiln_library);
  }
  return STATUS;
}
"""


def entry_symbol(library: str, instance_name: str) -> str:
    return f"{library}_{instance_name}"


@functools.cache
def _catches(options: Options) -> bool:
    return "-noeh" not in " ".join(options.flags) and "no-exceptions" not in " ".join(options.flags)


def preamble(library: str, variant: Variant) -> str:
    family = variant.family
    names = (header if header.startswith("<") else f'"{header}"' for header in family.headers)
    text = "".join(f"#include {name}\n" for name in names)
    if _catches(variant.options):
        text += _THROWN.replace("STATUS", str(THREW_STATUS)).replace("LIBRARY", library)
    return text


def launcher_text(library: str, instance: Instance) -> str:
    params = instance.variant.family.params
    declarations = ", ".join(param.declaration for param in params)
    arguments = ", ".join(param.name for param in params)
    # The body's first line is line 1, unless it is a directive.
    gap = "\n" if instance.body.lstrip().startswith("#") else " "
    head = (
        f'extern "C" __attribute__((visibility("default"))) int {entry_symbol(library, instance.name)}({declarations})'
    )
    statement = f"return {instance.call}({arguments});"
    if _catches(instance.variant.options):
        statement = f"try {{ {statement} }} catch (...) {{ return kernelkiln_thrown(); }}"
    return (
        f'#line 1 "{generated_place(instance.name)}"\n'
        f"namespace kernelkiln_{instance.name} {{{gap}{instance.body}\n"
        f"{head};\n{head} {{\n  {statement}\n}}\n}}\n"
    )
