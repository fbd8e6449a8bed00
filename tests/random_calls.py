"""Seeded random calls of every kind, with any subset of gradients. On the meta device they have any size."""

import math
import random
from functools import partial

import torch
import torch.nn.functional as F

import cutenorm

from .helpers import DTYPES, assert_same_results

EDGES = [8192, 16384, 18432, 32768, 2**16, 2**17, 2**18]  # of what a block, a cluster and the chip can hold
STEPS = [F.silu, F.gelu, torch.tanh, lambda a: 1 + a]


class RandomCall:
    def __init__(self, seed, device="meta", most_elements=2**40, dtypes=DTYPES):
        self.device, self.most_elements, self.values = device, most_elements, torch.Generator().manual_seed(seed)
        self.pick = pick = random.Random(seed)
        self.dtypes, self.dtype, self.tidy, self.leaves = dtypes, pick.choice(dtypes), pick.random() < 0.6, []
        self.channels_last = pick.random() < 0.5

    def tensor(self, *shape, images=False):
        """Returns a tensor in a random layout, which may need a gradient."""
        pick, order = self.pick, list(range(len(shape)))
        if images and self.channels_last:
            order.append(order.pop(1))
        layout = "dense" if self.tidy else pick.choice(["dense", "dense", "offset", "padded", "gaps", "permuted"])
        if layout == "permuted":
            pick.shuffle(order)
        strides, covered = [0] * len(shape), 1 + (layout == "gaps")
        for axis in reversed(order):
            strides[axis], covered = covered, covered * (shape[axis] + 8 * (layout == "padded"))
        memory = torch.empty(covered + 1, dtype=pick.choice([self.dtype] * 4 + self.dtypes), device=self.device)
        if self.device != "meta":
            memory.copy_(torch.randn(covered + 1, generator=self.values))
        return memory.as_strided(shape, strides, int(layout == "offset"))

    def operand(self, *shape, images=False, chance=1.0):
        if self.pick.random() >= chance:
            return None
        self.leaves.append(self.tensor(*shape, images=images).requires_grad_(self.pick.random() < 0.65))
        return self.leaves[-1]

    def shrunk(self, shape, kept):
        """Halves its longest axes other than `kept`, until it is small enough or has no other."""
        others = [axis for axis in range(len(shape)) if axis != kept % len(shape)]
        while math.prod(shape) > self.most_elements and shape[axis := max(others, key=shape.__getitem__)] > 2:
            shape[axis] = -(-shape[axis] // 2)
        return shape

    def rows(self, multiple=1):
        pick = self.pick
        widths = [pick.randint(1, 300), 8 * pick.randint(1, 1024), pick.randint(300, 20000), 128 * pick.randint(1, 96)]
        width = pick.choice([*widths, pick.choice(EDGES) + pick.choice([-8, 0, 0, 1, 8])])
        leading = [pick.choice([1, 2, 5, 16, 77, 4096]) for _ in range(pick.randint(1, 3))]
        leading[0] = min(leading[0], max(1, 2**27 // math.prod(leading[1:])))
        return self.shrunk([*leading, -(-width // multiple) * multiple], -1)

    def broadcast(self, shape, width):
        return self.pick.choice([[width], [width], [self.pick.choice([1, size]) for size in shape[:-1]] + [width]])

    def named_norm(self):
        pick, shape = self.pick, self.rows()
        parameters = {name: self.operand(*self.broadcast(shape, shape[-1]), chance=0.7) for name in ("weight", "bias")}
        options = {"gate": self.operand(*shape, chance=0.3), "activation": pick.choice([None, None, "silu", "gelu"])}
        if pick.random() < 0.5:
            return pick.choice([cutenorm.rmsnorm, cutenorm.layernorm])(self.operand(*shape), **parameters, **options)
        options |= {
            "x_scale": self.operand(shape[-1], chance=0.3),
            "dropout_p": pick.choice([0.0, 0.0, 0.1 * (self.device == "meta")]),
        }
        norm = pick.choice([cutenorm.add_rmsnorm, cutenorm.add_layernorm])
        return norm(self.operand(*shape), self.operand(*shape), **parameters, **options)

    def fused(self, norms, x, others):
        """Runs the norms in a random chain with pointwise steps on the other tensors."""
        pick = self.pick
        chain = [(norm, None) for norm in norms] + [
            (pick.choice([*STEPS, partial(torch.Tensor.to, dtype=pick.choice(self.dtypes))]), None)
            for _ in range(pick.randint(0, 2))
        ]
        chain += [(pick.choice([torch.add, torch.mul]), index) for index in range(len(others))]
        pick.shuffle(chain)
        returned = {len(chain), *pick.sample(range(1, len(chain) + 1), pick.randint(0, min(3, len(chain))))}

        def function(x, *others):
            values = [x]
            for step, index in chain:
                values.append(step(values[-1]) if index is None else step(values[-1], others[index]))
            return [values[index] for index in sorted(returned)]

        chain, returned = tuple(chain), tuple(returned)
        return cutenorm.fuse(function)(x, *others)

    def row_formula(self):
        pick, shape = self.pick, self.rows()
        shapes = [shape, self.broadcast(shape, shape[-1]), [shape[-1]], self.broadcast(shape, 1)]
        norms = [partial(pick.choice([F.rms_norm, F.layer_norm]), normalized_shape=shape[-1:]) for _ in range(2)]
        others = [self.operand(*pick.choice(shapes)) for _ in range(pick.randint(0, 7))]
        return self.fused(norms[: pick.randint(1, 2)], self.operand(*shape), others)

    def images(self):
        pick = self.pick
        channels = pick.choice([4, 30, 96, 128, 320, 640, 1280, 2048, 4096, 8192, pick.randint(1, 5000)])
        groups = pick.choice([each for each in (1, 2, 32, channels // 2, channels) if each and channels % each == 0])
        pixels = [pick.choice([1, 7, 16, 56, 64, 128, pick.randint(1, 300)]) for _ in range(pick.randint(0, 3))]
        shape = self.shrunk([pick.choice([1, 2, 8, 300]), channels, *pixels], 1)
        # A group of one element has exact results of zero, by which no error can be scaled.
        return shape, 1 if math.prod(shape[1:]) == groups and self.device != "meta" else groups

    def group_norm(self):
        (shape, groups), pick = self.images(), self.pick
        names = ("weight", "bias", "pre_bias")
        parameters = {name: self.operand(*shape[pick.random() < 0.7 : 2], chance=0.7) for name in names}
        options = {"activation": pick.choice([None, "silu", "gelu"]), "out_dtype": pick.choice([None, *self.dtypes])}
        return cutenorm.group_norm(self.operand(*shape, images=True), groups, **parameters, **options)

    def group_formula(self):
        (shape, groups), pick = self.images(), self.pick
        channel = [shape[1], *[1] * len(shape[2:])]
        shapes = [pick.choice([shape, channel, [shape[0], *channel]]) for _ in range(pick.randint(0, 7))]
        others = [self.operand(*each, images=each is shape) for each in shapes]
        norms = [partial(torch.group_norm, num_groups=groups)] * pick.choice([1, 1, 2])
        return self.fused(norms, self.operand(*shape, images=True), others)

    def rope(self):
        pick = self.pick
        head, tokens = pick.choice([26, 64, 96, 128, 256, 512]), [pick.choice([1, 3]), pick.choice([1, 16, 999])]
        *tokens, _ = self.shrunk([*tokens, 32 * head], -1)
        across, size = pick.random() < 0.3, pick.choice([head, head, head // 4 * 2])
        heads = [pick.choice([1, 2, 8, 24, 32]) for _ in range(2)]
        weights = [self.operand(head * count if across else head, chance=0.8) for count in heads]
        table = self.tensor(tokens[1], pick.choice([size, size // 2]))
        options = {"rotary_dim": size, "across_heads": across, "interleaved": pick.random() < 0.5}
        q, k = (self.operand(*tokens, count, head) for count in heads)
        return cutenorm.qk_norm_rope(q, k, *weights, table, table, center=pick.random() < 0.2, **options)

    def quantised(self):
        scale = self.pick.choice([0.1, "token", "block", "mxfp8", "mxfp4", "nvfp4"])
        shape = self.rows(1 if scale in (0.1, "token") else 128)
        swizzled = scale in ("mxfp8", "mxfp4", "nvfp4") and self.pick.random() < 0.5
        tensors = self.operand(*shape), self.operand(*shape, chance=0.5), self.operand(shape[-1])
        return cutenorm.add_rmsnorm_quant(*tensors, scale=scale, swizzled=swizzled)

    def transpose(self):
        x = self.operand(*self.rows())
        return x.mT if x.dtype == torch.float64 else cutenorm.transpose(x)  # It takes no elements of 8 bytes.

    def gradients(self, outputs, create_graph):
        """Differentiates some of the outputs, for some of the leaves."""
        outputs = [each for each in outputs if each is not None and each.requires_grad]
        if not outputs:
            return []
        trained = [each for each in self.leaves if each.requires_grad]
        outputs, trained = (self.pick.sample(each, self.pick.randint(1, len(each))) for each in (outputs, trained))
        incoming = [self.tensor(*each.shape, images=each.dim() > 3).to(each.dtype) for each in outputs]
        return torch.autograd.grad(outputs, trained, incoming, create_graph=create_graph, allow_unused=True)

    def run(self):
        """Returns the outputs, and then the first and any second gradients."""
        kinds = [self.named_norm, self.row_formula, self.group_norm, self.group_formula, self.rope] * 3
        outputs = self.pick.choice([*kinds, self.quantised, self.transpose])()
        twice = self.pick.random() < 0.4
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        gradients = self.gradients(outputs, twice)
        return [each for each in (*outputs, *gradients, *self.gradients(gradients, False)) if each is not None]


def assert_as_accurate_as_torch(actual, seed, most_elements):
    """Random formulas can be ill-conditioned, so the CPU implementation's error in fp32 sets the scale."""
    in_fp32, exact = (RandomCall(seed, "cpu", most_elements, [each]).run() for each in (torch.float32, torch.float64))
    for index, (own, other, wanted) in enumerate(zip(actual, in_fp32, exact, strict=True)):
        if own.element_size() == 1:
            assert_same_results(own.cpu(), other)
        else:
            error, usual = ((each.detach().cpu() - wanted).norm() for each in (own, other))
            assert error <= 16 * usual + 2**-18 * wanted.norm(), f"result {index}"
