"""Values, sizes and gradients that have broken other norm kernels."""

import pytest
import torch

import cutenorm
from cutenorm.commands.accuracy import Reference
from perf.cases import Case
from perf.contenders import call_of
from perf.scaling import workspace_bytes

from ..helpers import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    assert_within_contract,
    call,
    check,
    inputs,
    kernels_of,
    laid_out,
    randn,
    run,
)

both_norms = pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_past_32_bits():
    rows, width = 2**20 + 1, 4096
    x = torch.empty(rows, width, dtype=FP16, device="cuda").normal_().requires_grad_()
    weight, dy = randn(width, device="cuda", dtype=FP16, grad=True), torch.zeros_like(x)
    picked = [0, 2**19 - 1, 2**19, 2**20 - 1, 2**20]
    dy[picked] = randn(len(picked), width, device="cuda", dtype=FP16)
    y = cutenorm.rmsnorm(x, weight)
    dx, dweight = torch.autograd.grad(y, [x, weight], dy)
    expected = Reference(False, 1e-6).expected({"x": x[picked], "weight": weight, "dy": dy[picked]})
    for name, result in {"y": y[picked], "dx": dx[picked], "dweight": dweight}.items():
        assert_within_contract(result, expected[name], name)
    for view in (x.detach()[:: 2**19], x.detach().view(-1).as_strided((4, 3), (1, 2**31))):
        check(True, {"x": view, "dy": view})
    del y, dx, dy
    assert torch.equal(cutenorm.transpose(x.detach()[1:])[:, -3:], x[-3:].t())


@pytest.mark.gpu
@pytest.mark.huge
def test_the_widest_row():
    x = torch.ones(1, 2**31 - 1, dtype=BF16, device="cuda")
    x[0, -1] = -1
    assert torch.equal(cutenorm.rmsnorm(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [65535, 65536, 10_000_000])
def test_more_rows_than_a_grid_axis(rows):
    check(True, inputs(rows, 8, "cuda", names=("x", "weight", "dy")))


@pytest.mark.gpu
def test_more_segments_than_a_grid_axis():
    check(False, inputs((2, 70000), 8, "cuda", names=("x", "dy")) | {"weight": randn(70000, 8, device="cuda")})


@both_norms
@pytest.mark.parametrize("width", [128, 4096, 4097])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts_change_no_bit(device, center, width, layout):
    dense = inputs((3, 10), width, device, names=("x", "weight", "bias"))
    moved = {name: laid_out(tensor, layout) for name, tensor in dense.items()}
    assert torch.equal(run(center, moved, out_dtype=FP32)["y"], run(center, dense, out_dtype=FP32)["y"])


@pytest.mark.parametrize("name", ["x", "weight", "dy"])
def test_storage_offset_one(device, name):
    tensors = inputs(19, 1024, device, names=("x", "weight", "dy"))
    check(False, tensors | {name: laid_out(tensors[name], "offset")})


def test_an_expanded_x(device):
    check(
        True,
        inputs((4, 6), 256, device, names=("weight", "dy")) | {"x": randn(6, 256, device=device).expand(4, 6, 256)},
    )


@pytest.mark.parametrize("width", [1, 17, 111, 769, 4097])
@pytest.mark.parametrize("layout", ["offset", "slice", "padded", "columns"])
def test_nothing_around_a_destination_is_written(device, width, layout):
    x, weight = inputs(6, width, device).values()
    out = laid_out(torch.zeros_like(x), layout)
    cutenorm.flashinfer.rmsnorm(x, weight, out=out)
    assert torch.equal(out, cutenorm.rmsnorm(x, weight))
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dense", "slice", "swapped", "columns"])
def test_a_call_launches_one_kernel_and_allocates_only_its_output(layout):
    x, weight = laid_out(randn(4, 32, 128, device="cuda"), layout), randn(128, device="cuda", dtype=FP32)
    (kernel,) = kernels_of(lambda: cutenorm.rmsnorm(x, weight))
    assert "cutenorm_forward" in kernel
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    cutenorm.rmsnorm(x, weight)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_padding_stays_out_of_the_variance(device):
    y = cutenorm.layernorm(torch.tensor([9.0, 10, 11], device=device))
    assert y.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_a_large_mean_does_not_cancel(device):
    y = cutenorm.layernorm(torch.tensor([40000.0, 40001, 40002, 40003], device=device))
    assert y.tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)
    x = 100 + 0.01 * randn(4, 32768, device=device, dtype=FP32)
    y = check(True, {"x": x, "dy": torch.randn_like(x)}, eps=0.0)["y"]
    assert y.std(-1).tolist() == pytest.approx([1] * 4, abs=1e-3)


@pytest.mark.parametrize("column", [0, 1, 2048, 4095])
def test_an_outlier_in_any_column(device, column):
    x = randn(64, 4096, device=device, dtype=FP32)
    x[:, column] = 1000
    check(True, {"x": x, "dy": torch.randn_like(x)})


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("width", [3, 111, 768, 1152, 4097, 5120, 40000])
def test_huge_constant_rows_give_the_bias(device, dtype, width):
    weight, bias = inputs(1, width, device, dtype, ("weight", "bias")).values()
    x = torch.tensor([[3e38], [-3e38]], device=device, dtype=dtype).repeat(1, width)
    assert torch.equal(cutenorm.layernorm(x, weight, bias), bias.expand(2, width))


@pytest.mark.parametrize("value", [300, 60000])
def test_fp16_squares_do_not_overflow(device, value):
    assert (cutenorm.rmsnorm(torch.full((2, 1024), value, dtype=FP16, device=device)) == 1).all()


@pytest.mark.parametrize("width", [3, 111, 768, 4097, 5120, 40000])
def test_constant_rows(device, width):
    weight, bias = inputs(1, width, device, FP32, ("weight", "bias")).values()
    x = torch.tensor([[7.0], [0.0], [0.1]], device=device).repeat(1, width)
    assert torch.equal(cutenorm.layernorm(x, weight, bias), bias.expand(3, width))
    assert not cutenorm.rmsnorm(x, weight)[1].any()


@both_norms
@pytest.mark.parametrize("width", [16, 111, 4096])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_bad_row_leaves_the_others_alone(device, center, width, poison):
    tensors = inputs(5, width, device, FP32, ("x", "weight", "dy"))
    clean = run(center, tensors)
    tensors["x"][2, [0, -1]] = poison
    results = run(center, tensors)
    for name in ("y", "dx"):
        assert torch.equal(results[name][[0, 1, 3, 4]], clean[name][[0, 1, 3, 4]])
    row = results["y"][2]
    if poison == 1e30:
        assert not row.any()
    elif poison == torch.inf and not center:
        assert row[[0, -1]].isnan().all() and not row[1:-1].any()
    else:
        assert row.isnan().all()


@both_norms
@pytest.mark.parametrize("rows", [(0,), (2, 0)], ids=str)
def test_empty_inputs(device, center, rows):
    tensors = inputs(rows, 8, device, names=("x", "weight", "bias", "dy"))
    results = run(center, tensors)
    assert results["y"].shape == results["dx"].shape == (*rows, 8)
    assert results["dweight"].tolist() == results["dbias"].tolist() == [0] * 8
    if device == "cuda":
        assert not [name for name in kernels_of(lambda: run(center, tensors)) if "cutenorm" in name]


@both_norms
@pytest.mark.parametrize("width", [128, 768, 4096, 4097])
def test_a_row_has_the_same_bits_in_any_batch(device, center, width):
    x, weight = inputs(4096 if device == "cuda" else 300, width, device).values()
    x = x.repeat(max(1, 4096 // width), 1)
    whole = call(center, {"x": x, "weight": weight}, out_dtype=FP32)["y"]
    for size in (1, 7, 255):
        pieces = [call(center, {"x": rows, "weight": weight}, out_dtype=FP32)["y"] for rows in x[:4096].split(size)]
        assert torch.equal(torch.cat(pieces), whole[:4096])


def test_the_weight_gradient_is_summed_in_fp32(device):
    tensors = inputs(32768, 128, device, names=("x", "weight", "bias", "dy"))
    check(False, tensors | {"x": tensors["x"].abs(), "dy": tensors["dy"].abs()})


@both_norms
def test_odd_incoming_gradients(device, center):
    tensors = inputs(12, 512, device, names=("x", "weight", "dy"))
    for dy in (
        tensors["dy"][0, 0].expand(12, 512),
        laid_out(tensors["dy"], "every other"),
        laid_out(tensors["dy"], "columns"),
    ):
        before = dy.clone()
        check(center, tensors | {"dy": dy})
        assert torch.equal(dy, before)


@both_norms
@pytest.mark.parametrize("losses", [("y",), ("sum",), ("y", "sum")], ids=str)
@pytest.mark.parametrize("leaves", [("x", "residual"), ("residual",), ("x",)], ids=str)
def test_residual_gradients(device, center, losses, leaves):
    tensors = inputs(8, 256, device, names=("x", "weight", "dy")) | inputs(8, 256, device, FP32, ("residual", "dsum"))
    for name in {"y", "sum"} - set(losses):
        tensors[f"d{name}"].zero_()
    outputs = call(center, {name: tensor.requires_grad_(name in leaves) for name, tensor in tensors.items()})
    torch.autograd.backward([outputs[name] for name in losses], [tensors[f"d{name}"] for name in losses])
    expected = Reference(center, 1e-5).expected(tensors)
    for name in leaves:
        assert_within_contract(tensors[name].grad, expected[f"d{name}"], name)


@pytest.mark.parametrize("leaf", ["x", "weight", "bias", "gate"])
@pytest.mark.parametrize("first", [False, True])
def test_only_one_input_needs_a_gradient(device, leaf, first):
    tensors = inputs(40, 1024, device, names=("x", "weight", "bias", "gate", "dy"))
    y = call(True, tensors | {leaf: tensors[leaf].requires_grad_()}, gate_first=first)["y"]

    def backward():
        return torch.autograd.grad(y, tensors[leaf], tensors["dy"], retain_graph=True)[0]

    assert_within_contract(backward(), Reference(True, 1e-5, gate_first=first).expected(tensors)[f"d{leaf}"])
    if device == "cuda":
        assert len(kernels_of(backward)) == (2 if leaf in ("weight", "bias") else 1)


def test_the_forward_saves_the_sum_the_weight_and_the_statistics(device):
    x, residual, weight, bias = (
        t.requires_grad_() for t in inputs(8, 64, device, names=("x", "residual", "weight", "bias")).values()
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        _, total = cutenorm.add_layernorm(x, residual, weight, bias)
    assert [tensor.data_ptr() for tensor in saved[:2]] == [total.data_ptr(), weight.data_ptr()]
    assert [(tensor.shape, tensor.dtype) for tensor in saved[2:]] == [((8, 1), FP32)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "gradients"), [("rms_bwd", 2), ("ln_bwd", 3)])
def test_the_workspace_does_not_grow_with_the_rows(op, gradients):
    calls = [call_of(Case(op, rows, 2048), "cuda") for rows in (1, 80, 8192, 81920)]
    (size,) = {workspace_bytes(call) for call in calls}
    assert size > 0 and all(len(call()) == gradients for call in calls)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(40, 8192), (2, 35, 5001), (2, 3, 16, 16384)], ids=str)
def test_wide_column_major_rows_have_the_bits_of_dense_ones(device, shape, dtype):
    tensors = inputs(shape[:-1], shape[-1], device, dtype, ("x", "residual", "weight", "dy", "dsum"))
    dense = run(True, tensors)
    for outermost in {0, len(shape) - 2}:
        streams = {name: each for name, each in tensors.items() if name != "weight"}
        moved = {
            name: each.movedim(-1, outermost).contiguous().movedim(outermost, -1) for name, each in streams.items()
        }
        results = check(True, tensors | moved)
        assert torch.equal(results["y"], dense["y"]) and results["dx"].stride() == moved["x"].stride()


@both_norms
@pytest.mark.parametrize("width", [2, 5, 8, 16])
def test_a_row_in_one_thread_has_the_same_bits_in_any_batch_and_layout(device, center, width):
    """No shuffle holds such a row's reduction in place, so the compiler is free to move it among the stores."""
    tensors = inputs(2**19 // width + 99, width, device, names=("x", "residual", "gate", "weight"))
    whole = call(center, tensors, out_dtype=FP32)["y"]
    for rows, layout in ((slice(1, 4000), "dense"), (slice(None), "every other"), (slice(77, None), "offset")):
        part = {name: each if name == "weight" else laid_out(each[rows], layout) for name, each in tensors.items()}
        assert torch.equal(call(center, part, out_dtype=FP32)["y"], whole[rows])
