"""The CUDA driver, through cuda-python. No other module imports it."""

import ctypes
import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from cuda.bindings import driver as cuda

from ..specs.rows import Parameter
from .cubin import Cubin

SUCCESS = cuda.CUresult.CUDA_SUCCESS
ZERO = ctypes.c_int64(0)
launch_kernel = cuda.cuLaunchKernelEx


def checked(result: tuple[Any, ...], doing: str) -> Any:
    if result[0] != SUCCESS:
        raise RuntimeError(f"cutenorm: the CUDA driver reported {result[0].name} while {doing}")
    return result[1] if len(result) > 1 else None


def ensure_context(device_index: int) -> None:
    """Makes the device's primary context current if the thread has none.

    A thread in which torch has not yet called CUDA has no current context.
    """
    if not int(checked(cuda.cuCtxGetCurrent(), "reading the context")):
        device = checked(cuda.cuDeviceGet(device_index), "finding the device")
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device), "making a context")), "setting it")


def capture_tail(stream: int) -> tuple[int, ...] | None:
    """Returns a stream's capture and the nodes that its next launch will follow, or None if it is not
    being captured.
    """
    result = cuda.cuStreamGetCaptureInfo(stream)
    if checked(result, "asking about a stream") != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    return int(result[2]), *map(int, result[4] or ())


def ends_with_split_k(tail: tuple[int, ...]) -> bool:
    """Tests whether a capture's last node is the kernel in which cuBLAS adds up the parts of a split-K product."""
    if len(tail) != 2:
        return False
    node = cuda.CUgraphNode(tail[1])
    if cuda.cuGraphNodeGetType(node) != (SUCCESS, cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL):
        return False
    try:
        parameters = checked(cuda.cuGraphKernelNodeGetParams(node), "reading a node")
        name = cuda.cuFuncGetName(parameters.func) if int(parameters.func) else cuda.cuKernelGetName(parameters.kern)
        return b"splitKreduce" in checked(name, "naming a kernel")
    except RuntimeError:  # Drivers before CUDA 12.3 name no kernel.
        return False


def driver_version() -> str:
    version = checked(cuda.cuDriverGetVersion(), "reading its version")
    return f"{version // 1000}.{version % 1000 // 10}"


class Kernel:
    """A cubin, loaded into the current context for the life of the process."""

    def __init__(self, cubin: Cubin, threads: int, cluster: int, most_shared_memory: int) -> None:
        self.threads, self.cluster, self.shared_memory = threads, cluster, cubin.shared_memory
        if cubin.cuda_major > float(driver_version()):
            raise RuntimeError(
                f"cutenorm: this kernel was compiled for CUDA {cubin.cuda_major}, and the driver runs up to CUDA "
                f"{driver_version()}. Update the driver, or compile with the CUDA 12 build of nvidia-cutlass-dsl."
            )
        doing = f"loading a kernel that was compiled for CUDA {cubin.cuda_major}, with a driver for {driver_version()}"
        module = checked(cuda.cuModuleLoadData(cubin.image), doing)
        self.function = checked(cuda.cuModuleGetFunction(module, cubin.symbol.encode()), doing)
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(self.function, limit, most_shared_memory), "allowing shared memory")

    def configuration(self, dependent: bool, shared_memory: int) -> Any:
        """Returns a launch configuration.

        Each block gets the shared memory that the kernel needs, or `shared_memory` bytes if that is more.
        """
        attributes = []
        if dependent:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            attributes.append(attribute)
        if self.cluster > 1:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = self.cluster, 1, 1
            attributes.append(attribute)
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = max(self.shared_memory, shared_memory)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def resident_clusters(self, multiprocessors: int, shared_memory: int) -> int:
        """Returns how many clusters (blocks, where there are none) can run at once."""
        config = self.configuration(False, shared_memory)
        if self.cluster > 1:
            return checked(cuda.cuOccupancyMaxActiveClusters(self.function, config), "asking for the occupancy")
        blocks = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, self.threads, config.sharedMemBytes)
        return multiprocessors * checked(blocks, "asking for the occupancy")


class Launcher:
    """A kernel's argument buffer and launch configuration. It belongs to one thread."""

    def __init__(self, kernel: Kernel, config: Any, parameters: Sequence[Parameter], addresses: int) -> None:
        """The first `addresses` parameters change with each launch, and the others only with the tensors' sizes."""
        codes = "".join(code for _, code in parameters)
        self.buffer = ctypes.create_string_buffer(struct.calcsize(codes))
        starts = accumulate(map(struct.calcsize, codes[:-1]), initial=ctypes.addressof(self.buffer))
        self.table = (ctypes.c_void_p * len(codes))(*starts)
        self.table_address = ctypes.addressof(self.table)
        self.pack_addresses = struct.Struct(f"{addresses}Q").pack_into
        self.pack_values = partial(struct.Struct(f"={codes[addresses:]}").pack_into, self.buffer, 8 * addresses)
        self.function, self.config, self.stream = kernel.function, config, 0
        self.setting: Sequence[float] = ()
        self.names = [name for name, _ in parameters]

    def with_zero(self, name: str) -> "Launcher":
        """Makes one parameter 0 in every launch, whatever its setting says."""
        self.table[self.names.index(name)] = ctypes.addressof(ZERO)
        return self

    @property
    def uncaptured(self) -> "Launcher":
        """Returns the launcher for the default stream, which cannot be captured."""
        return self

    def launch(self, addresses: Sequence[int], setting: Sequence[float], stream: int) -> None:
        """Launches the kernel. `setting` is the grid's two sizes, and then the other parameters."""
        if setting is not self.setting:
            self.config.gridDimX, self.config.gridDimY, *values = self.setting = setting
            self.pack_values(*values)
        if stream != self.stream:
            self.config.hStream, self.stream = cuda.CUstream(stream), stream
        self.pack_addresses(self.buffer, 0, *addresses)
        result = launch_kernel(self.config, self.function, self.table_address, 0)
        if result[0] is not SUCCESS:
            checked(result, "launching a kernel")


class SelectiveLauncher:
    """In a CUDA graph, uses its first launcher only behind a kernel that is known to signal early.

    On an H200, dependent launch saves a small norm 0.3 to 0.7 us behind another of ours, and about 0.8 us behind
    cuBLAS's split-K reduction. Behind a plain GEMM or a pointwise kernel it costs 0.2 us.
    """

    last_tail: tuple[int, ...] | None = None  # Threads may race on it: that picks a slower launch, never a wrong one.

    def __init__(self, dependent: Launcher, ordinary: Launcher) -> None:
        self.dependent, self.ordinary, self.uncaptured = dependent, ordinary, dependent

    def launch(self, addresses: Sequence[int], setting: Sequence[float], stream: int) -> None:
        tail = capture_tail(stream)
        pays = tail is None or tail == SelectiveLauncher.last_tail or ends_with_split_k(tail)
        (self.dependent if pays else self.ordinary).launch(addresses, setting, stream)
        if tail:
            SelectiveLauncher.last_tail = capture_tail(stream)
