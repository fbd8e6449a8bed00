"""A formula as one line of JSON, which is what exported programs hold. docs/formulas.md gives the format."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any

from .definition import EXTENTS, Formula, Output
from .dtypes import BLOCK_SIZES, CODE_MAX, E4M3, E8M0, FLOATS, FP4, INDICES, MASK
from .graph import Broadcast, Node, literal, node, number, operand
from .pairing import Pairing
from .steps import STEPS, Step
from .windows import Cut, Window, WindowMap, overlap, tensor_count

VERSION = 1
# Far above what `fuse` takes, since derived gradients are longer than their formulas.
MOST_STEPS, MOST_CHARACTERS = 2048, 2**17


class FormulaError(ValueError):
    """A formula's text is damaged, or comes from a newer cutenorm."""


@lru_cache(maxsize=4096)
def to_text(formula: Formula) -> str:
    references: dict[Node, Any] = {each: each.name for each in (*formula.operands, *formula.numbers)}
    steps: list[list[Any]] = []
    for each in formula.nodes:
        if each.op == "literal":
            references[each] = float(each.name)
        elif each not in references:
            references[each] = f"%{len(steps)}"
            steps.append([each.op, *(references[source] for source in each.inputs), *filter(None, [each.dtype])])
    outputs = [written_output(output) | {"node": references[output.node]} for output in formula.outputs]
    operands = [[each.name, each.broadcast, each.dtype] for each in formula.operands]
    numbers = [each.name for each in formula.numbers]
    parts = {"version": VERSION, "operands": operands, "numbers": numbers, "steps": steps, "outputs": outputs}
    optional = {"groups": formula.groups, "windows": formula.windows and formula.windows._asdict()}
    present = {key: value for key, value in optional.items() if value}
    return json.dumps(parts | {"gradient": formula.is_gradient} | present, separators=(",", ":"))


def written_output(output: Output) -> dict[str, Any]:
    part = {"part": None, "second": True} if output.part == 1 else {"part": output.part or None}
    return {key: value for key, value in (vars(output) | part).items() if value is not None}


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def one_of(value: str, allowed: Collection[str], what: str) -> str:
    require(value in allowed, f"{value!r} is no {what} that this version knows")
    return value


def kind_of(value: Node) -> str:
    return value.broadcast.value if value.broadcast else value.op


def check_tables(step: Step, inputs: Sequence[Node]) -> None:
    """Checks the inputs of a step that reads a table, because kernels make addresses from them."""
    kinds = tuple(map(kind_of, inputs))
    takers: dict[str, list[tuple[str, ...]]] = {
        "look_up": [("table", "index")],
        "pick": [("table", "index")],
        "angles": [("table",), ("look_up",)],
    }
    allowed = takers.get(step.name, [()])
    special = tuple(kind for kind in kinds if kind in ("table", "index", "look_up"))
    require(special in allowed and kinds[: len(special)] == special, f"{step.name} cannot take {', '.join(kinds)}")
    if step.moves:
        layout = inputs[1 + (step.name == "if_rotated") :]
        require(all(each.op == "literal" for each in layout), f"{step.name}'s pairing is not made of literals")
        pairing = Pairing.of(step(*inputs))
        fits = step.name != "angles" or float(layout[1].name) in (pairing.size, pairing.size / 2)
        require(pairing.is_valid and fits, f"{step.name}'s pairing {tuple(pairing)} is impossible")


def check_blocks(output: Output, is_gradient: bool) -> None:
    name, has_blocks = output.name, output.extent == "block"
    require(has_blocks or (output.block, output.swizzled) == (None, None), f"{name} has no blocks to lay out")
    is_size = output.block is None or (type(output.block) is int and output.block in BLOCK_SIZES)
    require(is_size, f"{name} has blocks of {output.block!r}")
    if output.swizzled is not None:
        is_count = type(output.swizzled) is int and output.swizzled >= 0
        require(is_count and output.dtype in (E4M3, E8M0), f"{name} cannot be swizzled")
    require(output.dtype != E8M0 or has_blocks, f"{name} is no block scale, but has the dtype of one")
    require(output.dtype != FP4 or (output.extent == "element" and not is_gradient), f"{name} cannot be packed")


class Reader:
    def __init__(self, parts: dict[str, Any]) -> None:
        for part in parts:
            one_of(
                part,
                ("version", "operands", "numbers", "steps", "outputs", "gradient", "groups", "windows"),
                "part of a formula",
            )
        self.is_gradient = parts["gradient"] is True
        require(len(parts["steps"]) <= MOST_STEPS, f"it has more than {MOST_STEPS} steps")
        self.operands = tuple(
            operand(
                str(name),
                one_of(broadcast, list(Broadcast), "broadcast"),
                one_of(
                    dtype,
                    INDICES if broadcast == "index" else FLOATS if broadcast == "table" else (*FLOATS, MASK),
                    "operand dtype",
                ),
            )
            for name, broadcast, dtype in parts["operands"]
        )
        self.numbers = tuple(number(str(name)) for name in parts["numbers"])
        self.named = {each.name: each for each in (*self.operands, *self.numbers)}
        require(len(self.named) == len(self.operands) + len(self.numbers), "two of its inputs have one name")
        for index, (name, *arguments) in enumerate(parts["steps"]):
            self.named[f"%{index}"] = self.step(name, arguments)
        self.outputs = tuple(self.output(dict(each)) for each in parts["outputs"])
        is_fill = all(each.node.op == "literal" for each in self.outputs)  # A pad's zeros come from such a kernel.
        require((self.operands or is_fill) and self.outputs, "it has no operand or no output")

    def value(self, reference: object) -> Node:
        if isinstance(reference, float) and math.isfinite(reference):
            return literal(reference)
        require(reference in self.named, f"{reference!r} is used before it is defined")
        return self.named[str(reference)]

    def step(self, name: str, arguments: list[Any]) -> Node:
        step = STEPS[one_of(name, STEPS, "step")]
        dtype = one_of(arguments.pop(), FLOATS, "dtype to round to") if name == "round" else None
        require(len(arguments) == step.arity, f"{name} takes {step.arity} inputs, not {len(arguments)}")
        inputs = list(map(self.value, arguments))
        check_tables(step, inputs)
        return node(name, *inputs, dtype=dtype) if dtype else step(*inputs)

    def output(self, given: dict[str, Any]) -> Output:
        if "second" in given:
            require(given.pop("second") is True, f"{given['name']}'s part is no flag")
            given["part"] = 1
        for key in given:
            one_of(key, [field.name for field in fields(Output)], "field of an output")
        tuples: dict[str, Any] = {key: tuple(given[key]) for key in ("order", "spans") if key in given}
        read: dict[str, Any] = {"name": str(given["name"]), "node": self.value(given["node"])}
        output = Output(**given | tuples | read)
        one_of(output.dtype, FLOATS if output.spans is not None else (*FLOATS, *CODE_MAX, E8M0), "output dtype")
        one_of(output.extent, EXTENTS[:2] if self.is_gradient else EXTENTS, "extent")
        require(self.is_gradient or output.spans is None, f"{output.name} is summed over rows, but is no gradient")
        order, like = output.order or (), output.like or 0
        require(all(type(value) is int for value in (like, *order)), f"{output.name}'s layout is not in whole numbers")
        require(sorted(order) == list(range(len(order))), f"{output.name}'s order is no permutation")
        require(0 <= like < max(1, len(self.operands)), f"{output.name} is laid out like an operand that is not there")
        require(all(type(flag) is bool for flag in output.spans or ()), f"{output.name}'s spans are not flags")
        require(kind_of(output.node) not in ("table", "look_up", "index"), f"{output.name} is a table or an index")
        require(type(output.part) is int and output.part >= 0, f"{output.name}'s part is no whole number")
        require(output.extent in ("element", "block") or not output.node.is_wide, f"{output.name} is too wide")
        check_blocks(output, self.is_gradient)
        return output


def checked_groups(formula: Formula) -> Formula:
    require(type(formula.groups) is int and formula.groups > 0, f"it has {formula.groups!r} groups")
    require(any(each.is_full_size for each in formula.operands), "no operand gives its groups a shape")
    for each in (*formula.operands, *formula.expanded.nodes):
        step = STEPS.get(each.op)
        has_columns = (
            step.positional or step.moves or step.merge == "max" if step else kind_of(each) in ("table", "index")
        )
        require(not has_columns, f"a formula over groups has no {kind_of(each)}")
    for output in formula.outputs:
        is_plain = output.dtype in FLOATS and output.extent in EXTENTS[: 2 if output.spans is None else 1]
        require(is_plain, f"a formula over groups cannot give {output.name}")
    return formula


def read_window(tensor: Any, cuts: Sequence[Sequence[Any]]) -> Window:
    window = Window(tensor, tuple(Cut(*each) for each in cuts))
    require(
        all(type(each) is int for each in (tensor, *(number for cut in cuts for number in cut[:4]))),
        "a window is not in whole numbers",
    )
    for cut in window.cuts:
        is_inside = cut.axis < 0 <= cut.start < cut.stop <= cut.size
        require(is_inside and (cut.drops is False or cut.stop == cut.start + 1), f"the cut {tuple(cut)} is impossible")
    require(all(a.axis < b.axis for a, b in pairwise(window.cuts)), "a window's cuts are out of order")
    return window


def with_checked_windows(formula: Formula, given: dict[str, Any]) -> Formula:
    """Checks that no window leaves its tensor or meets another, because kernels make addresses from them."""
    windows = WindowMap(**{key: tuple(read_window(*each) for each in listed) for key, listed in given.items()})
    for side, ports in zip(windows, (formula.operands, formula.outputs), strict=False):
        is_numbered = {each.tensor for each in side} == set(range(tensor_count(side)))
        require(len(side) == len(ports) and is_numbered, "its windows are not those of its operands and outputs")
        for first, second in (pair for pair in combinations(side, 2) if pair[0].tensor == pair[1].tensor):
            require(not overlap(first.cuts, second.cuts), "two of its windows overlap")
    for result in range(tensor_count(windows.outputs)):
        cuts = {cut for each in windows.outputs + windows.repeats if each.tensor == result for cut in each.cuts}
        require(len({cut.axis for cut in cuts}) == len({(cut.axis, cut.size) for cut in cuts}), "an axis has two sizes")
    for output, window in zip(formula.outputs, windows.outputs, strict=True):
        is_plain = output.dtype in FLOATS and output.extent in EXTENTS[:2]
        require(is_plain or not window.cuts, f"{output.name} cannot be a window")
    return replace(formula, windows=windows)


@lru_cache(maxsize=4096)
def from_text(text: str) -> Formula:
    try:
        require(len(text) <= MOST_CHARACTERS, f"it has more than {MOST_CHARACTERS} characters")
        parts = json.loads(text)
        version = parts["version"]
        if version <= VERSION:
            require(version == VERSION, f"its version is {version}")
            reader = Reader(parts)
            formula = Formula(reader.operands, reader.numbers, reader.outputs, reader.is_gradient, parts.get("groups"))
            formula = with_checked_windows(formula, parts["windows"]) if "windows" in parts else formula
            return formula if formula.groups is None else checked_groups(formula)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormulaError(f"formula is damaged, or needs a newer cutenorm: {cause}") from error
    raise FormulaError(f"formula has version {version}, and this cutenorm reads up to {VERSION}. Upgrade cutenorm.")
