"""Records a release: its public names, schemas and flags, and two programs that it exports, with their results.

Run it in the release's checkout, under the oldest PyTorch supported:

    make lint VENV=.venv-record PINS=torch==2.11.0
    .venv-record/bin/python tests/releases/record.py tests/releases/VERSION
"""

import argparse
import json
from copy import deepcopy
from pathlib import Path

import public_interface
import torch

import attn_ops
from attn_ops.serving import Step

HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE = 4, 2, 8, 4, 4


class EveryOp(torch.nn.Module):
    """The caches are views of one buffer and `out` is written through a view, so placements are stored too."""

    def forward(self, q, k, v, buffer, fp8_cache, out, step, slopes, sinks, scale, seed):
        scores = {"scale": 0.4, "window_left": 5, "softcap": 3.0, "alibi_slopes": slopes}
        pages = (step.block_table, step.seq_lens, step.cu_seqlens_q)
        fp8 = {"k_scale": scale, "cache_dtype": torch.float8_e4m3fn}
        attn_ops.write_cache(k, v, buffer[0], buffer[1], step.slots)
        attn_ops.write_cache(k, None, fp8_cache, None, step.slots, **fp8)
        attn_ops.paged_into(out[:, 1], q, buffer[0], buffer[1], *pages, sinks=sinks, **scores)
        cached = attn_ops.paged_with_lse(q, buffer[0], buffer[1], *pages, backend="torch")
        fresh = attn_ops.prefill_with_lse(q, k, v, step.cu_seqlens_q, causal=False, window_right=1, **scores)
        rows = (q[:2], *buffer.view(2, 2, -1, KV_HEADS, DIM).unbind(), step.seq_lens)
        return (
            attn_ops.merge(*cached, *fresh),
            attn_ops.paged(q, fp8_cache, fp8_cache, *pages, v_scale=scale, **fp8),
            attn_ops.prefill(q[None], k[None], v[None], dropout_p=0.25, dropout_seed=seed),
            attn_ops.decode(*rows, batch_invariant=True),
            attn_ops.decode_with_lse(*rows, seq_starts=step.seq_lens // 3),
        )


def example_inputs():
    """Two sequences, which gain three tokens and two."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(5, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    buffer = torch.randn(2, PAGES, PAGE_SIZE, KV_HEADS, DIM)
    fp8_cache = buffer[0].to(torch.float8_e4m3fn).view(torch.uint8)
    indices = ([[2, 0], [3, 1]], [8, 5], [1, 2, 3, 15, 4], [5, 6, 7, 3, 4], [0, 3, 5])
    step = Step(*(torch.tensor(values, dtype=torch.int32) for values in indices))
    options = (torch.rand(HEADS), torch.randn(HEADS), torch.tensor([0.5]), torch.tensor([7]))
    return (q, k, v, buffer, fp8_cache, torch.zeros(5, 2, HEADS, DIM), step, *options)


def outcome(module, inputs):
    """What the module returns for a copy of the inputs, and what it leaves in the tensors among them."""
    inputs = deepcopy(inputs)
    return module(*inputs), [t for t in inputs if isinstance(t, torch.Tensor)]


def record(folder):
    folder.mkdir()  # a release is recorded once
    interface = {
        "names": {name: public_interface.describe_name(name) for name in public_interface.public_names()},
        "ops": {name: public_interface.describe_op(name) for name in public_interface.op_names()},
        "commands": {path: public_interface.describe_command(path) for path in public_interface.command_paths()},
    }
    sections = (
        f'"{section}": {{\n' + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items()) + "\n}"
        for section, entries in interface.items()
    )
    (folder / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")  # a line for each entry

    exported = torch.export.export(EveryOp(), example_inputs())
    for name, program in {"exported": exported, "decomposed": exported.run_decompositions()}.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, folder / f"{name}.pt2")
    torch.save(outcome(EveryOp(), example_inputs()), folder / "results.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder, named after the release")
    record(parser.parse_args().folder)
