"""A small card of any architecture. It takes the place of the CUDA driver, and all above the driver runs as it is."""

import ctypes
import os
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import torch

from cutenorm.cubins import compiler, disk_cache
from cutenorm.launch import driver, unrolled
from cutenorm.launch.cubin import Cubin
from cutenorm.planning import execution, plan
from cutenorm.specs.target import Target
from cutenorm.tuning.pace import Memory

from .machine import Grid, InterpretedKernel
from .memory import require
from .parser import parse

MULTIPROCESSORS = 2  # so that a persistent block takes several tiles of a small input


def ptx_and_cubin(variant):
    """The PTX is kept beside the cubin in the disk cache."""
    path, cubin = disk_cache.entry_path(variant).with_suffix(".ptx"), disk_cache.read(variant)
    if not (cubin and path.exists()):
        built = compiler.compile_variant(variant)
        disk_cache.write(variant, cubin := Cubin(built.cubin, built.symbol, built.shared_memory, built.cuda_major))
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(built.ptx)
        draft.replace(path)
    return path.read_text(), cubin


@cache
class LoadedKernel(driver.Kernel):
    def __init__(self, variant):
        ptx, cubin = ptx_and_cubin(variant)
        self.threads, self.cluster, self.shared_memory = variant.threads, variant.cluster, cubin.shared_memory
        self.function = variant, InterpretedKernel(parse(ptx), variant.target.dependent_launch)


def span_of(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + plan.strided(tensor).span


class InterpretedCard:
    def __init__(self, target):
        self.target, self.multiprocessors, self.memory = target, MULTIPROCESSORS, Memory(50.0, 2**16)
        self.kernels, self.launched = {}, []
        self.inputs, self.outputs = [], []  # of the call that is running, whose workspaces count as outputs

    def pick(self, candidates):
        self.kernels[candidates[0]] = LoadedKernel(candidates[0])
        return candidates[0]

    def resident_clusters(self, variant, shared_memory=0):
        return MULTIPROCESSORS

    def allocate(self, shape, strides, dtype):
        """New memory is full of NaNs, so that an element which no thread writes shows."""
        self.outputs.append(tensor := torch.empty_strided(shape, strides, dtype=dtype))
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def unrolled_run(self, device, misalignments, allocations, outputs, launches):
        run = unrolled.unrolled_run(device, misalignments, allocations, outputs, launches)

        def run_with_known_tensors(sizes, tensors):
            self.inputs, self.outputs = list(tensors[: outputs[0]]), list(tensors[outputs[0] :])
            return run(sizes, tensors)

        return run_with_known_tensors

    def launch_kernel(self, config, function, table_address, _):
        variant, kernel = function
        grid = Grid(config.gridDimX, config.gridDimY, config.blockDimX, variant.cluster, config.sharedMemBytes)
        require(grid.shared_memory <= self.target.shared_memory, "a block asks for too much shared memory")
        require(grid.width % grid.cluster == 0, "the grid is not made of whole clusters")
        sizes = kernel.listing.parameter_bytes
        table = (ctypes.c_void_p * len(sizes)).from_address(table_address)
        parameters = [int.from_bytes(each, "little") for each in map(ctypes.string_at, table, sizes)]
        kernel.launch(grid, parameters, [*map(span_of, self.inputs)], [*map(span_of, self.outputs)])
        self.launched.append(variant)
        return (driver.SUCCESS,)


@contextmanager
def interpreted(arch):
    """Inside it, CPU tensors run the kernels of that architecture. It gives the list of the variants launched."""
    card = InterpretedCard(Target.named(arch))
    replacements = [
        (execution, {"card": lambda _: card, "has_kernels": lambda tensor: tensor.is_cpu, "ensure_context": bool}),
        (plan, {"card": lambda _: card, "unrolled_run": card.unrolled_run}),
        (unrolled, {"empty_strided_cuda": card.allocate, "current_device": lambda: -1, "current_stream": lambda _: 0}),
        (driver, {"launch_kernel": card.launch_kernel}),
    ]
    with ExitStack() as stack:
        for module, names in replacements:
            stack.enter_context(mock.patch.multiple(module, **names))
        execution.state.clear()
        stack.callback(execution.state.clear)
        yield card.launched
