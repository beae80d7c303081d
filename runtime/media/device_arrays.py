"""Arrays that another library holds on a GPU, taken through DLPack or the CUDA array interface."""

import ctypes
import math
import weakref
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from runtime.errors import ImageError
from runtime.gpu import NON_BLOCKING, Driver, Gpu

_DLPACK_ON_HOST = (1, 3)  # plain and pinned memory
_DLPACK_ON_GPU = (2, 13)  # CUDA's device memory and its managed memory
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_DEFAULT_STREAM = 1


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DlTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """uint8 values on a GPU, which their producer has finished writing."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int
    owner: object  # keeps the memory alive
    bgr: bool = False

    @property
    def _span(self) -> tuple[int, int]:
        """The lowest address and the number of bytes from there to the highest."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + 1

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "DeviceArray":
        address = self.address + top * self.strides[0] + left * self.strides[1]
        return replace(self, address=address, shape=(bottom - top, right - left, *self.shape[2:]))

    def copy(self) -> "DeviceArray":
        """A finished copy on the same GPU."""
        (gpu, stream), (start, size) = side_stream(self.device), self._span
        room = pooled(self.device, size)
        with gpu.current():
            gpu.call("cuMemcpyDtoDAsync", room.address, start, size, stream)
            gpu.call("cuStreamSynchronize", stream)
        return replace(self, address=room.address + self.address - start, owner=room.owner)

    def download(self) -> np.ndarray:
        (gpu, stream), (start, size) = side_stream(self.device), self._span
        host = np.empty(size, np.uint8)
        with gpu.current():
            gpu.call("cuMemcpyDtoHAsync", host.ctypes.data, start, size, stream)
            gpu.call("cuStreamSynchronize", stream)
        return np.ndarray(self.shape, np.uint8, host, self.address - start, self.strides)


class _Owner:
    """Stands for memory that is freed when nothing refers to this any more."""


def pooled(device: int, size: int) -> DeviceArray:
    """Bytes for work on the side stream. They come from a pool, since freeing any other memory stalls the GPU."""
    gpu, stream = side_stream(device)
    with gpu.current():
        address = int(gpu.call("cuMemAllocAsync", size, stream))
    weakref.finalize(owner := _Owner(), _free, gpu, stream, address).atexit = False
    return DeviceArray(address, (size,), (1,), device, owner)


def _free(gpu: Gpu, stream: int, address: int) -> None:
    with gpu.current():
        gpu.call("cuMemFreeAsync", address, stream)


def side_stream(device: int) -> tuple[Gpu, int]:
    """A GPU, and a stream on it for work that belongs to no lane."""
    return _made_once(Driver().api, device)


@cache
def _made_once(_api: Any, device: int) -> tuple[Gpu, int]:
    with (gpu := Gpu(device)).current():
        return gpu, int(gpu.call("cuStreamCreate", NON_BLOCKING))


def _dlpack_place(array: Any) -> int:
    return array.__dlpack_device__()[0] if hasattr(array, "__dlpack_device__") else 0


def _speaks_dlpack(array: Any) -> bool:
    return _dlpack_place(array) in _DLPACK_ON_GPU


def on_host(array: Any) -> bool:
    """Whether this is an array in the host's memory, such as NumPy's or a PyTorch tensor on the CPU."""
    return isinstance(array, np.ndarray) or _dlpack_place(array) in _DLPACK_ON_HOST


def on_device(array: object) -> bool:
    return isinstance(array, DeviceArray) or _speaks_dlpack(array) or hasattr(array, "__cuda_array_interface__")


def device_array(array: Any) -> DeviceArray:
    """Wait for the work that makes `array`, and for nothing else on the GPU.

    Call this from the producer's thread: PyTorch and CuPy answer DLPack for that thread's current stream.
    """
    if isinstance(array, DeviceArray):
        return array
    if _speaks_dlpack(array):  # first, since PyTorch's array interface names no stream
        device = int(array.__dlpack_device__()[1])
        gpu, stream = side_stream(device)
        with gpu.current():  # PyTorch exports only from the current device
            owner = array.__dlpack__(stream=stream)  # the producer makes our stream wait for its own
        held = _capsule_pointer(owner, b"dltensor").contents
        address, shape, dtype = held.data + held.offset, held.shape[: held.ndim], _DLPACK_KINDS.get(held.kind, "")
        dtype, strides = f"{dtype}{held.bits}", held.strides[: held.ndim] if held.strides else None
    else:
        owner, described, driver = array, array.__cuda_array_interface__, Driver()
        address, shape, dtype = described["data"][0], described["shape"], np.dtype(described["typestr"]).name
        strides, stream = described.get("strides"), described.get("stream", _DEFAULT_STREAM)
        ordinal = driver.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        device = int(driver.call("cuPointerGetAttribute", ordinal, address)) if address else 0
    if dtype != "uint8":
        raise ImageError(f"An image on a GPU must be uint8, not {dtype}. Scale it to 0-255 and convert it.")
    if stream is not None:
        with (gpu := side_stream(device)[0]).current():
            gpu.call("cuStreamSynchronize", stream)
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return DeviceArray(address, tuple(shape), tuple(strides), device, owner)
