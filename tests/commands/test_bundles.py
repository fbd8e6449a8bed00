"""Bundles of cubins, and the command line."""

import itertools
import json
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import cutenorm
from cutenorm import flashinfer
from cutenorm.__main__ import parser
from cutenorm.commands.bundle_contents import variants_for
from cutenorm.cubins.bundle import Bundle, write_bundle
from cutenorm.launch.cubin import Cubin
from cutenorm.planning import detour, execution
from cutenorm.planning.device import Card
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target

from ..helpers import BF16, FP32, LAYOUTS, check, inputs, laid_out, long_except, python, randn

HOPPER = Target.named("sm_90")
NO_COMPILER = "import sys; sys.modules.update(cutlass=None, tabulate=None); import torch, cutenorm\n"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "config.json").write_text(json.dumps({"hidden_size": 512, "dtype": "float16"}))
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "sm_90"
    python(
        None,
        "-m",
        "cutenorm",
        "compile",
        "--config",
        folder,
        "--calls",
        "llama",
        "--arch",
        arch,
        "--output",
        folder / "kernels.zip",
    )
    return folder / "kernels.zip"


def rewritten(bundle, path, change):
    with zipfile.ZipFile(bundle) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


@pytest.mark.parametrize("width", long_except([4096], [128, 4096, 1001]))
def test_a_bundle_serves_any_row_count_strides_and_alignment(width):
    held, pick = (
        set(variants_for(HOPPER, [width], ["bfloat16"], parser().parse_args(["compile", "--training"]))),
        random.Random(0),
    )
    for _ in range(150):
        leading = [pick.choice([1, 2, 7, 300, 9000]) for _ in range(pick.randint(0, 2))] + [
            pick.choice([1, 3])
        ] * pick.randint(0, 2)

        def new(*shape, dtype=BF16):
            return laid_out(torch.empty(shape, dtype=dtype, device="meta"), pick.choice(LAYOUTS))

        x, other, weight = new(*leading, width), new(*leading, width), new(width, dtype=pick.choice([BF16, FP32]))
        calls = [
            lambda: cutenorm.add_rmsnorm(x, other, weight, round_to=BF16),  # noqa: B023
            lambda: cutenorm.nn.functional.layer_norm(x, (width,), weight, weight),  # noqa: B023
            lambda: cutenorm.rmsnorm(x, weight.expand(*x.shape[-2:]).clone()),  # noqa: B023
            lambda: cutenorm.layernorm_quant(x, weight, weight),  # noqa: B023
            lambda: flashinfer.gemma_fused_add_rmsnorm(x, other, weight),  # noqa: B023
            lambda: flashinfer.rmsnorm_quant(new(*x.shape, dtype=torch.float8_e4m3fn), x, weight, 0.5),  # noqa: B023
            lambda: cutenorm.rmsnorm(x.requires_grad_(), weight.requires_grad_()).backward(other),  # noqa: B023
        ]
        # A transposed copy is only a faster way, which a call does without if the bundle lacks its kernel.
        with (
            recording(HOPPER) as recorder,
            mock.patch.object(detour, "transpose_schedule", side_effect=cutenorm.BundleError),
        ):
            pick.choice(calls)()
        assert recorder.general and recorder.general.keys() <= held


def test_dense_calls_get_their_fastest_kernel_from_a_bundle():
    held = set(variants_for(HOPPER, [4096], ["bfloat16"], parser().parse_args(["compile"])))
    with recording(HOPPER) as recorder:
        for rows in (1, 5, 600, 10**5):
            x = torch.empty(rows, 4096, dtype=BF16, device="meta")
            flashinfer.fused_add_rmsnorm(x, x.clone(), x[0])
    assert recorder.fastest.keys() <= held


@pytest.mark.long
def test_info_lists_the_bundle_with_no_compiler(bundle):
    output = python(NO_COMPILER + "from cutenorm.__main__ import main; main()", "info", CUTENORM_BUNDLE=bundle)
    assert "all checksums match" in output and "--calls llama" in output and torch.__version__.split("+")[0] in output


@pytest.mark.gpu
@pytest.mark.slow
def test_the_ops_run_from_a_bundle_with_no_compiler(bundle, tmp_path):
    code = """
import pytest
from tests.helpers import FP16, LAYOUTS, check, inputs, laid_out
for rows in (1, (3, 5), 20000):
    x, weight = inputs(rows, 512, "cuda", FP16).values()
    results = [check(False, {"x": laid_out(x, layout), "weight": weight}, round_to=FP16)["y"] for layout in LAYOUTS]
    assert all(torch.equal(results[0], result) for result in results)
with pytest.raises(cutenorm.BundleError, match="width 64.*--record"):
    cutenorm.rmsnorm(x[:, :64])
print("served")
"""
    assert "served" in python(NO_COMPILER + code, CUTENORM_BUNDLE=bundle, CUTENORM_CACHE_DIR=tmp_path)


@pytest.fixture
def general_kernels(monkeypatch):
    """Every call takes the kernel that a bundle has for layouts which it has not seen."""
    monkeypatch.setattr(Card, "pick", lambda card, candidates, pick=Card.pick: pick(card, candidates[-1:]))
    execution.state.clear()
    yield
    execution.state.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("width", [256, 1001])
def test_the_general_kernels_train(general_kernels, width, per_sample):
    for rows in (5, 9000):
        tensors = inputs((3, rows), width, "cuda", names=("x", "residual", "weight", "bias", "dy", "dsum"))
        scale = {"weight": randn(3, 1, width, device="cuda")} if per_sample else {}
        check(True, tensors | scale | {"x": laid_out(tensors["x"], "swapped")})


@pytest.mark.parametrize("batch", [1, 4])
def test_training_with_any_tensors_frozen(batch):
    flags = ["compile", "--calls", "plain", "adaln", "--training"]
    held = set(variants_for(HOPPER, [512], ["bfloat16"], parser().parse_args(flags)))
    with recording(HOPPER) as recorder:
        for trained in itertools.product((False, True), repeat=4):
            shapes = [(batch, 64, 512)] * 2 + [(512,)] * 2
            x, residual, weight, bias = (
                randn(*shape, device="meta", grad=flag) for shape, flag in zip(shapes, trained, strict=True)
            )
            scale, shift = (randn(batch, 1, 512, device="meta", grad=flag) for flag in trained[2:])
            for y in (
                cutenorm.rmsnorm(x, weight),
                cutenorm.layernorm(x, weight, bias),
                cutenorm.layernorm(x, scale, shift, weight_offset=1.0),
                *(cutenorm.add_layernorm(x, residual, weight, bias)[index] for index in range(2)),
            ):
                if y.requires_grad:
                    y.backward(torch.empty_like(y))
    assert len(recorder.fastest) > 20 and (recorder.fastest | recorder.general).keys() <= held


def test_flashinfers_destinations_need_no_other_kernel():
    held = set(variants_for(HOPPER, [512], ["bfloat16"], parser().parse_args(["compile", "--calls", "flashinfer"])))
    x, weight = randn(5, 512, device="meta"), randn(512, device="meta")
    with recording(HOPPER) as recorder:
        flashinfer.rmsnorm(x, weight, out=torch.empty_like(x))
        flashinfer.gemma_rmsnorm(x, weight, out=x)
    assert recorder.fastest and recorder.fastest.keys() <= held


DAMAGE = {
    "checksum does not match": lambda name, data: data[:-1] + b"?" if name.endswith(".kernel") else data,
    "built from kernel source 0123": lambda name, data: data.replace(b'"source": "', b'"source": "0123'),
    "has bundle format 2": lambda name, data: data.replace(b'"format": 1', b'"format": 2'),
    "'kernels' in manifest.json is no list": lambda name, data: data.replace(b'"kernels": [', b'"kernels": 3, "_": ['),
    "is no list of names": lambda name, data: data.replace(b'"kernels": [', b'"kernels": [[], '),
    "'cuda_major' in manifest.json is no int": lambda name, data: data.replace(
        b'"cuda_major"', b'"_"', name.endswith("json")
    ),
    "is damaged": lambda name, data: data[: len(data) // 2],
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.long
def test_a_bad_bundle_says_what_to_do(bundle, tmp_path, message):
    with pytest.raises(cutenorm.BundleError, match=f"{message}.*python -m cutenorm compile"):
        opened = Bundle(rewritten(bundle, tmp_path / "bad.zip", DAMAGE[message]))
        opened.cubin(min(opened.names))


def test_a_truncated_or_absent_bundle(bundle, tmp_path):
    (tmp_path / "half.zip").write_bytes(bundle.read_bytes()[:2000])
    for name, message in {"half.zip": "is damaged", "absent.zip": "cannot read the bundle"}.items():
        with pytest.raises(cutenorm.BundleError, match=message):
            Bundle(tmp_path / name)


def test_a_bundle_says_which_driver_it_needs(bundle):
    import cutlass

    assert f"needs a driver for CUDA {cutlass.CUDA_VERSION.major} " in python(
        None, "-m", "cutenorm", "info", CUTENORM_BUNDLE=bundle
    )


@pytest.mark.long
def test_two_writers_of_one_bundle_leave_a_whole_one(tmp_path):
    variants = variants_for(HOPPER, [64], ["bfloat16"], parser().parse_args(["compile"]))

    def write(writer):
        cubins = {variant: Cubin(random.randbytes(20000), f"writer {writer}", 0, 12) for variant in variants}
        write_bundle(tmp_path / "same.zip", cubins, f"writer {writer}")

    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            list(pool.map(write, range(2)))
            bundle = Bundle(tmp_path / "same.zip")
            assert {bundle.cubin(name).symbol for name in bundle.names} == {bundle.command}
    assert [path.name for path in tmp_path.iterdir()] == ["same.zip"]
