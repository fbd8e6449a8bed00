"""The kernels compile, with no GPU, for every architecture; and the disk cache keeps them safely."""

import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import cutenorm
from cutenorm.cubins import compiler, sources
from cutenorm.cubins import disk_cache as cache
from cutenorm.cubins.resources import resources
from cutenorm.launch import driver
from cutenorm.launch.cubin import Cubin
from cutenorm.planning import device
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from cutenorm.tuning import row_count_samples
from perf.cases import Case
from perf.contenders import variants_of

from ..helpers import BF16, FP32, finish, python, start_python

HOPPER = Target.named("sm_90")


def forward_variant(rows=16, width=256):
    return variants_of(Case("rms", rows, width), HOPPER)[0]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTENORM_CACHE_DIR", str(tmp_path))
    return cache.cache_folder()


@pytest.mark.parametrize("op", ["rms", "ln", "rms_bwd"])
@pytest.mark.parametrize("width", [768, 4096])
def test_aligned_rows_move_in_128_bit_vectors_with_no_spills(op, width):
    case = Case(op, 16384, width)
    used = resources(variants_of(case, HOPPER)[case.backward])
    assert used.load_bits[0] == 128 and used.spill_bytes == 0 and 16 < used.registers < 256


def test_compile_time_does_not_grow_with_the_width():
    resources(forward_variant())
    start = time.process_time()
    narrow, wide = (resources(forward_variant(2, width)) for width in (2**20, 2**30))
    assert time.process_time() - start < 4  # a second each, with room for a slow machine
    assert wide.instructions < 1.1 * narrow.instructions


@pytest.mark.parametrize("width", [128, 4096])
def test_row_counts_share_a_few_variants(width):
    sampled = {forward_variant(rows, width) for rows in row_count_samples(width)}
    assert {forward_variant(int(1.7**power), width) for power in range(30)} == sampled and len(sampled) <= 3


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_only_the_width_and_dtype_decide_the_order_of_summation(center, dtype):
    norm = cutenorm.add_layernorm if center else cutenorm.add_rmsnorm
    for width in [*range(1, 300, 7), *range(128, 20000, 640), 2**16, 2**20]:
        with recording(HOPPER) as recorder:
            for rows in row_count_samples(width):
                x = torch.empty(rows + 1, width + 1, dtype=dtype, device="meta")[:, 1:]
                norm(x, x.t().contiguous().t(), gate=x.contiguous())
                (cutenorm.layernorm if center else cutenorm.rmsnorm)(x.contiguous(), x[0].clone())
        tilings = [variant.tiling for variant in recorder.fastest | recorder.general if variant.tiling]
        assert len({(each.threads_per_row, each.vectors, each.cluster, each.column_tiles) for each in tilings}) == 1
        assert all(each.threads % 32 == 0 and each.threads <= 1024 for each in tilings)


def test_threads_compile_a_variant_once(empty_cache, monkeypatch):
    from cutenorm.kernels import build

    built, real = [], build.build
    monkeypatch.setattr(build, "build", lambda variant: built.append(variant) or real(variant))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(sources.compiled, [forward_variant()] * 8))) == len(built) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-9] + b"x" + data[-8:]]
)
def test_a_damaged_entry_is_replaced(empty_cache, damage):
    good, entry = sources.compiled(forward_variant()), cache.entry_path(forward_variant())
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read(forward_variant()) is None
    assert sources.compiled(forward_variant()).image == good.image == cache.read(forward_variant()).image


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("CUTENORM_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="CUTENORM_CACHE_DIR"):
        assert sources.compiled(forward_variant()).image


@pytest.mark.long
def test_eight_processes_on_one_cold_cache(device, empty_cache):
    code = """
        import sys, torch, cutenorm
        from tests.cubins.test_compilation import forward_variant, sources
        assert sources.compiled(forward_variant()).image
        x = torch.full((16, 256), 3.0, dtype=torch.bfloat16, device=sys.argv[1])
        assert torch.equal(cutenorm.rmsnorm(x, x[0]), x)
    """
    for process in [start_python(code, device) for _ in range(8)]:
        finish(process)
    assert cache.read(forward_variant()) and not list(empty_cache.glob("*/*.draft"))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_warm_cache_needs_no_compiler(empty_cache):
    code = """
        import sys, torch, cutenorm
        cutenorm.rmsnorm(torch.ones(4, 64).cuda())
        print("imported:", "cutlass" in sys.modules)
    """
    assert "imported: True" in python(code) and "imported: False" in python(code)


def test_an_old_card_gets_a_clear_error():
    with pytest.raises(ValueError, match="no kernels for sm_75; it needs one of sm_80"):
        Target.named("sm_75")


@pytest.mark.gpu
def test_a_cubin_that_the_driver_refuses_gets_a_clear_error():
    x = torch.ones(2, 8, device="cuda")
    cutenorm.rmsnorm(x)
    other = Target.named("sm_80" if torch.cuda.get_device_capability()[0] > 8 else "sm_90")
    cubin: Cubin = sources.compiled(replace(forward_variant(), target=other))
    with pytest.raises(RuntimeError, match="reported CUDA_ERROR_.* while loading a kernel"):
        driver.Kernel(cubin, 32, 1, 0)
    assert cutenorm.rmsnorm(x).allclose(x)


@pytest.mark.parametrize("arch", ["sm_107", "sm_110"])
def test_a_card_that_needs_cuda_13_compiles_or_says_what_to_install(arch, monkeypatch):
    import cutlass

    variant = replace(forward_variant(), target=Target.named(arch))
    if (cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor) >= (13, 4):
        assert compiler.compile_variant(variant).cubin.startswith(b"\x7fELF")
    monkeypatch.setattr(cutlass, "CUDA_VERSION", SimpleNamespace(major=12, minor=9))
    with pytest.raises(ValueError, match=r"pip install --upgrade 'nvidia-cutlass-dsl\[cu13\]'"):
        compiler.compile_variant(variant)


def test_a_rocm_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU"):
        device.Card(0)


def test_a_driver_that_is_too_old_for_a_cubin_is_named(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: "12.8")
    with pytest.raises(RuntimeError, match="compiled for CUDA 13, and the driver runs up to CUDA 12.8"):
        driver.Kernel(Cubin(b"", "", 0, 13), 32, 1, 0)


def test_each_build_of_the_compiler_has_its_own_cache(empty_cache, tmp_path, monkeypatch):
    def install(build, size):
        libraries = tmp_path / f"{build} {size}" / "_mlir/_mlir_libs"
        libraries.mkdir(parents=True, exist_ok=True)
        (libraries / f"_cutlass_ir.{build}.so").write_bytes(bytes(size))
        spec = SimpleNamespace(origin=libraries.parent.parent / "__init__.py")
        monkeypatch.setattr(compiler, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: spec)))

    monkeypatch.setattr(compiler, "identity", compiler.identity.__wrapped__)
    install("cu13", 10)
    cache.write(forward_variant(), cubin := Cubin(b"image", "symbol", 0, 13))
    for build, size, wanted in (("cu12", 10, None), ("cu13", 11, None), ("cu13", 10, cubin)):
        install(build, size)
        assert cache.read(forward_variant()) == wanted


def test_a_compile_is_logged_with_its_purpose_and_time(empty_cache, caplog):
    with caplog.at_level(logging.INFO, "cutenorm"):
        for _ in range(2):
            sources.compiled(forward_variant())
    (record,) = [record for record in caplog.records if record.name == "cutenorm"]
    assert re.match(
        r"Compiled a forward kernel for sm_90 at width 256 that reads bfloat16.* in [\d.]+ s", record.message
    )


def test_one_switch_writes_out_a_calls_formula_tiling_and_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTENORM_DUMP_DIR", str(folder := tmp_path / "new"))
    with recording(HOPPER) as recorder:
        cutenorm.rmsnorm(torch.empty(4, 64, dtype=BF16, device="meta"))
    sources.find(list(recorder.fastest))
    (description,), (ptx,) = ([each.read_text() for each in folder.glob(f"forward-*.{end}")] for end in ("txt", "ptx"))
    assert "squares" in description and "threads_per_row = " in description and ".entry" in ptx
