"""The layouts of a formula's tensors in Inductor's graphs, where convolutions may have turned them channels-last."""

from collections.abc import Sequence
from typing import Any

from ..formula.definition import Formula
from ..formula.dtypes import FP4

LAYOUT_PARTS = ("FlexibleLayout", "is_storage_and_layout", "get_stride_order")
Order = Sequence[int]  # Each entry counts the axes that have smaller strides.
CHANNELS_LAST_ORDER = (3, 0, 2, 1)


def chosen_layouts(
    parts: Any, formula: Formula, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[list[Any], list[tuple[Any, Order | None]]]:
    """Returns the operands in memory, and each example of a result with the order that it gets in place of its own.

    The kernels take any strides, so nothing that is in memory already is copied. Whatever lay as the first full-size
    operand does in eager torch lies as it does here. But dense rows stay dense, since a GEMM would copy any others.
    """
    graph = parts.V.graph
    examples = [node.meta["val"] for node in graph.current_node.args[0]]

    def is_fixed(operand: Any) -> bool:
        return parts.is_storage_and_layout(operand) and isinstance(operand.get_layout(), parts.FixedLayout)

    def as_in_graph(operand: Any, example: Any) -> Any:
        strides = parts.convert_shape_to_inductor(example.stride())
        return operand if is_fixed(operand) else parts.ExternKernel.require_exact_strides(operand, strides)

    def order_of(strides: Sequence[Any]) -> Order:
        return parts.get_stride_order(parts.convert_shape_to_inductor(strides), graph.sizevars.shape_env)

    def axes(order: Order, example: Any) -> list[int]:
        sizes = parts.convert_shape_to_inductor(example.shape)
        return [axis for axis in sorted(range(len(order)), key=order.__getitem__) if sizes[axis] != 1]

    if formula.windows:  # Its results keep the layouts that the graph shows.
        for operand in operands:
            operand.realize()
        return [*map(as_in_graph, operands, examples)], [(each, None) for each in results]
    full_size = [index for index, each in enumerate(formula.operands) if each.is_full_size]
    fixed = [at for at in full_size if is_fixed(operands[at]) and 0 not in operands[at].get_stride()[1:]]
    lead, order = examples[(fixed or full_size or [0])[0]], None
    if fixed and len(formula.parts) == 1:
        order = order_of(operands[fixed[0]].get_stride())
    elif formula.groups and graph.layout_opt and lead.dim() == len(CHANNELS_LAST_ORDER):
        order = CHANNELS_LAST_ORDER

    def new_order(example: Any) -> Order | None:
        if order is None or example.dim() != lead.dim():
            return None
        own, eager = axes(order_of(example.stride()), example), axes(order_of(lead.stride()), lead)
        follows = len(own) == len(eager) and (formula.groups or (own == eager and own[:1] != [lead.dim() - 1]))
        return order if follows and own != axes(order, lead) else None

    def in_memory(index: int) -> Any:
        operand, example = operands[index], examples[index]
        if is_fixed(operand):
            return operand
        if index not in full_size:
            operand.realize()  # Otherwise each view of it is copied, such as every layer's view of a rotary table.
        elif wanted := new_order(example):
            return parts.ExternKernel.require_stride_order(operand, wanted)
        return as_in_graph(operand, example)

    is_full_size = [each.extent == "element" and each.spans is None and each.dtype != FP4 for each in formula.outputs]
    placed = [(each, new_order(each) if flag else None) for each, flag in zip(results, is_full_size, strict=True)]
    return [*map(in_memory, range(len(operands)))], placed
