"""The backward kernel's timetable, and the limit on a forward's blocks: they change when work is done, and no bit."""

import pytest
import torch

from cutenorm.runtime import device, plan
from cutenorm.runtime.backward_launches import backward_schedule
from cutenorm.spec import Formula, Target
from cutenorm.timing import capture_stream, device_time
from cutenorm.tuning.occupancy import block_limit, limiting_shared_memory
from cutenorm.tuning.pace import SHARE, Memory
from perf.cases import Case
from perf.contenders import call_of, variants_of

from .helpers import BF16, inputs, run

H200 = Memory(4800.0, 50 * 2**20)


@pytest.fixture
def throttled_card():
    if not device.card(torch.cuda.current_device()).target.throttled:
        pytest.skip("kernels hold no reads back on this card")


def planned_nanoseconds(x, dy, weight):
    card = device.Recorder(Target.named("sm_90"))
    card.memory, card.multiprocessors, card.resident_clusters = H200, 132, lambda variant: 132
    read = {"x": x, "dy": dy, "weight": weight, "rstd": x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)}
    (launch,) = backward_schedule(read, {"dx": torch.empty_like(x)}, Formula(), {}, card).launches
    return launch.values["tile_nanoseconds"] * launch.values["rows"] / launch.variant.tiling.tile_rows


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


def test_inputs_that_fit_in_the_l2_cache_are_not_paced():
    assert planned_nanoseconds(meta(2048, 4096), meta(2048, 4096), meta(4096)) == 0


def test_several_waves_of_blocks_are_not_paced():
    x = meta(256, 64, 4096)
    assert (
        planned_nanoseconds(x, x, meta(256, 1, 4096)) == 0 < planned_nanoseconds(x[:128], x[:128], meta(128, 1, 4096))
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("throttled_card")
@pytest.mark.parametrize("width", [1024, 4097, 18432])
def test_a_slow_timetable_is_kept_and_changes_no_bit(width, monkeypatch):
    card, case = device.card(torch.cuda.current_device()), Case("ln_bwd", 2**25 // width, width)
    tensors = inputs(case.rows, width, "cuda", names=("x", "weight", "bias", "dy"))
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(capture_stream()):  # one thread's plans
        torch.cuda.synchronize()
        usual = run(True, tensors)
        monkeypatch.setattr(card, "memory", Memory(100.0, 0))
        monkeypatch.setattr(plan.state, "plans", {})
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
