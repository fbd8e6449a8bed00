from collections import Counter

import pytest
import torch

import cutenorm

REASONS = {"gpu": "need a CUDA GPU", "long": "are long checks, which --long runs"}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long checks")


def pytest_collection_modifyitems(config, items):
    """With a GPU, a test of both devices is long only on the CPU."""
    for item in items:
        if item.get_closest_marker("gpu"):
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason=REASONS["gpu"]))
        elif item.get_closest_marker("long") and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(reason=REASONS["long"]))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(each.longrepr[2].removeprefix("Skipped: ") for each in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count} {'that ' if reason in REASONS.values() else 'with: '}{reason}")


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report):
    """Thousands of skipped tests would bury the progress of the others."""
    category, letter, word = yield
    return category, "" if report.skipped else letter, word


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The same test, of the CPU implementation and of the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def patch_takes_small_tensors(request, monkeypatch):
    """The tests' tensors are small, so by default `patch` would train many of them with torch's kernels."""
    if "default_min_elements" not in request.keywords:
        monkeypatch.setitem(cutenorm.patch.__kwdefaults__, "min_elements", 0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Many workers share one card, and each would keep all the memory that its largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
