"""Refuses code with instructions that no proxy can watch."""

import dis
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any

import torch

from .errors import Unfollowed

EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"}


def is_singleton(loads: list[dis.Instruction], names: Mapping[str, Any]) -> bool:
    """Tests whether these two instructions end in a constant, or in a dtype that is spelt as `torch.bfloat16` is."""
    first, last = loads
    if (first.opname, last.opname) == ("LOAD_GLOBAL", "LOAD_ATTR") and not last.is_jump_target:
        return names.get(first.argval) is torch and isinstance(getattr(torch, last.argval, None), torch.dtype)
    return last.opname == "LOAD_CONST"


def objections(code: CodeType, outer_cells: Collection[str], names: Mapping[str, Any]) -> Iterator[str]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        following = [each.opname for each in steps[index : index + 3]]
        if step.opname in EFFECTS or (step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer_cells):
            yield "has a side effect"
        elif step.opname == "IS_OP" and (step.is_jump_target or not is_singleton(steps[index - 2 : index], names)):
            yield "uses `is` on two values that are no constants"
        elif step.opname.startswith("MATCH_"):
            yield "matches a structure"
        elif following[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or (step.is_jump_target and following == ["POP_TOP"] * 3):
            yield "has a bare `except`"  # The second form is Python 3.10's.
    for inner in inner_code(code):
        yield from objections(inner, set(outer_cells) & set(inner.co_freevars), names)


def inner_code(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def check_code(code: CodeType, names: Mapping[str, Any]) -> None:
    """Refuses bytecode whose effects a trace would miss. `names` are the function's globals."""
    for objection in objections(code, code.co_freevars, names):
        raise Unfollowed(f"{code.co_name} {objection}")


def stored_attributes(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    return own.union(*map(stored_attributes, inner_code(code)))
