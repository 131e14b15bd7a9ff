"""The few CUDA driver calls that the runtime makes, on one GPU and one stream."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qrun._errors import RunError
from qrun._plan import Kernel

Bytes = NDArray[np.uint8]
Handle = Any
_PROCESSORS, _INTEGRATED, _MAJOR, _MINOR = 16, 18, 75, 76  # of CUdevice_attribute
_OLDEST_RELEASE = 12000


def capabilities() -> list[int]:
    """Each GPU's compute capability, such as 90. Empty with no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    value = ctypes.c_int()
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(value)):
        return []

    def attribute(code: int, device: int) -> int:
        return 0 if library.cuDeviceGetAttribute(ctypes.byref(value), code, device) else value.value

    return [attribute(_MAJOR, device) * 10 + attribute(_MINOR, device) for device in range(value.value)]


def processors(index: int) -> int:
    """Of a GPU that `capabilities` has found."""
    return _attribute(_PROCESSORS, index)


def release() -> int:
    """The newest release of CUDA that the driver supports, such as 12090."""
    value = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(value))
    return value.value


def release_text(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _attribute(code: int, index: int) -> int:
    value = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), code, index)
    return value.value


class Driver:
    """Copies and launches are queued in order, and return at once."""

    def __init__(self, index: int) -> None:
        found = capabilities()
        if not found:
            raise RunError(
                "This artifact needs an NVIDIA GPU, and none was found. Check the driver with nvidia-smi, "
                "or compile the model with --target cpu."
            )
        if index >= len(found):
            raise RunError(f"There is no GPU {index}. Choose from cuda:0 to cuda:{len(found) - 1}.")
        self.cuda = release()
        if self.cuda < _OLDEST_RELEASE:
            raise RunError(
                f"qrun needs CUDA {release_text(_OLDEST_RELEASE)}, but the NVIDIA driver supports "
                f"{release_text(self.cuda)}. Install driver 525 or later, or use --device cpu."
            )
        try:
            from cuda.bindings import driver
        except ImportError:
            raise RunError(
                "Running on a GPU needs the driver's bindings. Run: pip install 'cuda-bindings==12.9.*'"
            ) from None
        self._api = driver
        self._undo: list[tuple[str, Handle]] = []
        self.capability, self.processors = found[index], processors(index)
        self.integrated = bool(_attribute(_INTEGRATED, index))  # its memory is the host's
        device = self._call("cuDeviceGet", index)
        self.name: str = self._call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self._undo.append(("cuDevicePrimaryCtxRelease", device))
        self.enter()
        self._stream = self._create("cuStreamCreate", "cuStreamDestroy", 1)

    @property
    def stream(self) -> int:
        return int(self._stream)

    def enter(self) -> None:
        """Make this GPU the calling thread's."""
        self._call("cuCtxSetCurrent", self._context)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = self._call("cuMemGetInfo")
        return free, total

    def allocate(self, size: int) -> int:
        return int(self._create("cuMemAlloc", "cuMemFree", size))

    def allocate_pinned(self, size: int) -> Bytes:
        address = self._create("cuMemHostAlloc", "cuMemFreeHost", size, 0)
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(int(address))), np.uint8)

    def zero(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size, self._stream)

    def upload(self, address: int, data: NDArray[Any]) -> None:
        self._call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, self._stream)

    def download(self, data: NDArray[Any], address: int) -> None:
        self._call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.nbytes, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def load(self, folder: Path, kernel: Kernel) -> Handle:
        """Its file is a cubin, or PTX for the driver to compile. Several threads may load at once."""
        self.enter()
        module = self._create("cuModuleLoadData", "cuModuleUnload", (folder / kernel.file).read_bytes() + b"\0")
        function = self._call("cuModuleGetFunction", module, kernel.symbol.encode())
        attributes = self._api.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
        if kernel.shared_percent:
            share = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self._call("cuFuncSetAttribute", function, share, kernel.shared_percent)
        return function

    def tensor_map(self, address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
        """Describe 16-bit rows to the copy engine, in swizzled boxes of 64 columns."""
        api = self._api
        description = self._call(
            "cuTensorMapEncodeTiled",
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [api.cuuint64_t(row_bytes // 2), api.cuuint64_t(rows)],
            [api.cuuint64_t(row_bytes)],
            [api.cuuint32_t(64), api.cuuint32_t(box_rows)],
            [api.cuuint32_t(1), api.cuuint32_t(1)],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(description.getPtr(), 128)

    def configure(self, kernel: Kernel, grid: Sequence[int], overlap: bool) -> Handle:
        config, attribute = self._api.CUlaunchConfig(), self._api.CUlaunchAttribute()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, self._stream
        attribute.id = self._api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        if overlap:  # older cards know nothing of it
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def launch(self, function: Handle, config: Handle, parameters: int) -> None:
        """`parameters` is the address of an array that points to each one."""
        self._call("cuLaunchKernelEx", config, function, parameters, 0)

    def capture(self, launch_all: Callable[[], None]) -> Handle:
        """Record launches as a graph, without running them. The caller must `discard` it."""
        self._call("cuStreamBeginCapture", self._stream, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch_all()
        finally:
            graph = self._call("cuStreamEndCapture", self._stream)
        executable = self._call("cuGraphInstantiate", graph, 0)
        self._call("cuGraphDestroy", graph)
        return executable

    def replay(self, graph: Handle) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def discard(self, graph: Handle) -> None:
        self._api.cuGraphExecDestroy(graph)

    def event(self) -> Handle:
        return self._create("cuEventCreate", "cuEventDestroy", self._api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def record(self, event: Handle) -> None:
        self._call("cuEventRecord", event, self._stream)

    def wait(self, event: Handle | None = None) -> None:
        """Block until an event, or until everything queued is done."""
        if event is None:
            self._call("cuStreamSynchronize", self._stream)
        else:
            self._call("cuEventSynchronize", event)

    def close(self) -> None:
        if self._undo:
            with suppress(RunError):  # after a fault every call fails, and there is nothing more to do
                self.enter()
                self.wait()
        while self._undo:
            destructor, handle = self._undo.pop()
            getattr(self._api, destructor)(handle)

    def _create(self, constructor: str, destructor: str, *arguments: object) -> Handle:
        handle = self._call(constructor, *arguments)
        self._undo.append((destructor, handle))
        return handle

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            remedy = {
                "CUDA_ERROR_OUT_OF_MEMORY": " Free some GPU memory, or lower --gpu-memory-utilization.",
                "CUDA_ERROR_INVALID_IMAGE": " The driver may be older than the artifact's toolchain: update it.",
            }
            raise RunError(f"The GPU reported {status.name} in {name}.{remedy.get(status.name, '')}")
        return results[0] if len(results) == 1 else results
