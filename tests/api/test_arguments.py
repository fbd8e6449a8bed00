"""Bad arguments get an error that names them, before anything is written."""

import numpy as np
import pytest
import torch

import cutenorm
from cutenorm import flashinfer

from ..helpers import BF16, FP32, inputs, randn


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_CALLS = {
    r"weight has shape \(7,\).*\(4, 8\)": lambda x, w: cutenorm.rmsnorm(x, w[:7]),
    r"weight has shape \(3, 8\).*\(4, 8\)": lambda x, w: cutenorm.rmsnorm(x, w.expand(3, 8)),
    r"bias has shape \(1, 4, 8\)": lambda x, w: cutenorm.layernorm(x, w, x[None]),
    r"weight has shape \(8,\).*shape \(4, 8\)": lambda x, w: cutenorm.rmsnorm(x, w, dim=0),
    "weight is on meta": lambda x, w: cutenorm.rmsnorm(x, w.to("meta")),
    "weight must be a tensor": lambda x, w: cutenorm.rmsnorm(x, 1e-6),
    "x must be a tensor, not list": lambda x, w: cutenorm.rmsnorm([1.0]),
    "x must be a tensor, not None": lambda x, w: cutenorm.rmsnorm(None),
    "x must be a dense tensor": lambda x, w: cutenorm.rmsnorm(x.to_sparse()),
    "x's dtype": lambda x, w: cutenorm.rmsnorm(x.int(), w),
    "x must have at least one axis": lambda x, w: cutenorm.rmsnorm(x[0, 0]),
    "x has rows of 2147483648": lambda x, w: cutenorm.rmsnorm(x[0, :1].expand(2**31)),
    "residual has shape": lambda x, w: cutenorm.add_rmsnorm(x, x[:2], w),
    "residual must be a tensor": lambda x, w: cutenorm.add_rmsnorm(x, 1.0, w),
    "activation must be one of": lambda x, w: cutenorm.rmsnorm(x, activation="swish"),
    "x_scale has shape": lambda x, w: cutenorm.add_rmsnorm(x, x, x_scale=w[:4]),
    "x_scale must be a tensor": lambda x, w: cutenorm.add_rmsnorm(x, x, x_scale=0.5),
    "dropout_p must be from 0 to 1": lambda x, w: cutenorm.add_rmsnorm(x, x, dropout_p=1.5),
    "dropout_p must be a number": lambda x, w: cutenorm.add_rmsnorm(x, x, dropout_p=None),
    "gate has shape": lambda x, w: cutenorm.rmsnorm(x, gate=w),
    "gate_activation": lambda x, w: cutenorm.rmsnorm(x, gate=x, gate_activation="relu"),
    "eps must be finite": lambda x, w: cutenorm.rmsnorm(x, w, -1.0),
    "eps must be a number": lambda x, w: cutenorm.rmsnorm(x, w, None),
    "weight_offset": lambda x, w: cutenorm.rmsnorm(x, weight_offset=1.0),
    "round_to": lambda x, w: cutenorm.rmsnorm(x, round_to=torch.int8),
    "out_dtype": lambda x, w: cutenorm.rmsnorm(x, out_dtype=torch.float8_e4m3fn),
    "dim must be": lambda x, w: cutenorm.rmsnorm(x, dim=2),
    "normalized_shape": lambda x, w: cutenorm.nn.functional.layer_norm(x, (4,)),
    "^dtype must be": lambda x, w: cutenorm.rmsnorm_quant(x, dtype=BF16),
    "scale must be one of": lambda x, w: cutenorm.rmsnorm_quant(x, scale="row"),
    "scale must be finite": lambda x, w: cutenorm.rmsnorm_quant(x, scale=0.0),
    "scale must hold one": lambda x, w: cutenorm.rmsnorm_quant(x, scale=w.float()),
    "multiple of 128": lambda x, w: cutenorm.rmsnorm_quant(x, scale="block"),
    "x has rows of 8, and block scales need a multiple of 16": lambda x, w: cutenorm.quantise(x, scale="nvfp4"),
    "^dtype must be one of torch.float4": lambda x, w: cutenorm.quantise(x, scale="mxfp4", dtype=torch.int8),
    "block_size must be one of": lambda x, w: cutenorm.quantise(x, scale="block", block_size=8),
    "block_size must be a whole": lambda x, w: cutenorm.quantise(x, scale="block", block_size=[64]),
    "block_size needs": lambda x, w: cutenorm.quantise(x, block_size=64),
    "swizzled needs": lambda x, w: cutenorm.quantise(x, scale="block", swizzled=True),
    "scale_ub needs": lambda x, w: cutenorm.quantise(x, scale=0.5, scale_ub=1.0),
    "scale_ub must be finite": lambda x, w: cutenorm.quantise(x, scale_ub=0.0),
    "scale_ub is on meta": lambda x, w: cutenorm.quantise(x, scale_ub=torch.ones(1, device="meta")),
    "global_scale needs": lambda x, w: cutenorm.quantise(x, scale="mxfp4", global_scale=2.0),
    "global_scale must be finite": lambda x, w: cutenorm.quantise(x, scale="nvfp4", global_scale=-1.0),
    "global_scale .* at most 1e.35": lambda x, w: cutenorm.quantise(x, scale="nvfp4", global_scale=2e35),
    "global_scale must hold one": lambda x, w: cutenorm.quantise(x, scale="nvfp4", global_scale=w),
    "out has shape": lambda x, w: flashinfer.rmsnorm(x, w, out=x[:2]),
    "out's dtype": lambda x, w: flashinfer.rmsnorm_quant(x.clone(), x, w, 1.0),
    "out is written to, but it overlaps input": lambda x, w: flashinfer.rmsnorm(x[:3], w, out=x[1:]),
    "out is written to, but it overlaps weight": lambda x, w: flashinfer.rmsnorm(x, x[0], out=x),
    "out is written to, but its strides": lambda x, w: flashinfer.rmsnorm(x, w, out=w.clone().expand(4, 8)),
    "overlaps residual": lambda x, w: flashinfer.fused_add_rmsnorm(x, x, w),
    "weight requires a gradient": lambda x, w: flashinfer.fused_add_rmsnorm(x, x.clone(), w.clone().requires_grad_()),
    "gamma or gemma": lambda x, w: flashinfer.layernorm(x, beta=w),
    "x must have at least two axes": lambda x, w: cutenorm.transpose(w),
    "eps must be a number, not list": lambda x, w: cutenorm.rmsnorm(x, w, [1]),
    r"round_to must be one of .*, not \[\]": lambda x, w: cutenorm.rmsnorm(x, round_to=[]),
    "normalized_shape must be a sequence": lambda x, w: cutenorm.nn.functional.rms_norm(x, None),
    "dim must be one of x's 2 axes, not True": lambda x, w: [cutenorm.rmsnorm(x, dim=dim) for dim in (1, True)],
    "input must be a tensor": lambda x, w: cutenorm.nn.functional.layer_norm([1.0], (1,)),
    "input's dtype": lambda x, w: cutenorm.nn.functional.rms_norm(x.int(), (8,)),
    r"but input's shape \(4, 8\)": lambda x, w: cutenorm.nn.functional.rms_norm(x, (4,)),
    "but input has shape": lambda x, w: flashinfer.fused_add_rmsnorm(x, x[:2].clone(), w),
    "gamma has shape": lambda x, w: flashinfer.layernorm(x, w[:4], w),
    "input is written to": lambda x, w: flashinfer.fused_add_rmsnorm(w.clone().expand(4, 8), x, w),
    "weight has no memory": lambda x, w: cutenorm.rmsnorm(x, freed(w.clone())),
    "1, 2 or 4 bytes": lambda x, w: cutenorm.transpose(x.double()),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_argument_and_the_next_one_works(device, message):
    x, weight = inputs(4, 8, device).values()
    before, good = x.clone(), cutenorm.rmsnorm(x, weight)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        BAD_CALLS[message](x, weight)
    assert torch.equal(x, before)
    assert torch.equal(cutenorm.rmsnorm(x, weight), good)


@pytest.mark.gpu
def test_cuda_refuses_float64_and_cpu_weights():
    x, weight = inputs(4, 8, "cuda").values()
    cutenorm.rmsnorm(x, weight)
    with pytest.raises(TypeError, match="x's dtype"):
        cutenorm.rmsnorm(x.double(), weight)
    with pytest.raises(ValueError, match="weight is on cpu"):
        cutenorm.rmsnorm(x, weight.cpu())


def test_overlap_is_checked_on_every_call(device):
    buffer, weight = randn(9, 64, device=device), randn(64, device=device)
    flashinfer.rmsnorm(buffer[:4], weight, out=buffer[4:8])
    with pytest.raises(ValueError, match="overlaps input"):
        flashinfer.rmsnorm(buffer[:4], weight, out=buffer[1:5])


def test_other_columns_of_the_same_buffer_are_no_overlap(device):
    q, k = randn(6, 2, 4, 32, device=device).unbind(1)
    weight = randn(32, device=device)
    assert torch.equal(flashinfer.rmsnorm(q, weight, out=k), cutenorm.rmsnorm(q, weight))


def test_dim_may_be_a_numpy_integer(device):
    x = randn(4, 8, 3, device=device)
    assert torch.equal(cutenorm.rmsnorm(x, dim=np.int64(1)), cutenorm.rmsnorm(x, dim=1))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_drop_ins_shape_error_is_also_torchs(device, name, error):
    x, weight = inputs(4, 8, device).values()
    for arguments in (((4,), None), ((8,), weight[:4]), ((2, 4), None)):
        with pytest.raises(error, match="normalized_shape"):
            getattr(cutenorm.nn.functional, name)(x, *arguments)


def test_torchs_functions_take_a_negative_eps(device):
    x, weight = 3 * randn(4, 64, device=device, dtype=FP32), randn(64, device=device, dtype=FP32)
    for name in ("layer_norm", "rms_norm"):
        ours, theirs = (getattr(module, name) for module in (cutenorm.nn.functional, torch.nn.functional))
        torch.testing.assert_close(ours(x, (64,), weight, eps=-0.5), theirs(x, (64,), weight, eps=-0.5))
    arguments = (x, (64,), weight, weight, -0.5)
    torch.testing.assert_close(cutenorm.native_layer_norm(*arguments), torch.native_layer_norm(*arguments))
