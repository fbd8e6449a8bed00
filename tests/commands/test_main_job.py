"""`python -m cutenorm`, on cards that have and have not been run before."""

from functools import partial

import pytest
import torch

import cutenorm
from cutenorm.commands import kernel_checks, self_test
from cutenorm.specs.target import Target

from ..helpers import python
from ..interpreter import interpreted
from ..planning.test_plans import launches_of


@pytest.mark.long
def test_the_main_job(device):
    output = python(None, "-m", "cutenorm", **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))
    assert "cutenorm works on" in output and output.count("against float64: ok\n") == 3
    assert "Copy, us" in output if device == "cuda" else "No CUDA GPU" in output and "Load bits" in output


def test_the_version_flag():
    assert python(None, "-m", "cutenorm", "--version").strip() == f"cutenorm {cutenorm.__version__}"


def test_only_the_cards_that_have_run_are_known():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H20", "NVIDIA GeForce RTX 4090"]
    assert [name for name in names if self_test.TESTED_CARDS.search(name)] == names[:2]


def test_a_new_cards_checks_have_every_kind_of_kernel():
    calls = [partial(kernel_checks.results_of, name, "meta") for name in kernel_checks.CHECKS]
    variants = [each.variant for call in calls for each in launches_of(call, Target.named("sm_100"))]
    kinds = {"forward", "backward", "finish", "pair", "groups", "few_pixels", "shorten", "transpose"}
    assert {each.spec.kernel for each in variants} == kinds
    assert {each.spec.kernel for each in variants if each.cluster > 1} == {"forward", "backward", "groups"}


@pytest.mark.long
@pytest.mark.parametrize("name", kernel_checks.CHECKS)
def test_another_architecture_passes_them(name):
    with interpreted("sm_89") as launched:
        actual = kernel_checks.results_of(name, "cpu")
    assert launched and all(map(kernel_checks.is_near, actual, kernel_checks.results_of(name, "cpu")))


@pytest.mark.gpu
def test_a_new_card_gets_a_summary(capsys):
    self_test.report_new_card("card")
    output = capsys.readouterr().out
    assert "never been run" in output and "GPU 0: " in output and output.count(": ok\n") == len(kernel_checks.CHECKS)


def test_a_wrong_or_failing_kernel_is_named_and_the_others_still_run(monkeypatch, capsys):
    def results_of(name, device):
        if name == "FP8 output" and device == "cuda":
            raise RuntimeError("no\nkernel")
        return [torch.ones(4) + (name == "transpose" and device == "cuda")]

    monkeypatch.setattr(kernel_checks, "results_of", results_of)
    with pytest.raises(SystemExit, match="bug report"):
        self_test.report_new_card("card")
    output = capsys.readouterr().out
    assert "FP8 output: FAILED with RuntimeError: no kernel\n" in output and "transpose: WRONG" in output
    assert output.count(": ok\n") == len(kernel_checks.CHECKS) - 2
