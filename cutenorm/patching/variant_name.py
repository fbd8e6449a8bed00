"""A short description of a traced norm, for `patch`'s report."""

from ..formula.dtypes import HALVES
from ..formula.graph import Node, ancestors, literal
from ..formula.steps import ACTIVATIONS
from ..formula.text import from_text
from ..tracing.assembly import Program

LARGEST_EPS = 0.1


def is_parameter(value: Node) -> bool:
    return value.is_wide and not any(each.is_full_size for each in ancestors([value]))


def variant_name(program: Program) -> str:
    formula = from_text(program.formula)
    nodes, results = formula.expanded.nodes, [output.node for output in formula.expanded.outputs]
    used = {each.op for each in nodes}
    sums = [each.inputs for each in nodes if each.op == "add"]
    normalised = [each for each in nodes if each.is_wide and any(source.reduces for source in ancestors([each]))]
    rounded_to = [each.dtype for each in normalised if each.dtype in HALVES and each not in results]
    axes = [arguments[0] for _, views in program.operands[:1] for op, _, arguments, _ in views if op == "movedim"]
    rank, eps = len(formula.outputs[0].order or ()), [each for each in program.numbers if 0 < each <= LARGEST_EPS]
    full_size = sum(each.is_full_size for each in formula.operands)
    features = {
        "no weight": len(formula.operands) == full_size,
        "bias": len(formula.operands) - full_size > 1,
        "weight_offset=1": any(literal(1) in terms and any(map(is_parameter, terms)) for terms in sums),
        **{f"round_to={dtype}": True for dtype in rounded_to[:1]},
        **{f"dim={axis % rank}": True for axis in axes[:1]},
        f"{formula.groups} groups": bool(formula.groups),
        "gate or residual": full_size > 1,
        **{name: any(each.op == name for each in formula.nodes) for name in ACTIVATIONS},
    }
    parts = [f"eps={each:g}" for each in eps[:1]] + [name for name, is_present in features.items() if is_present]
    is_centred = any(each.op == "subtract" and each.is_wide and not each.inputs[1].is_wide for each in normalised)
    name = "layernorm" if is_centred else "rmsnorm" if "per_column" in used else "l2norm"
    return f"{'group_norm' if formula.groups else name}({', '.join(parts)})"
