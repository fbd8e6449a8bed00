"""Reads the PTX of one kernel into a list of instructions."""

import re
from dataclasses import dataclass
from itertools import count

STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\s*\{[^}]*\}|[^,]+")


@dataclass(frozen=True)
class Instruction:
    opcode: str  # such as "ld.global.v4.b32"
    operands: tuple  # each is a string, or a tuple of them where PTX has braces
    predicate: str | None
    negated: bool
    scope: int  # Inline assembly repeats its labels, so each pair of braces has a number.

    def __str__(self):
        return f"{self.opcode} {self.operands}"


@dataclass(frozen=True)
class Listing:
    instructions: list[Instruction]
    labels: dict[tuple[int, str], int]
    parameter_bytes: list[int]
    variables: dict[str, int]  # the kernel's own global arrays, with their sizes

    def target_of(self, branch):
        (label,) = branch.operands
        return self.labels.get((branch.scope, label), self.labels.get((0, label)))


def operand_of(text):
    text = text.strip()
    return tuple(each.strip() for each in text.strip("{}").split(",")) if text.startswith("{") else text


def parse(ptx):
    text = re.sub(r"//.*", "", ptx)
    header, _, body = text[text.index(".entry") :].partition("{")
    instructions, labels, scopes, numbers = [], {}, [0], count(1)
    for statement in STATEMENT.finditer(body[: body.rindex("}")]):
        if statement["brace"] == "{":
            scopes.append(next(numbers))
        elif statement["brace"]:
            scopes.pop()
        elif statement["label"]:
            labels[scopes[-1], statement["label"]] = len(instructions)
        elif not statement["text"].startswith("."):
            negation, predicate, opcode, rest = INSTRUCTION.match(statement["text"].strip()).groups()
            operands = tuple(map(operand_of, OPERAND.findall(rest)))
            instructions.append(Instruction(opcode, operands, predicate, bool(negation), scopes[-1]))
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header)]
    variables = {name: int(size) for name, size in re.findall(r"\.global \.align \d+ \.u8 (\w+)\[(\d+)\]", body)}
    return Listing(instructions, labels, sizes, variables)
