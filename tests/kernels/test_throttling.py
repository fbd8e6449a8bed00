"""The backward kernel's timetable, and the limit on a forward's blocks: they change when work is done, and no bit."""

import re
from functools import partial
from unittest import mock

import pytest
import torch

import cutenorm
from cutenorm.commands.timing import capture_stream, device_time
from cutenorm.kernels.build import build
from cutenorm.ops.evaluation import Evaluation
from cutenorm.planning import device, execution
from cutenorm.specs.target import Target
from cutenorm.tuning.occupancy import block_limit, limiting_shared_memory
from cutenorm.tuning.pace import SHARE, Memory
from perf.busy_card import time_beside
from perf.cases import Case
from perf.contenders import call_of, variants_of
from perf.model_blocks import ModelBlock

from ..helpers import BF16, inputs, run

H200 = Memory(4800.0, 50 * 2**20)


@pytest.fixture
def throttled_card():
    if not device.card(torch.cuda.current_device()).target.throttled:
        pytest.skip("kernels hold no reads back on this card")


def launches_of(call, fitting=2):
    launches, real = [], Evaluation.schedule
    spy = mock.patch.object(Evaluation, "schedule", lambda *arguments: launches.extend(real(*arguments).launches))
    with spy, execution.recording(Target.named("sm_90")) as card:
        card.memory, card.multiprocessors, card.resident_clusters = H200, 132, lambda *_: fitting * 132
        call()
    return launches


def planned_nanoseconds(x, dy, weight):
    y = cutenorm.rmsnorm(leaf := x.detach().requires_grad_(), weight)
    (launch,) = launches_of(lambda: torch.autograd.grad(y, leaf, dy))
    return launch.values["tile_nanoseconds"] * launch.values["rows"] / launch.variant.tiling.tile_rows


def slow_down_the_timetable(monkeypatch):
    """To 100 bytes a nanosecond, in this thread."""
    monkeypatch.setattr(device.card(torch.cuda.current_device()), "memory", Memory(100.0, 0))
    for name in ("plans", "shortcuts", "call_plans"):
        monkeypatch.setattr(execution.state, name, execution.Memo())


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


@pytest.mark.parametrize(
    ("dy", "tensors"),
    [(meta(16384, 4096), 3), (meta(1, 1).expand(16384, 4096), 2), (meta(16384, 3 * 4096)[:, :4096], 3)],
    ids=["dense", "expanded", "sliced"],
)
def test_the_pace_follows_the_bytes_that_dram_must_move(dy, tensors):
    x = meta(16384, 4096)
    wanted = tensors * x.nbytes / (SHARE * H200.peak_bytes_per_nanosecond)
    assert planned_nanoseconds(x, dy, meta(4096)) == pytest.approx(wanted, rel=0.001)


def test_a_backward_that_leaves_sms_idle_keeps_its_blocks_apart():
    for samples, wanted in ((16, limiting_shared_memory(1, Target.named("sm_90"))), (12, 0)):
        y = cutenorm.rmsnorm(x := meta(samples, 4096, 1152).requires_grad_(), meta(samples, 1, 1152))
        (launch,) = launches_of(partial(torch.autograd.grad, y, x, y))
        assert launch.shared_memory == wanted


@pytest.mark.parametrize(("samples", "limit"), [(2, 1), (3, 2), (5, 0)])
def test_a_group_norms_backward_spreads_its_blocks_evenly(samples, limit):
    x = meta(samples, 56, 56, 960).movedim(-1, 1).requires_grad_()
    y = cutenorm.group_norm(x, 32, meta(960), meta(960), activation="silu")
    for launch in launches_of(partial(torch.autograd.grad, y, x, x)):
        least = limiting_shared_memory(limit, launch.variant.target) if limit else 0
        assert launch.shared_memory == max(least, launch.variant.spec.spread_bytes)
        assert not limit or (limit - 1) * 132 < launch.grid[0] <= limit * 132


@pytest.mark.parametrize(("rows", "width", "is_plain"), [(2048, 5120, True), (8200, 4096, False), (2048, 8192, False)])
def test_only_a_moderate_add_drops_its_limit_behind_a_gemm(rows, width, is_plain):
    (launch,) = launches_of(partial(cutenorm.add_rmsnorm, meta(rows, width), meta(rows, width)))
    assert launch.is_plain_after_gemms == is_plain


def test_inputs_that_fit_in_the_l2_cache_are_not_paced():
    assert planned_nanoseconds(meta(2048, 4096), meta(2048, 4096), meta(4096)) == 0


def test_several_waves_of_blocks_are_not_paced():
    x = meta(256, 64, 4096)
    assert (
        planned_nanoseconds(x, x, meta(256, 1, 4096)) == 0 < planned_nanoseconds(x[:128], x[:128], meta(128, 1, 4096))
    )


@pytest.mark.parametrize("enable_pdl", [None, True, False])
@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm"])
def test_a_drop_in_signals_its_successor_early_unless_told_not_to(name, enable_pdl):
    tensors = [meta(16, 4096) for _ in range(1 + ("add" in name))]
    (launch,) = launches_of(partial(getattr(cutenorm.flashinfer, name), *tensors, meta(4096), enable_pdl=enable_pdl))
    assert launch.values["signals_early"] == (enable_pdl is not False)
    assert re.search(r"@\S+ bra\s+\S+;\s+(//.*\s+)*griddepcontrol.launch_dependents", build(launch.variant).ptx)


@pytest.mark.gpu
@pytest.mark.usefixtures("throttled_card")
@pytest.mark.parametrize("held", [1, 16])
def test_no_block_keeps_a_timetable_while_another_stream_holds_some_sms(held, monkeypatch):
    case = Case("rms_bwd", 8192, 8192)
    slow_down_the_timetable(monkeypatch)
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(capture_stream()):
        assert min(time_beside([call_of(case, "cuda")], held)) * 1000 < case.bytes_moved / 100 / 2


@pytest.mark.gpu
@pytest.mark.usefixtures("throttled_card")
@pytest.mark.parametrize("width", [1024, 4097, 18432])
def test_a_slow_timetable_is_kept_and_changes_no_bit(width, monkeypatch):
    case = Case("ln_bwd", 2**25 // width, width)
    tensors = inputs(case.rows, width, "cuda", names=("x", "weight", "bias", "dy"))
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(capture_stream()):  # one thread's plans
        torch.cuda.synchronize()
        usual = run(True, tensors)
        slow_down_the_timetable(monkeypatch)
        assert all(torch.equal(result, usual[name]) for name, result in run(True, tensors).items())
        assert device_time([call_of(case, "cuda")], replays=3) * 1000 > case.bytes_moved / 100


@pytest.mark.gpu
@pytest.mark.usefixtures("throttled_card")
def test_unused_shared_memory_gives_each_limit_on_the_blocks():
    card, case = device.card(torch.cuda.current_device()), Case("rms", 16, 256)
    call_of(case, "cuda")()
    (variant,) = variants_of(case, card.target)
    for limit in range(1, 32):
        resident = card.resident_clusters(variant, limiting_shared_memory(limit, card.target))
        assert resident == limit * card.multiprocessors


@pytest.mark.parametrize(
    ("op", "rows", "wanted"),
    [("rms", 528, 8), ("rms", 529, 5), ("rms", 16384, 8), ("add", 528, 8), ("add", 529, 4), ("add", 16384, 4)],
)
def test_blocks_are_spread_evenly_where_two_launches_do_not_fit(op, rows, wanted):
    (variant,) = variants_of(Case(op, rows, 4096), Target.named("sm_90"))
    assert block_limit(variant.tiling, rows, fitting=8, multiprocessors=132) == wanted


@pytest.mark.parametrize(
    ("op", "tokens", "limit"), [("lone_rope", 2048, 8), ("lone_rope", 2, 0), ("across_heads", 2048, 0)]
)
def test_only_a_large_rotation_with_no_norm_has_few_blocks_on_an_sm(op, tokens, limit):
    (launch,) = launches_of(call_of(ModelBlock(op, (4, tokens, 32, 128)), "meta"), fitting=16)
    assert launch.shared_memory == (limit and limiting_shared_memory(limit, launch.variant.target))
