"""What the kernels and the tiling rules need to know about an expanded formula."""

from functools import cache

from .definition import Formula
from .dtypes import BLOCK_SIZES, FLOATS, FP4, HALVES, KERNEL_FLOATS, MASK
from .graph import Node, ancestors
from .pairing import Pairing
from .steps import BLOCK_PEAKS, STEPS


@cache
def depth(value: Node) -> int:
    """Returns how many reductions, one after another, lead to a value."""
    return max(map(depth, value.inputs), default=0) + value.reduces


@cache
def reduction_rounds(formula: Formula) -> list[list[Node]]:
    """Returns the reductions in rounds, in the order that those can run.

    A round's reductions share one exchange between a row's threads.
    """
    groups: dict[tuple[object, ...], list[Node]] = {}
    for each in sorted((each for each in formula.nodes if each.reduces), key=depth):
        merge = STEPS[each.op].merge
        groups.setdefault((depth(each), merge, None if merge == "sum" else each.inputs), []).append(each)
    return list(groups.values())


@cache
def pairings(formula: Formula) -> list[Pairing]:
    """Returns the pairings of a formula's rotations."""
    return list(dict.fromkeys(Pairing.of(each) for each in formula.nodes if each.op == "rotate"))


@cache
def looked_up(formula: Formula) -> set[Node]:
    """Returns the tables whose rows an index picks. Their last axis but one lines up with none of the rows' axes."""
    return {each.inputs[0] for each in formula.nodes if each.op in ("look_up", "pick")}


@cache
def picks(formula: Formula) -> list[Node]:
    return [each for each in formula.nodes if each.op == "pick"]


@cache
def has_rows(formula: Formula) -> bool:
    """Tests whether it has a reduction or a rotation, and so does more than map each element."""
    return any(each.reduces or each.op == "rotate" for each in formula.expanded.nodes)


@cache
def widest_block(formula: Formula) -> int:
    """Returns the most columns that share a scale, or 1.

    The width must be a multiple of it, and such a block must lie within one warp.
    """
    used = {each.op for each in formula.nodes}
    sizes = [size for size, step in BLOCK_PEAKS.items() if step.name in used]
    sizes += [output.block_size for output in formula.outputs if output.extent == "block"]
    return max([1, *sizes, *(min(BLOCK_SIZES) for output in formula.outputs if output.dtype == FP4)])


def is_zero_outside(value: Node, missing_row: bool = False) -> bool:
    """Tests whether a value needs no mask past the end of a row, or in a row past the last one.

    Loads give zeros there.
    """
    zero, finite = dict[Node, bool](), dict[Node, bool]()
    for each in ancestors([value]):
        step = STEPS.get(each.op)
        if step is None or not (each.is_wide or missing_row):
            zero[each], finite[each] = each.is_full_size or (each.is_wide and not missing_row), True
        else:
            finite[each] = not step.singular and all(finite[source] for source in each.inputs)
            zero[each] = finite[each] and bool(step.zero_if and step.zero_if(zero[source] for source in each.inputs))
    return zero[value]


def row_dtype(formula: Formula) -> str:
    """Returns the dtype that sets the vector width: that of the first reduced row as it is stored, or else that of the
    first full-size operand.
    """
    stored = {output.node: output.dtype for output in formula.outputs if output.dtype in KERNEL_FLOATS}
    value = next((each.inputs[0] for each in formula.nodes if each.reduces and not formula.is_gradient), None)
    while value is not None and value.is_wide:
        if (value.is_full_size and value.dtype != MASK) or value.dtype in HALVES or value in stored:
            return value.dtype or stored[value]
        full_size = (each for each in value.inputs if any(source.is_full_size for source in ancestors([each])))
        value = next(full_size, None)
    floats = [each for each in formula.operands if each.dtype in FLOATS]
    first = min(floats, key=lambda each: (not each.is_full_size, not each.is_wide), default=formula.outputs[0])
    return first.dtype if first.dtype in FLOATS else "float32"
