"""A trainer's own use of CUDA, straight on the driver: PyTorch does not run on the simulator."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int32, c_size_t, c_void_p, py_object

import numpy as np

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32)]


def described_by(capsule):
    return _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))


def cuda(function, *arguments):
    result = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert result == 0, f"{function} gave {result}"


def gpu_count():
    count = c_int()
    cuda("cuInit", 0)
    cuda("cuDeviceGetCount", byref(count))
    return count.value


class Stream:
    def __init__(self, gpu):
        self.gpu, self._context, handle = gpu, c_void_p(), c_void_p()
        cuda("cuInit", 0)
        cuda("cuDevicePrimaryCtxRetain", byref(self._context), gpu)
        self.call("cuStreamCreate", byref(handle), 1)
        self.handle = handle.value

    def call(self, function, *arguments):
        cuda("cuCtxSetCurrent", self._context)
        cuda(function, *arguments)

    def copy(self, to, source, size):
        self.call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), self._pointer())

    def read(self, address, like):
        values = np.empty_like(like)
        self.copy(values.ctypes.data, address, values.nbytes)
        self.call("cuStreamSynchronize", self._pointer())
        return values

    def _pointer(self):
        return c_void_p(self.handle)


class Array:
    """As of CuPy or JAX. Its upload is still in the stream when it is returned."""

    def __init__(self, stream, values):
        self._stream, self._like, address = stream, np.ascontiguousarray(values), c_void_p()
        stream.call("cuMemAlloc_v2", byref(address), c_size_t(self._like.nbytes))
        self.address, self.asked_for_stream = address.value, None
        stream.copy(self.address, self._like.ctypes.data, self._like.nbytes)

    def tolist(self):
        return self._stream.read(self.address, self._like).tolist()

    def __dlpack_device__(self):
        return 2, self._stream.gpu

    def __dlpack__(self, stream=None):
        self.asked_for_stream = stream
        capsule = self._like.__dlpack__()
        head = described_by(capsule)
        head.data, (head.device_type, head.device_id) = self.address, self.__dlpack_device__()
        return capsule
