"""The op that adds a matrix product to a tensor at the end of cuBLAS's GEMM.

Inductor's own `addmm` first copies the tensor. A custom op that writes in place is spared the copy wherever nothing
reads the old value afterwards.
"""

from torch import Tensor

from .library import define, define_composite, ops


def add_product_in_place(total: Tensor, x: Tensor, weight: Tensor) -> None:
    total.view(-1, total.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]), weight.t())


def add_product(stream: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    ops._add_product_.default(total := stream.clone(), x, weight)
    return total


define("_add_product_", "(Tensor(a!) total, Tensor x, Tensor weight) -> ()", add_product_in_place, lambda *all: None)
define_composite("_add_product", "(Tensor stream, Tensor x, Tensor weight) -> Tensor", add_product)
