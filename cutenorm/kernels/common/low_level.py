"""The only file that imports the DSL's private MLIR.

`when` and `loop` are run-time control flow for generators, which the DSL's preprocessor cannot rewrite. Only the
low-level copies use them. A value cannot leave such a block, except through a register tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass import Boolean, Int32, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf


@contextmanager
def when(condition: Boolean | bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


@contextmanager
def loop(start: Int32 | int, stop: Int32 | int, step: Int32 | int = 1) -> Iterator[Int32]:
    operation = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    # Unrolling these only costs registers and compile time.
    operation.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with ir.InsertionPoint(operation.body):
        yield Int32(operation.induction_variable)
        scf.YieldOp([])


def assembly(text: str, constraints: str, result: type[Numeric], *arguments: Numeric) -> Numeric:
    """Emits inline PTX that names a special register, whose % `cute.arch.inline_ptx` would take for an operand."""
    values = [argument.ir_value() for argument in arguments]
    return result(llvm.inline_asm(result.mlir_type, values, text, constraints, has_side_effects=True))
