"""The interpreter notices each kind of fault, in PTX that is written by hand."""

import numpy as np
import pytest

from . import KernelFault
from .machine import Grid, InterpretedKernel
from .parser import parse

# Two warps copy 64 words to shared memory, and each thread stores the word of a thread in the other warp.
SWAP = """
.entry swap(.param .u64 swap_param_0, .param .u64 swap_param_1) {
    ld.param.b64 %source, [swap_param_0]; ld.param.b64 %target, [swap_param_1];
    griddepcontrol.wait;
    shl.b32 %own, %tid.x, 2; xor.b32 %other, %own, 128;
    mad.wide.u32 %source, %tid.x, 4, %source; mad.wide.u32 %target, %tid.x, 4, %target;
    cp.async.ca.shared.global [%own], [%source], 4, 4; cp.async.commit_group; cp.async.wait_group 0;
    bar.sync 0;
    ld.shared.b32 %value, [%other];
    st.global.b32 [%target], %value;
    ret;
}
"""
FAULTS = {
    "no barrier follows another thread's write": ("bar.sync 0;", "bar.warp.sync -1;"),
    "no barrier follows another thread's read": ("ret;", "st.shared.b32 [%own], 0; ret;"),
    "before the wait for its asynchronous copy": ("wait_group 0", "wait_group 1"),
    "before the wait for the previous kernel": ("griddepcontrol.wait;", ""),
    "depends on unwritten shared memory": ("[%other]", "[%other+256]"),
    "shared access is out of bounds": ("[%other]", "[%other+260]"),
    "shared access is misaligned": ("[%other]", "[%other+2]"),
    "global access is out of bounds": ("[%target],", "[%target+4],"),
    "global access is misaligned": ("[%source],", "[%source+1],"),
    "two threads write other values": ("ret;", "st.shared.b32 [%zero+256], %own; ret;"),
    "all threads wait for each other": ("bar.sync 0;", "barrier.cluster.wait;"),
}


def run(ptx):
    source, target = np.arange(64, dtype=np.uint32), np.zeros(64, np.uint32)
    read, written = ((each.ctypes.data, each.ctypes.data + each.nbytes) for each in (source, target))
    kernel = InterpretedKernel(parse(ptx.replace("{", "{ mov.b32 %zero, 0;")), starts_early=True)
    kernel.launch(Grid(1, 1, 64, 1, 512), [read[0], written[0]], [read], [written])
    return target


def test_a_right_kernel():
    assert run(SWAP).tolist() == [thread ^ 32 for thread in range(64)]


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault(message):
    with pytest.raises(KernelFault, match=message):
        run(SWAP.replace(*FAULTS[message]))


def test_a_write_to_an_input():
    with pytest.raises(KernelFault, match="out of bounds"):
        run(SWAP.replace("st.global.b32 [%target]", "st.global.b32 [%source]"))


@pytest.mark.parametrize("opcode", ["sin.approx.f32", "add.rp.f32", "add.f64", "ld.local.b32", "atom.global.add.f32"])
def test_an_instruction_that_it_lacks_is_refused_even_where_no_thread_reaches_it(opcode):
    with pytest.raises(NotImplementedError, match=opcode):
        run(SWAP.replace("ret;", f"ret; {opcode} %a, %b;"))
