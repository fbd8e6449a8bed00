"""examples/rmsnorm.py in the interpreter and on a GPU, and examples/sharded.py under torchrun."""

import struct

import pytest
import torch

from cutenorm.commands.accuracy import Reference
from examples import rmsnorm as example
from scripts.canaries import require_contract

from .helpers import python, randn
from .interpreter.card import span_of
from .interpreter.machine import Grid, InterpretedKernel
from .interpreter.parser import parse


def interpreted_rmsnorm(x, weight, eps):
    y, (_, _, ptx) = torch.full_like(x, torch.nan), example.compile_for(len(weight), "sm_90")
    parameters = [x.data_ptr(), weight.data_ptr(), y.data_ptr(), int.from_bytes(struct.pack("f", eps), "little")]
    grid = Grid(len(x), 1, example.THREADS, 1, 4 * example.WARPS)
    InterpretedKernel(parse(ptx), False).launch(grid, parameters, [span_of(x), span_of(weight)], [span_of(y)])
    return y


@pytest.mark.parametrize("width", [8, 2056, 4096])
def test_it_meets_the_contract(device, width):
    x, weight = randn(3, width, device=device), randn(width, device=device)
    y = (example.rmsnorm if device == "cuda" else interpreted_rmsnorm)(x, weight, 1e-3)
    require_contract("y", y, Reference(False, 1e-3).expected({"x": x, "weight": weight})["y"])


def test_it_names_a_bad_argument():
    with pytest.raises(ValueError, match="x must be a contiguous bf16 CUDA tensor"):
        example.rmsnorm(torch.ones(2, 8), torch.ones(8))


@pytest.mark.long
def test_torchrun_runs_the_sharded_norms():
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert python("", *command, "-m", "examples.sharded", CUDA_VISIBLE_DEVICES="").count(": ok") == 3
