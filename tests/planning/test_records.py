"""Records of a run's calls, and the bundles that are built from them."""

import json
import random
import sys
from dataclasses import replace

import pytest
import torch

import cutenorm
from cutenorm import flashinfer
from cutenorm.__main__ import parser
from cutenorm.commands.bundle_contents import variants_for
from cutenorm.cubins import sources
from cutenorm.cubins.bundle import Bundle
from cutenorm.planning import execution, records
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from perf.blocks import Block
from perf.contenders import call_of

from ..helpers import BF16, FP32, ROOT, finish, long_except, python, randn, start_python

HOPPER = Target.named("sm_90")
SIZES = (1, 1, 2, 3, 12, 16, 77, 256, 1000, 4096, 9001)


@pytest.fixture
def record(tmp_path, monkeypatch):
    execution.state.clear()
    monkeypatch.setenv("CUTENORM_RECORD", str(tmp_path / "kernels.jsonl"))
    return tmp_path / "kernels.jsonl"


def held(path, target=HOPPER):
    return set(variants_for(target, [], [], parser().parse_args(["compile", "--record", str(path)])))


def block(op, *rest):
    return lambda device, *leading: call_of(Block(op, (*leading, *rest)), device)()


def serving(device, batch, tokens):
    qkv, table = randn(batch, tokens, 12, 64, device=device), randn(50, 32, device=device, dtype=FP32)
    positions, weight = torch.zeros(batch, tokens, dtype=torch.int64, device=device), randn(64, device=device)
    q, k, _ = qkv.split([8, 2, 2], 2)
    cutenorm.qk_norm_rope(q, k, weight, weight, table, table, positions=positions, inplace=True)
    x, residual = randn(2, batch * tokens, 768, device=device)
    flashinfer.add_rmsnorm_fp4quant(x, residual, x[0].clone(), output_both_sf_layouts=True)
    cutenorm.rmsnorm_quant(qkv.flatten(2), scale="block", block_size=64)


def named_adaln(device, batch, tokens):
    x, modulation = randn(batch, tokens, 256, device=device, grad=True), randn(batch, 1, 1536, device=device, grad=True)
    y = cutenorm.layernorm(x, *modulation.chunk(6, -1)[:2], weight_offset=1.0)
    y.backward(torch.empty_like(y))


def images(device, batch, unused):
    x, weight = randn(batch, 9, 8, 64, device=device, grad=True).movedim(-1, 1), randn(64, device=device, grad=True)
    y = cutenorm.group_norm(x, 8, weight, pre_bias=randn(batch, 64, device=device, grad=True), activation="silu")
    y.backward(torch.empty_like(y))


def channels(device, batch, rows):
    cutenorm.layernorm(randn(batch, 96, rows, 8, device=device), dim=1)


RUNS = {
    "sandwich": block("sandwich_bwd", 256),
    "gated adaLN": block("gated_adaln", 256),
    "post-norm": block("post_norm_bwd", 1001),
    "RoPE": block("rope_halves_bwd", 8, 64),
    "serving": serving,
    "adaLN": named_adaln,
    "GroupNorm": images,
    "dim=1": channels,
}


@pytest.mark.parametrize("sizes", long_except([(2, 32)], [(1, 5), (2, 32)]), ids=str)
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.long
def test_a_record_gives_the_fastest_kernels_for_every_row_count_and_architecture(record, device, name, sizes):
    RUNS[name](device, *sizes)
    for target in (HOPPER, Target.named("sm_80")):
        variants, pick = held(record, target), random.Random(0)
        for other in [sizes, (1, 1), *((pick.choice(SIZES), pick.choice(SIZES)) for _ in range(25))]:
            with recording(target) as recorder:
                RUNS[name]("meta", *other)
            assert recorder.fastest and (recorder.fastest | recorder.general).keys() <= variants, other
        assert len(variants) < 80


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.long
def test_the_general_kernels_compile(name):
    with recording(HOPPER) as recorder:
        RUNS[name]("meta", 2, 5)
    assert recorder.general and all(sources.compiled(variant).image for variant in recorder.general)


@pytest.mark.parametrize("name", ["sandwich", "RoPE", "serving", "adaLN"])
def test_a_record_of_one_row_serves_many(record, name):
    RUNS[name]("cpu", 1, 1)
    with recording(HOPPER) as recorder:
        for sizes in ((1, 1), (7, 1), (1, 4000), (8, 4096)):
            RUNS[name]("meta", *sizes)
    assert (recorder.fastest | recorder.general).keys() <= held(record)


def test_the_backend_and_a_patched_model_are_recorded(record, device):
    model = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.LayerNorm(48)).to(device)
    torch.compile(lambda x: model(x), backend="cutenorm")(torch.randn(5, 48, device=device)).sum().backward()
    assert {variant.spec.kernel for variant in held(record)} == {"forward", "backward", "finish"}
    cutenorm.patch(norm := torch.nn.RMSNorm(80, device=device))
    norm(torch.randn(5, 80, device=device))
    assert {getattr(variant.spec, "width", 48) for variant in held(record)} == {48, 80}


def test_a_record_stays_small(record, device):
    for rows in range(1, 300):
        cutenorm.rmsnorm(randn(rows, 4096, device=device), eps=1e-6 * rows)
    cutenorm.rmsnorm(torch.ones(3, 8, dtype=torch.float64))
    cutenorm.rmsnorm(torch.ones(0, 8, device=device))
    cutenorm.transpose(randn(8, 8, device=device))
    assert len(record.read_text().splitlines()) == 4 and record.stat().st_size < 2000  # one, few and many rows
    assert {variant.spec.kernel for variant in held(record)} == {"forward", "transpose"}


def test_each_image_size_is_recorded(record, device):
    for side in (16, 18, 16, 20):
        cutenorm.group_norm(randn(2, 32, side, 8, device=device), 4)
    assert [call.tensors[0].shape[2] for call in records.calls_in(record)] == [16, 18, 20]


def test_a_bad_call_is_not_recorded(record):
    with pytest.raises(ValueError, match="weight has shape"):
        cutenorm.rmsnorm(torch.ones(2, 8), torch.ones(9))
    assert not record.exists()


@pytest.mark.long
def test_processes_share_a_record(record):
    code = "import sys, torch, cutenorm\nfor width in (8, 16, int(sys.argv[1])): cutenorm.rmsnorm(torch.ones(2, width))"
    for process in [start_python(code, 100 + rank) for rank in range(3)]:
        finish(process)
    widths = [json.loads(line)["tensors"][0][1][-1] for line in record.read_text().splitlines()]
    assert sorted(widths) == [8, 16, 100, 101, 102]


@pytest.mark.long
def test_a_run_that_lacks_a_kernel_records_it_and_says_what_to_do(record, tmp_path, monkeypatch):
    x = torch.ones(4, 96, dtype=BF16)
    with recording(HOPPER) as recorder:
        cutenorm.rmsnorm(x.to("meta"), activation="gelu", out_dtype=FP32)
    needed, bundle = [*recorder.fastest, *recorder.general], tmp_path / "kernels.zip"
    cutenorm.rmsnorm(x, activation="gelu", out_dtype=FP32)
    python(None, "-m", "cutenorm", "compile", "--record", record, "--arch", "sm_90", "sm_100", "--output", bundle)
    assert {name.partition("-")[0] for name in Bundle(bundle).names} == {"sm_90", "sm_100"}

    monkeypatch.setitem(sys.modules, "cutlass", None)
    monkeypatch.setenv("CUTENORM_CACHE_DIR", str(tmp_path / "empty"))
    with pytest.raises(cutenorm.BundleError, match="width 96.*CUTENORM_RECORD=.*compile --record .* --arch sm_90"):
        sources.find(needed)
    monkeypatch.setenv("CUTENORM_BUNDLE", str(bundle))
    assert sources.find(needed)[0] == needed[0]
    with pytest.raises(cutenorm.BundleError, match="does not hold it"):
        sources.find([replace(needed[0], target=Target.named("sm_80"))])


@pytest.mark.gpu
@pytest.mark.slow
def test_a_recorded_run_repeats_at_other_sizes_with_no_compiler(tmp_path):
    code = """
        import sys
        if sys.argv[1] == "served":
            sys.modules["cutlass"] = None
        from tests.planning.test_records import RUNS
        for name in ("gated adaLN", "serving", "adaLN", "GroupNorm"):
            for sizes in [(1, 1), (3, 1000), (40, 16)] if sys.argv[1] == "served" else [(2, 5)]:
                RUNS[name]("cuda", *sizes)
        print(sys.argv[1])
    """
    record, bundle, arch = tmp_path / "r.jsonl", tmp_path / "b.zip", "{}{}".format(*torch.cuda.get_device_capability())
    python(code, "recorded", CUTENORM_RECORD=record)
    python(None, "-m", "cutenorm", "compile", "--record", record, "--arch", arch, "--output", bundle)
    assert "served" in python(code, "served", CUTENORM_BUNDLE=bundle, CUTENORM_CACHE_DIR=tmp_path / "empty")


STORED = ROOT / "tests/data/record_0.2.jsonl"


def backwards(pairs):
    return dict(pairs[::-1])


def test_a_stored_record_still_opens():
    with recording(HOPPER) as recorder:
        serving("meta", 3, 100)
    assert recorder.fastest.keys() <= held(STORED)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\n").strip(),
        lambda text: text + text,
        lambda text: 2 * ("\ufeff" + text),
        lambda text: "\n".join(json.dumps(json.loads(line, object_pairs_hook=backwards)) for line in text.splitlines()),
    ],
    ids=["Windows", "blank lines", "concatenated", "concatenated, each with a mark", "spaces and order"],
)
def test_a_record_as_it_may_be_saved(record, saved):
    record.write_bytes(saved(STORED.read_text()).encode())
    assert records.calls_in(record).keys() == records.calls_in(STORED).keys()
    cutenorm.rmsnorm(torch.ones(2, 8))
    assert len(records.calls_in(record)) == len(records.calls_in(STORED)) + 1


def signed(change):
    """A first line that is wrong although its checksum matches."""

    def damage(data):
        fields = json.loads(data.splitlines()[0])
        change(fields)
        return json.dumps(fields | {"crc32": records.checksum(fields["formula"], fields["tensors"])}).encode()

    return damage


DAMAGE = {
    "line 3 of .* not JSON": lambda data: data[:-40],
    "line 2 of .* checksum does not match": lambda data: data.replace(b"6144", b"6145"),
    "has format 2, and this cutenorm reads 1": lambda data: data.replace(b'_record":1', b'_record":2'),
    "has no key 'cutenorm_record'": lambda data: b'{"hidden_size": 64}',
    "not UTF-8 text": lambda data: data.decode().encode("utf-16"),
    "records no call": lambda data: b"\n",
    "line 1 of .* version": signed(lambda fields: fields["formula"].update(version=9)),
    "line 1 of .* the call has": signed(lambda fields: fields["tensors"].pop()),
    "line 1 of .* no tensor": signed(lambda fields: fields.update(tensors=[])),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_record_names_the_cause(tmp_path, message):
    (tmp_path / "bad").write_bytes(DAMAGE[message](STORED.read_bytes()))
    with pytest.raises(cutenorm.BundleError, match=f"{message}.*Record the run again"):
        held(tmp_path / "bad")


def test_a_run_does_not_write_into_another_file(record, monkeypatch):
    record.write_text("notes\n")
    with pytest.raises(cutenorm.BundleError, match="is not a cutenorm record"):
        cutenorm.rmsnorm(torch.ones(2, 8))
    assert record.read_text() == "notes\n"
    monkeypatch.setenv("CUTENORM_RECORD", str(record / "below"))
    with pytest.raises(cutenorm.BundleError, match="which CUTENORM_RECORD names"):
        cutenorm.rmsnorm(torch.ones(2, 8))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--record", "absent"], "cannot read the record absent"),
        (["--record", "kernels.zip"], "would overwrite the record"),
        (["--record", str(STORED), "--training"], "--training need a width"),
        ([], "needs --record, --config or --width"),
    ],
)
def test_bad_flags(flags, message):
    arguments = parser().parse_args(["compile", *flags])
    with pytest.raises((ValueError, cutenorm.BundleError), match=message):
        arguments.run(arguments)
