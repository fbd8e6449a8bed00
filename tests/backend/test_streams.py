"""The pass on rows that torch or Inductor lays out transposed, such as SigLIP's residual stream."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from ..helpers import FP32, long_except, randn
from ..tracing.test_wide_formulas import assert_near, rms, with_gradients
from .test_wide_regions import compiled, keeping_graphs

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def streams_of(patches, positions, matrix, norm=layer_norm):
    streams = [patches.mT + positions]
    for _ in range(3):
        streams.append(streams[-1] + norm(streams[-1]) @ matrix)
    return streams


def tensors_for(device):
    return [randn(*shape, device=device, dtype=FP32, grad=True) for shape in ((2, 32, 6), (1, 6, 32), (32, 32))]


def dense_inputs(graph):
    """Says of each launch whether all its tensors have dense rows."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.cutenorm._call.default)
    examples = [[each.meta.get("example_value") for each in call.args[0]] for call in calls]
    return [all(each is not None and each.stride(-1) == 1 for each in own) for own in examples]


@pytest.mark.parametrize(("norm", "dynamic"), [(layer_norm, False), pytest.param(rms, True, marks=pytest.mark.long)])
def test_only_the_first_norm_of_a_transposed_stream_reads_columns(device, norm, dynamic):
    def function(*tensors):
        return layer_norm(streams_of(*tensors, norm)[-1])

    tensors, backend = tensors_for(device), keeping_graphs(graphs := [], [])
    actual = with_gradients(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), tensors)
    assert_near(actual, with_gradients(function, tensors), 1e-4)
    assert dense_inputs(graphs[-1]) == [False, True, True, True]


def written_in_place(streams):
    streams[1].mul_(2)
    return streams[1], layer_norm(streams[3])


def written_through_a_copy(streams):
    return streams[1].contiguous().zero_(), streams[1] + 1


OBSERVERS = {
    "the last": lambda streams: streams[-1:],
    "all": lambda streams: streams,
    "a view": lambda streams: (streams[2].mT.view(-1), layer_norm(streams[3])),
    "its memory": lambda streams: (streams[2].as_strided((20,), (1,)) * 2, layer_norm(streams[3])),
    "a broadcast": lambda streams: (streams[2] * torch.ones(2, 1, 1, 1, device=streams[2].device),),
    "two copies": lambda streams: (streams[2].contiguous(), streams[2].contiguous()),
    "a write": written_in_place,
    "a write to a copy": written_through_a_copy,
}


@pytest.mark.parametrize("name", long_except(["the last", "its memory", "two copies"], OBSERVERS))
def test_whatever_could_see_a_streams_strides_gets_eagers(device, name):
    def function(*tensors):
        return OBSERVERS[name](streams_of(*tensors))

    with torch.no_grad():
        tensors = tensors_for(device)
        actual, wanted = compiled(function, formulas := [])(*tensors), function(*tensors)
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4, check_stride=True)
    assert formulas and len({each.untyped_storage().data_ptr() for each in actual}) == len(actual)


def test_a_restored_stream_has_its_gradients(device):
    def function(*tensors):
        return streams_of(*tensors)[2:]

    tensors = tensors_for(device)
    assert_near(with_gradients(compiled(function, []), tensors), with_gradients(function, tensors), 1e-4)


def test_dense_rows_stay_dense_where_inductor_turns_a_convolution_channels_last(device, exact_convolutions):
    def function(x, kernel, matrix):
        return layer_norm(F.conv2d(x, kernel)) @ matrix

    tensors = [randn(*shape, device=device, dtype=FP32) for shape in ((2, 8, 4, 32), (8, 8, 1, 1), (32, 32))]
    options = {"force_layout_optimization": True}
    actual, (code,) = run_and_get_code(torch.compile(function, backend="cutenorm", options=options), *tensors)
    assert_near([actual], [function(*tensors)], 1e-4)
    assert "((2, 8, 4, 32), (1024, 1, 256, 8)), ((2, 8, 4, 32), (1024, 128, 32, 1))" in code
