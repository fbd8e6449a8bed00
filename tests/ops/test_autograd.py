"""Whatever autograd hands a backward pass gives torch's gradients: not all of it has its values in memory."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.autograd.functional import hessian, jacobian

import cutenorm
from cutenorm.nn import functional as drop_ins

from ..helpers import FP32, inputs


def written_out(x, weight):
    return weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5))


NORMS = {
    "rms": (lambda x, w: cutenorm.rmsnorm(x, w, 1e-5), lambda x, w: F.rms_norm(x, (16,), w, 1e-5)),
    "layer": (lambda x, w: drop_ins.layer_norm(x, (16,), w, w), lambda x, w: F.layer_norm(x, (16,)) * w + w),
    "add": (
        lambda x, w: sum(torch.ops.cutenorm.add_rmsnorm(x, x.sin(), w, 1e-5)),
        lambda x, w: F.rms_norm(x + x.sin(), (16,), w, 1e-5) + x + x.sin(),
    ),
    "transpose": (lambda x, w: cutenorm.transpose(x * w).mT, lambda x, w: x * w),
    "fuse": (cutenorm.fuse(written_out), written_out),
}


def l1_penalty(norm, x, weight):
    (dx,) = grad(F.l1_loss(norm(x, weight), x.detach().cos(), reduction="sum"), x, create_graph=True)
    return grad(dx.square().sum(), [x, weight], materialize_grads=True)


def conjugate(norm, x, weight):
    return grad((torch.complex(x.detach(), norm(x, weight)).conj() * (1 + 2j)).real.square().sum(), [x, weight])


def batched(norm, x, weight):
    directions = torch.arange(3 * x.numel(), device=x.device).view(3, *x.shape).sin()
    return grad(norm(x, weight), [x, weight], directions, is_grads_batched=True)


def vjp_without_grad(norm, x, weight):
    y, pull_back = torch.func.vjp(norm, x, weight)
    with torch.no_grad():
        return pull_back(y.cos())


def third_derivative(norm, x, weight):
    value = norm(x, weight)
    for _ in range(3):
        (value,) = grad(value.sin().mean(), x, create_graph=True)
    return value


USES = {
    "zeros with no memory": lambda norm, x, weight: grad(norm(x, weight).sgn().sum(), [x, weight]),
    "l1 penalty": l1_penalty,
    "conjugate": conjugate,
    "negated input": lambda norm, x, weight: norm(torch.complex(x, x).conj().imag, weight),
    "is_grads_batched": batched,
    "jacobian": lambda norm, x, weight: jacobian(norm, (x, weight), vectorize=True),
    "hessian": lambda norm, x, weight: hessian(lambda w: norm(x, w).sin().sum(), weight, vectorize=True),
    "vjp under no_grad": vjp_without_grad,
    "jacrev": lambda norm, x, weight: torch.func.jacrev(norm, (0, 1))(x, weight),
    "grad of vmap": lambda norm, x, w: torch.func.grad(lambda w: torch.vmap(norm, (0, None))(x[None], w).sin().sum())(
        w
    ),
    "third derivative": third_derivative,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", NORMS)
def test_gradients_are_torchs(device, name, use):
    leaves = [tensor.requires_grad_() for tensor in inputs(3, 16, device, FP32).values()]
    ours, theirs = NORMS[name]
    grad(ours(*leaves), leaves, torch.ones_like(leaves[0]))  # so that the direct path has seen these shapes
    torch.testing.assert_close(USES[use](ours, *leaves), USES[use](theirs, *leaves), rtol=1e-4, atol=1e-4)
