"""The ops that `rewrite_gemms` puts in place of a matrix product. With torch's own, Inductor would add copies.

Its `addmm` first copies the tensor that is added to, where an op that writes in place needs no copy. And it may give
a single row a stride of 0, for which `bmm` copies the row.
"""

import torch
from torch import Tensor

from .library import define, define_composite, ops


def add_product_in_place(total: Tensor, x: Tensor, weight: Tensor) -> None:
    total.view(-1, total.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]), weight.t())


def add_product(stream: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    ops._add_product_.default(total := stream.clone(), x, weight)
    return total


define("_add_product_", "(Tensor(a!) total, Tensor x, Tensor weight) -> ()", add_product_in_place, lambda *all: None)
define_composite("_add_product", "(Tensor stream, Tensor x, Tensor weight) -> Tensor", add_product)


def product_in_halves(x: Tensor, weight: Tensor) -> Tensor:
    """Returns the products over the two halves of the inner axis, in fp32, along a new first axis."""
    halves = x.reshape(-1).view(-1, 2, x.shape[-1] // 2).transpose(0, 1), weight.unflatten(1, (2, -1)).permute(1, 2, 0)
    return torch.bmm(*halves, torch.float32).view(2, *x.shape[:-1], len(weight))


def halves_fake(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(2, *x.shape[:-1], weight.shape[0], dtype=torch.float32)


define("_product_in_halves", "(Tensor x, Tensor weight) -> Tensor", product_in_halves, halves_fake)
