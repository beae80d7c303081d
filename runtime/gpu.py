"""An NVIDIA GPU as its driver describes it, and whether a library can run on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from runtime.errors import BackendError
from runtime.optional import require

NON_BLOCKING = 1  # the flag of a stream that never waits for the host program's default stream
_FIRST_DRIVERS = {12: 525, 13: 580}  # of each major version of CUDA
_TURING = 75


class Driver:
    """CUDA's driver API, with failures as exceptions."""

    def __init__(self, extra: str = "gpu") -> None:
        self.api = require("cuda.bindings.driver", extra)

    def call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function} returned {status!r}")
        return results[0] if results else None


class Gpu(Driver):
    """`capability` is 86 for compute capability 8.6, and `cuda` is the newest major version that the driver runs."""

    def __init__(self, number: int = 0, extra: str = "gpu") -> None:
        super().__init__(extra)
        self.number = number
        try:
            self.call("cuInit", 0)
        except Exception as error:  # without a driver, the type depends on the version of cuda-bindings
            raise BackendError("There is no NVIDIA GPU with a working driver on this machine.") from error
        if not 0 <= number < (count := self.call("cuDeviceGetCount")):
            raise BackendError(f"There is no GPU number {number}: the driver sees {count}.")
        attributes = self.api.CUdevice_attribute
        self.name: str = self.call("cuDeviceGetName", 128, number).partition(b"\0")[0].decode()
        self.capability: int = sum(
            weight * self.call("cuDeviceGetAttribute", attribute, number)
            for weight, attribute in (
                (10, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (1, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            )
        )
        self.cuda, self._minor = divmod(self.call("cuDriverGetVersion") // 10, 100)

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10}, driver for CUDA {self.cuda}.{self._minor})"

    @property
    def runs_cuda_13(self) -> bool:
        return self.cuda >= 13 and self.capability >= _TURING

    def check_cuda(self, library: str, major: int, fix: str) -> None:
        """Raise unless a library that was built for CUDA `major` can run here. `fix` installs its CUDA 12 build."""
        if self.cuda < major:
            driver = f"Upgrade the NVIDIA driver to {_FIRST_DRIVERS.get(major, 'the newest')} or later"
            raise BackendError(
                f"This {library} needs CUDA {major}, and the GPU is {self}. "
                f"{driver}{f', or {fix}' if self.cuda >= 12 else '.'}"
            )
        if major >= 13 and not self.runs_cuda_13:
            raise BackendError(f"This {library} needs CUDA {major}, which does not support {self}. Instead, {fix}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use the GPU from this thread, and leave the thread's own CUDA state as it was."""
        self.call("cuCtxPushCurrent", _primary_context(self.api, self.number))
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")


@cache
def _primary_context(_api: Any, number: int) -> Any:
    """The context that the whole process shares. It is never released: the host program may be using it."""
    return Driver().call("cuDevicePrimaryCtxRetain", number)
