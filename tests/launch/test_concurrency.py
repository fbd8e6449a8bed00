"""Streams, threads, devices, CUDA graphs, and kernels that overlap their neighbours."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutenorm
from cutenorm.launch import driver

from ..helpers import check, inputs, kernels_of, python, randn, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("weight_shape", [(2048,), (8, 1, 2048)], ids=str)
def test_a_hundred_backward_runs_give_the_same_bits(weight_shape):
    tensors = inputs((8, 1024), 2048, "cuda", names=("x", "bias", "dy")) | {
        "weight": randn(*weight_shape, device="cuda", dtype=torch.float32)
    }
    first = run(True, tensors)
    for _ in range(100):
        assert all(torch.equal(result, first[name]) for name, result in run(True, tensors).items())


@pytest.mark.parametrize("rows", [16, 4096])
@pytest.mark.parametrize("written", ["x", "weight"])
def test_a_gemm_writes_an_input_just_before_the_norm(rows, written):
    tensors = inputs(rows, 4096, "cuda")
    target, right = tensors[written].view(-1, 4096), randn(512, 4096, device="cuda")
    lefts = randn(30, len(target), 512, device="cuda")

    def results(wait):
        outputs = []
        for left in lefts:
            torch.mm(left, right, out=target)
            wait()
            outputs.append(cutenorm.rmsnorm(cutenorm.rmsnorm(**tensors), tensors["weight"]))
        return torch.stack(outputs)

    wanted, graph = results(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    assert torch.equal(results(lambda: None), wanted)
    with torch.cuda.graph(graph):
        captured = results(lambda: None)
    graph.replay()
    assert torch.equal(captured, wanted)


def test_small_norms_in_a_graph_use_dependent_launch_only_behind_one_another(monkeypatch):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs dependent launch")
    x, weight = inputs(3, 72, "cuda").values()
    attributes, real = [], driver.launch_kernel
    monkeypatch.setattr(
        driver, "launch_kernel", lambda config, *rest: attributes.append(config.numAttrs) or real(config, *rest)
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cutenorm.rmsnorm(cutenorm.rmsnorm(x + 1, weight), weight)
        cutenorm.rmsnorm(x + 1, weight)
        cutenorm.flashinfer.rmsnorm(x + 1, weight, enable_pdl=True)
    assert attributes == [0, 1, 0, 1]


@pytest.mark.parametrize(("rows", "inner"), [(16, 14336), (1, 8192), (16, 128)])
def test_a_norm_in_a_graph_starts_early_behind_a_split_k_reduction_and_no_other_gemm(monkeypatch, rows, inner):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs dependent launch")
    left, right = randn(rows, inner, device="cuda"), randn(4096, inner, device="cuda")
    is_split = "splitKreduce" in kernels_of(lambda: left @ right.t())[-1]
    wanted, attributes, real = cutenorm.rmsnorm(-left @ right.t()), [], driver.launch_kernel
    monkeypatch.setattr(
        driver, "launch_kernel", lambda config, *rest: attributes.append(config.numAttrs) or real(config, *rest)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = cutenorm.rmsnorm(left @ right.t())
    left.neg_()
    graph.replay()
    assert attributes == [is_split] and torch.equal(y, wanted)


@pytest.mark.parametrize(("rows", "is_plain"), [(2048, True), (8200, False)])
def test_an_add_in_a_graph_limits_its_blocks_only_if_it_is_large_or_follows_another(monkeypatch, rows, is_plain):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs the limit on blocks")
    x, residual = randn(2, rows, 4096, device="cuda")
    wanted, asked, real = cutenorm.add_rmsnorm(*cutenorm.add_rmsnorm(x + 1, residual)), [], driver.launch_kernel
    monkeypatch.setattr(
        driver, "launch_kernel", lambda config, *rest: asked.append(config.sharedMemBytes) or real(config, *rest)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = cutenorm.add_rmsnorm(*cutenorm.add_rmsnorm(x + 1, residual))
    graph.replay()
    assert (asked[0] < asked[1]) == is_plain and all(map(torch.equal, results, wanted))


def test_a_side_stream():
    x, late = torch.zeros(8, 512, device="cuda"), randn(8, 512, device="cuda", dtype=torch.float32)
    wanted = cutenorm.rmsnorm(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = cutenorm.rmsnorm(x.copy_(late))
    torch.cuda.synchronize()
    assert torch.equal(y, wanted)


def test_eight_new_threads_at_once():
    cases = [inputs(16, 1000 + 8 * (index % 2), "cuda", names=("x", "weight", "dy")) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda tensors: [run(False, tensors) for _ in range(50)], cases))
    for tensors, results in zip(cases, outcomes, strict=True):
        wanted = check(False, tensors)
        assert all(torch.equal(result[name], wanted[name]) for result in results for name in wanted)


def test_a_tensor_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        check(True, inputs(16, 512, device, names=("x", "weight", "dy")))
        assert torch.cuda.current_device() == 0


def test_the_first_call_ever_is_captured(tmp_path):
    code = """
        import torch, cutenorm
        x, graph = torch.zeros(8, 512, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = cutenorm.rmsnorm(x)
        x.normal_()
        graph.replay()
        print("replayed:", bool(y.any()) and torch.equal(y, cutenorm.rmsnorm(x)))
    """
    assert "replayed: True" in python(code, CUTENORM_CACHE_DIR=tmp_path)
