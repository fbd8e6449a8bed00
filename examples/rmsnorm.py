"""A whole RMSNorm for bf16 in plain CuTe, launched through cuda-python. `python -m examples.rmsnorm` times it."""

import ctypes
import tempfile
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver
from cutlass import AddressSpace, BFloat16, Constexpr, Float32, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

THREADS, WARPS, VECTOR = 256, 8, 8  # A vector is the 16 bytes that one load moves.


def row_at(address: Int64, columns: int) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(BFloat16, address, AddressSpace.gmem, assumed_align=16), columns)


@cute.kernel
def kernel(x: Int64, weight: Int64, y: Int64, eps: Float32, width: Constexpr[int]) -> None:
    # Tile: a block takes one row, which is padded until every thread has the same number of vectors.
    thread, offset = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0]) * (2 * width)
    vectors = -(-width // (THREADS * VECTOR))
    tiles = [row_at(address, vectors * THREADS * VECTOR) for address in (x + offset, weight, y + offset)]

    # Partition: neighbouring threads take neighbouring vectors. Each slice is (the values of a vector, the vectors).
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), BFloat16, num_bits_per_copy=128)
    own = cute.make_tiled_copy_tv(atom, cute.make_layout(THREADS), cute.make_layout(VECTOR)).get_slice(thread)
    x_slice, weight_slice, y_slice = own.partition_S(tiles[0]), own.partition_S(tiles[1]), own.partition_D(tiles[2])

    # Copy: a vector past the end of the row stays zero.
    x_values, weights = cute.make_fragment_like(x_slice), cute.make_fragment_like(weight_slice)
    x_values.fill(0)
    weights.fill(0)
    for k in range_constexpr(vectors):
        if (k * THREADS + thread) * VECTOR < width:
            cute.copy(atom, x_slice[None, k], x_values[None, k])
            cute.copy(atom, weight_slice[None, k], weights[None, k])

    # Reduce: first in a thread, then in a warp by shuffles, and then in the block through shared memory.
    values = x_values.load().to(Float32)
    squares = cute.arch.warp_reduction_sum((values * values).reduce(cute.ReductionOp.ADD, 0.0, 0))
    warp_sums = SmemAllocator().allocate_tensor(Float32, cute.make_layout(WARPS), byte_alignment=16)
    if thread % 32 == 0:
        warp_sums[thread // 32] = squares
    cute.arch.barrier()
    rstd = cute.math.rsqrt(warp_sums.load().reduce(cute.ReductionOp.ADD, 0.0, 0) / width + eps)

    # Store: the result is rounded once, and goes out the way that x came in.
    x_values.store((values * rstd * weights.load().to(Float32)).to(BFloat16))
    for k in range_constexpr(vectors):
        if (k * THREADS + thread) * VECTOR < width:
            cute.copy(atom, x_values[None, k], y_slice[None, k])


@cute.jit
def host(rows: Int32, x: Int64, weight: Int64, y: Int64, eps: Float32, width: Constexpr[int]) -> None:
    """The compiler needs a launch to compile a kernel. This one never runs."""
    kernel(x, weight, y, eps, width).launch(grid=[rows, 1, 1], block=[THREADS, 1, 1], preferred_smem_carveout=0)


def compile_for(width: int, arch: str) -> tuple[str, bytes, str]:
    """Returns the kernel's symbol, its cubin and its PTX. It needs no GPU."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {arch} --keep-cubin --keep-ptx --dump-dir {folder}"
        built = cute.compile(host, Int32(1), Int64(0), Int64(0), Int64(0), Float32(0), width, options=options)
        return next(iter(built.kernel_info)), built.__cubin__, built.__ptx__


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


@cache
def loaded(width: int, device: int) -> Any:
    symbol, cubin, _ = compile_for(width, "sm_{}{}".format(*torch.cuda.get_device_capability(device)))
    return checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), symbol.encode()))


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Takes a matrix and its weight on the current GPU."""
    for name, each in {"x": x, "weight": weight}.items():
        if not (each.is_cuda and each.dtype == torch.bfloat16 and each.is_contiguous()) or each.data_ptr() % 16:
            raise ValueError(f"{name} must be a contiguous bf16 CUDA tensor that is aligned to 16 bytes")
    if x.dim() != 2 or weight.shape != x.shape[1:] or len(weight) % VECTOR:
        raise ValueError(f"x must be a matrix as wide as weight, and that width a multiple of {VECTOR}")
    y, stream = torch.empty_like(x), torch.cuda.current_stream().cuda_stream
    arguments = (x.data_ptr(), weight.data_ptr(), y.data_ptr(), eps), (*[ctypes.c_int64] * 3, ctypes.c_float)
    function = loaded(len(weight), x.device.index)
    checked(driver.cuLaunchKernel(function, len(x), 1, 1, THREADS, 1, 1, 4 * WARPS, stream, arguments, 0))
    return y


if __name__ == "__main__":
    import cutenorm
    from cutenorm.commands.timing import copy_time, device_time, input_sets

    for rows, width in [(262144, 128), (16384, 4096), (8192, 8192)]:
        moved, weight = 4 * rows * width, torch.randn(width, dtype=torch.bfloat16, device="cuda")
        inputs, copy = [weight.new_empty(rows, width).normal_() for _ in range(input_sets(moved))], copy_time(moved)
        times = [device_time([partial(norm, x, weight) for x in inputs]) for norm in (rmsnorm, cutenorm.rmsnorm)]
        print(f"{rows} x {width}: {times[0] / copy:.2f} times a copy; cutenorm takes {times[1] / copy:.2f}")
