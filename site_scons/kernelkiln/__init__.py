"""kernelkiln builds large CUDA kernel libraries. Pass `generate` to SCons as a tool."""

__version__ = "0.10.0"
__all__ = ["exists", "generate"]


def generate(env: object) -> None:
    """Add `KernelLibrary` and `KernelObjects` to an SCons environment."""
    from kernelkiln.base.collector import lasting_objects

    with lasting_objects():
        from kernelkiln.scons.tool import install

    install(env)


def __getattr__(name: str) -> object:
    """`kernelkiln.torch` imports PyTorch, so it is loaded only when it is named."""
    if name == "torch":
        import importlib

        return importlib.import_module("kernelkiln.torch")
    raise AttributeError(f"module 'kernelkiln' has no attribute '{name}'")


def exists(env: object) -> bool:
    """The tool is always available: it finds or fetches a toolkit when it needs one."""
    return True
