"""`rewrite_gemms`: reshapes the matrix product before a norm, in inference. docs/performance.md has the reasons.

With few rows, cuBLAS splits the inner axis and adds the parts up in a launch of its own, which the norm can do instead.
With many, the residual add is cheaper at the end of the GEMM, which leaves the norm half of its bytes.
"""

import operator
from collections.abc import Sequence
from functools import partial

import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from ..ops.products import ops
from .editing import insert_before
from .examples import is_ever_written, is_plain, is_tensor, value_of
from .graph_nodes import facts, has_barrier, obstacle_in, readers_of, source_of
from .norms import Norm
from .preparation import HALVES, calls

MOST_SPLIT_ROWS, FEWEST_ADDED_ROWS = 64, 2048
LEAST_INNER_SIZE = 1024  # cuBLAS does not split a shorter axis.
MOST_STEPS_BACK = 4


def steps_before(node: Node, count: int = MOST_STEPS_BACK) -> list[Node]:
    """Returns the nodes of its own shape that a node's value is made from, through a few steps that a kernel has."""
    if not count or obstacle_in(node):
        return [node]
    alike = [each for each in node.all_input_nodes if is_tensor(each) and value_of(each).shape == value_of(node).shape]
    return [node, *(each for source in alike for each in steps_before(source, count - 1))]


def is_plain_product(node: Node) -> bool:
    """Tests for a linear layer in inference, on dense tensors of one 16-bit dtype."""
    if not calls(node, (F.linear,)) or node.kwargs or len(node.args) < 2:
        return False
    tensors = [node, *node.all_input_nodes]
    examples, weight = [value_of(each) for each in tensors], value_of(node.args[1])
    # Only the result shows whether this is inference, since a parameter asks for its gradient even then.
    if value_of(node).requires_grad or not all(is_plain(each) and each.is_contiguous() for each in examples):
        return False
    is_fixed = weight.dim() == 2 and all(map(has_static_value, weight.shape))
    return is_fixed and {each.dtype for each in examples} in ({half} for half in HALVES) and not is_ever_written(node)


def row_count(product: Node) -> int:
    return value_of(product).numel() // value_of(product).shape[-1]


def pays_to_split(product: Node) -> bool:
    """Tests for few rows, in a layer that leaves SMs idle unless its inner axis is split.

    A square layer of 8192 fills them as it is, and took 2 us longer in halves on an H100.
    """
    rows, (width, inner) = row_count(product), map(int, value_of(product.args[1]).shape)
    if not (has_static_value(rows) and 0 < rows <= MOST_SPLIT_ROWS and inner >= LEAST_INNER_SIZE and inner % 16 == 0):
        return False
    return inner >= 2 * width or width <= (4096 if rows <= 16 else 2048)


def split_in_two(product: Node) -> None:
    (x, weight, *others), example = product.args, value_of(product)
    insert = partial(insert_before, product, trains=False)
    parts = insert(ops._product_in_halves.default, x, weight)
    total = insert(operator.add, insert(operator.getitem, parts, 0), insert(operator.getitem, parts, 1))
    for bias in filter(is_tensor, others):
        total = insert(operator.add, total, bias)
    result = insert("to", total, example.dtype)
    result.meta["example_value"] = example  # Later views are of that one.
    product.replace_all_uses_with(result)
    product.graph.erase_node(product)


def dead_stream(product: Node) -> Node | None:
    """Returns the tensor to which a product is added, if it is the graph's own and nothing reads it afterwards."""
    (add, *others), example = product.users, value_of(product)
    if others or any(map(is_tensor, product.args[2:])) or not calls(add, (operator.add,)) or add.kwargs:
        return None
    stream = add.args[add.args[0] is product]
    if (
        not isinstance(stream, Node)
        or stream is product
        or not is_tensor(stream)
        or not is_plain(own := value_of(stream))
    ):
        return None
    is_alike = repr((own.shape, own.stride(), own.dtype)) == repr((example.shape, example.stride(), example.dtype))
    is_dead = source_of(stream).op.startswith("call") and max(readers_of(source_of(stream))) is add
    is_steady = not own.requires_grad and not any(map(is_ever_written, product.all_input_nodes))
    return stream if is_alike and is_dead and is_steady and not has_barrier(product, add) else None


def add_in_gemm(product: Node, stream: Node) -> None:
    (add,), graph = product.users, product.graph
    with graph.inserting_before(add):
        total = graph.call_function(ops._add_product.default, (stream, *product.args[:2]))
    total.meta |= add.meta
    add.replace_all_uses_with(total)
    graph.erase_node(add)
    graph.erase_node(product)


def rewrite_products(norms: Sequence[Norm]) -> None:
    for norm in (each for each in norms if not facts(each.reduction).in_groups):
        for product in dict.fromkeys(filter(is_plain_product, steps_before(norm.x))):
            if pays_to_split(product):
                split_in_two(product)
            elif statically_known_true(row_count(product) >= FEWEST_ADDED_ROWS) and (stream := dead_stream(product)):
                add_in_gemm(product, stream)
