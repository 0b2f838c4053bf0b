"""Why a kernel could not be selected or launched."""


class KernelError(RuntimeError):
    """The base of this package's errors."""


class Excluded(KernelError):
    """The manifest excludes the instance on this GPU's architecture."""


class NotBuilt(KernelError):
    """The instance was not precompiled, and cannot be compiled on demand."""


class CompileError(NotBuilt):
    """Compiling the instance on demand failed."""


class WrongGpu(KernelError):
    """Nothing that was built runs on this GPU and driver."""


class NoGpu(KernelError):
    """There is no driver, or no such device."""


class NoGradient(KernelError):
    """A gradient was asked of a call that has none."""


class LaunchError(KernelError):
    """The launcher returned a nonzero `status`, or threw an exception with this `message`."""

    def __init__(self, instance: str, status: int, message: str = "") -> None:
        super().__init__(instance, status, message)
        self.instance, self.status, self.message = instance, status, message

    def __str__(self) -> str:
        return f"{self.instance}: {self.message}" if self.message else f"{self.instance} returned status {self.status}"
