"""Every op through torch.export: with dynamic sizes, decomposed or not, saved and loaded."""

import io

import pytest
import torch
from support.traced_calls import CALLS, Maker, assert_same, fresh_compiler, make_call  # noqa: F401
from torch.utils._pytree import tree_map

import attn_ops

pytestmark = pytest.mark.each_torch


class Program(torch.nn.Module):
    """Tensors are inputs, and other options are constants."""

    def __init__(self, function, **constants):
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, args, tensor_options):
        return self.function(*args, **tensor_options, **self.constants)


def round_trip(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


def export(module, inputs, other_inputs):
    """Each size that differs between the two sets of inputs is dynamic."""

    def dynamic_sizes(a, b):
        if a is not None:
            return {dim: torch.export.Dim.DYNAMIC for dim in range(a.ndim) if a.shape[dim] != b.shape[dim]}

    return torch.export.export(module, inputs, dynamic_shapes=tree_map(dynamic_sizes, inputs, other_inputs))


def inputs_of(call):
    call = call.copy()
    return call.args, {name: value for name, value in call.options.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("name", CALLS)
def test_exported_op_equals_eager(name, device):
    traced, other = (make_call(name, device, batch) for batch in (3, 5))
    constants = {name: value for name, value in traced.options.items() if not isinstance(value, torch.Tensor)}
    function = getattr(attn_ops, traced.op)
    program = export(Program(function, **constants), inputs_of(traced), inputs_of(other))
    assert getattr(torch.ops.attn, traced.op).default in [node.target for node in program.graph.nodes]
    for form in (program, program.run_decompositions()):
        args, options = inputs_of(other)
        assert_same((round_trip(form)(args, options), args), other.outcome(function))


def two_layers(buffer, out, q, k, v, slots, table, lengths):
    attn_ops.write_cache(k, v, buffer[0, 0], buffer[0, 1], slots)
    first = attn_ops.paged(q, buffer[0, 0], buffer[0, 1], table, lengths)
    attn_ops.write_cache(v, k, buffer[1, 0], buffer[1, 1], slots)
    attn_ops.paged_into(out[:, 1], q, buffer[1, 0], buffer[1, 1], table, lengths)
    return first


def two_layer_args(device, batch):
    """The buffers are the second halves of their storages."""
    m = Maker(device, batch)
    buffers = (m.keys(2, 2, 2, m.pages, 16)[1], m.queries(2, batch, 2)[1])
    return (*buffers, m.queries(batch), m.keys(batch), m.keys(batch), m.slots(), m.table(), m.lengths())


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_exported_writes_to_views(decomposed, compiled, device):
    args = two_layer_args(device, 5)
    program = export(Program(two_layers), (two_layer_args(device, 3), {}), (args, {}))
    module = round_trip(program.run_decompositions() if decomposed else program)
    if compiled:
        module = torch.compile(module, fullgraph=True)
    expected_args = [t.clone() for t in args]
    assert_same((module(args, {}), args), (two_layers(*expected_args), expected_args))


def test_program_exported_with_separate_caches_takes_a_shared_buffer(device):
    k, v, k_cache, v_cache, slots = args = make_call("write_cache", device).args
    buffer = torch.stack([k_cache, v_cache])
    program = torch.export.export(Program(attn_ops.write_cache), (args, {})).run_decompositions()
    torch.compile(program.module(), fullgraph=True)((k, v, buffer[0], buffer[1], slots), {})
    attn_ops.write_cache(*args)
    assert_same(buffer, torch.stack([k_cache, v_cache]))


def test_decomposed_program_refuses_a_buffer_with_other_strides(device):
    buffer, *rest = args = two_layer_args(device, 3)
    module = torch.export.export(Program(two_layers), (args, {})).run_decompositions().module()
    restrided = buffer.transpose(3, 4).contiguous().transpose(3, 4)
    with pytest.raises(ValueError, match="Export it again with this layout"):
        module((restrided, *rest), {})
