"""The regression gate, the recorded results, and the profiling script."""

import json
import math
import random
import shutil
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from cutenorm.cubins.hashes import package_hash
from perf import models, plain_quantisers, race, redraw, regression, results, show
from perf.blocks import Block
from perf.cases import ALL, HELD_OUT, QUANTISERS, Case
from perf.contenders import OURS, forward_of
from perf.model_blocks import ModelBlock
from perf.models import models_table
from perf.own_spellings import own_spelling
from perf.race import RACES
from perf.report import case_of
from scripts import gpu_record, sweep

from .helpers import ROOT

USAGE = {"registers": 48, "spill_bytes": 0, "shared_bytes": 96, "load_bits": [128], "instructions": 264}


@pytest.mark.parametrize(
    "change",
    [
        {"registers": 49},
        {"spill_bytes": 4},
        {"shared_bytes": 97},
        {"load_bits": [128, 16]},
        {"load_bits": [64]},
        {"instructions": 290},
    ],
    ids=str,
)
def test_the_gate_fails_on_a_regression(change, tmp_path, monkeypatch):
    (tmp_path / "baseline.json").write_text(json.dumps({"compiler": "any", "kernels": {"rms": USAGE}}))
    monkeypatch.setattr(regression, "BASELINE", tmp_path / "baseline.json")
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    monkeypatch.setattr("sys.argv", ["regression"])
    for usage, status in ((USAGE, 0), (USAGE | change, "A kernel has regressed")):
        monkeypatch.setattr(regression, "kernel_usage", lambda usage=usage: {"rms": usage})
        with pytest.raises(SystemExit, match=str(status)):
            regression.main()


def test_the_gate_allows_five_percent_more_time():
    def timed(time):
        return [{"op": "rms", "rows": 1, "width": 8, "dtype": "bfloat16", "copy_us": 2.0, "us": {"cutenorm": time}}]

    assert regression.compare_timings(timed(2.09), timed(2.0)) and not regression.compare_timings(
        timed(2.11), timed(2.0)
    )


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_recorded_race_has_every_case_and_is_marked_when_stale(card):
    recorded = results.load(results.FOLDER / f"race-{card}.json")
    assert [case_of(row) for row in recorded["cases"]] == ALL
    assert "STALE" in regression.recorded_summary(recorded | {"source": "other"})


def test_the_held_out_race_has_every_case_and_no_swept_width():
    recorded = results.load(results.FOLDER / "held-out-h200.json")
    assert [case_of(row) for row in recorded["cases"]] == HELD_OUT
    assert not {case.width for case in HELD_OUT} & {*sweep.WIDTHS, *(case.width for case in ALL)}


@pytest.mark.parametrize("kind", sorted(RACES.keys() - {"race", "held-out"}))
def test_the_other_races_have_every_case(kind):
    assert [case_of(row) for row in results.load(results.FOLDER / f"{kind}-h200.json")["cases"]] == RACES[kind]


@pytest.mark.parametrize("op", QUANTISERS)
def test_the_race_of_dynamic_scales_counts_their_bytes_and_checks_them(device, op):
    case = Case(op, 512, 2048)
    tensors = case.inputs(device)
    outputs, expected = forward_of(OURS, case)(tensors), race.expected_outputs(case, tensors)
    assert sum(each.nbytes for each in (tensors["x"], *outputs)) == pytest.approx(case.bytes_moved, rel=1e-3)
    race.check(OURS, case, outputs, expected)
    with pytest.raises(ArithmeticError):
        race.check(OURS, case, forward_of(OURS, case)(tensors | {"x": -tensors["x"]}), expected)


@pytest.mark.parametrize("op", QUANTISERS)
def test_inductor_is_given_the_same_quantisers(op):
    case = Case(op, 256, 1024)
    tensors = case.inputs("cpu")
    outputs = plain_quantisers.rmsnorm_quant(*tensors.values(), **QUANTISERS[op][0])
    race.check("compile", case, outputs, race.expected_outputs(case, tensors))


@pytest.mark.parametrize(
    "block",
    [
        *(Block(op, (2, 6, 8, 16)) for op in ("rope_halves", "rope_adjacent")),
        *(ModelBlock(op, (2, 6, 8, 16)) for op in ("lone_rope", "across_heads")),
        Block("channel_l2", (1, 8, 2, 3, 4)),
    ],
    ids=str,
)
def test_a_models_own_spelling_computes_its_block(block):
    arguments = [each.float() for each in block.inputs("cpu").values()]
    whole = torch.compile(own_spelling(block.norm, block.shape), backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(*arguments), block.function(*arguments))


def test_models_take_turns_until_two_percent_is_real(monkeypatch):
    noise = random.Random(0)
    monkeypatch.setattr(models, "random", noise)
    monkeypatch.setattr(models, "wall_time", lambda step, count: step())
    steady = {"Inductor": lambda: 1e4, "backend": lambda: 9e3}
    for spread, counts in ((0.001, range(20, 21)), (0.05, range(100, 600)), (2.0, range(20, 1000))):
        times = {"patched": 9.8e3, "eager": 1e4}
        noisy = {way: partial(noise.lognormvariate, math.log(times[way]), spread) for way in times}
        ratios = models.ratios_of(models.wall_times(steady | noisy))
        assert ratios["backend"] == [0.9] * 20 and len(ratios["patched"]) in counts
        assert spread > 1 or abs(statistics.median(ratios["patched"]) - 0.98) < 0.02
        assert (models.error_of(ratios["patched"]) < 0.005) == (spread < 1)


def test_a_way_takes_as_many_steps_a_turn_as_its_rival(monkeypatch):
    """These two lie on either side of the time at which a turn goes from two steps to one."""
    monkeypatch.setattr(models, "wall_time", lambda step, count: step() + 600 / count)
    turns = models.wall_times({"Inductor": lambda: 9.3e3, "backend": lambda: 9.5e3})
    assert models.ratios_of(turns)["backend"] == [9.8e3 / 9.6e3] * 20


def test_a_model_that_fails_is_named_and_fails_the_run(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["models", "--match", "^BERT", "--output", str(tmp_path)])
    monkeypatch.setattr(results, "require_gpu", lambda: None)
    monkeypatch.setattr(models, "prepare", lambda *arguments: 1 / 0)
    with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match="Not measured: BERT"):
        monkeypatch.setattr(models, "workers", lambda count: nullcontext(pool.submit))
        models.main()
    assert "BERT failed: ZeroDivisionError" in capsys.readouterr().out and not any(tmp_path.iterdir())


def test_the_first_releases_results_for_models_still_open():
    assert "| 1.165 " in models_table(results.load(ROOT / "tests/data/models_0.1.json")["us"])


def test_one_command_shows_every_recorded_case(monkeypatch, capsys):
    for names in ([], [str(ROOT / "tests/data/models_0.1.json")]):
        monkeypatch.setattr("sys.argv", ["show", *names])
        show.main()
    output = capsys.readouterr().out
    assert "| 1.165 " in output and all(f"| {case} " in output for case in (*ALL, *RACES["blocks"]))


@pytest.mark.parametrize("page", redraw.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_recorded_results(page):
    assert redraw.redrawn(page) == page.read_text(encoding="utf-8")


@pytest.mark.skipif(torch.cuda.is_available() and bool(shutil.which("ncu")), reason="nothing is missing here")
def test_the_profiling_script_says_what_is_missing():
    run = subprocess.run([ROOT / "scripts/profile.sh", "rms", "16", "64"], capture_output=True, text=True)
    assert (
        run.returncode == 1 and ("needs a CUDA GPU" if shutil.which("ncu") else "ncu is not on the PATH") in run.stderr
    )


@pytest.mark.parametrize(
    ("on_gpu", "long", "word", "status"),
    [(package_hash(), package_hash(), "fresh", 0), ("other", package_hash(), "STALE: this source", 1),
     (package_hash(), "other", "STALE: the long checks", 1)],
    ids=["same", "other on the GPU", "other in the long checks"],
)  # fmt: skip
def test_a_tag_needs_a_gpu_record_of_its_own_source(on_gpu, long, word, status, tmp_path, monkeypatch, capsys):
    record = {"source": on_gpu, "tests": {"passed": 1}, "card": "H200", "date": "today"}
    record["long checks"] = {"source": long, "tests": {"passed": 2}}
    (tmp_path / "record.json").write_text(json.dumps(record))
    monkeypatch.setattr(gpu_record, "RECORD", tmp_path / "record.json")
    for flags, wanted in (([], 0), (["--require-fresh"], status)):
        monkeypatch.setattr("sys.argv", ["gpu_record", "status", *flags])
        with pytest.raises(SystemExit) as stop:
            raise SystemExit(gpu_record.main() or 0)
        assert stop.value.code == wanted and word in capsys.readouterr().out


def test_a_result_names_the_copy_of_a_package_that_is_imported(tmp_path, monkeypatch):
    for version in ("2.0", "1.0"):
        (folder := tmp_path / version / f"twice-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: twice\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
    assert results.installed_versions(["twice", "not-installed"]) == {"twice": "1.0"}


def test_the_long_checks_renew_only_their_part_of_the_record(tmp_path, monkeypatch):
    (path := tmp_path / "record.json").write_text(json.dumps({"source": "other", "card": "H200"}))
    monkeypatch.setattr(gpu_record, "RECORD", path)
    monkeypatch.setattr(gpu_record, "run_tests", lambda marks, *_, **__: {marks: 1})
    monkeypatch.setattr("sys.argv", ["gpu_record", "run", "--only", "long"])
    gpu_record.main()
    record = json.loads(path.read_text())
    long = record.pop("long checks")
    assert record == {"source": "other", "card": "H200"}
    assert long["source"] == package_hash() and long["tests"] == {"long and not gpu": 1}
