"""`paged_attention_v1` on its usual workloads, beside `paged` on the default layout and beside plain PyTorch.

Run `python -m benchmarks.drop_in`. It prints GPU microseconds a call as a Markdown table.
"""

from functools import partial

import torch
from torch import Tensor

from attn_ops.compat.paged_attention import paged_attention_v1
from benchmarks import ours
from benchmarks.case import Case
from benchmarks.inputs import Inputs
from benchmarks.timing import Call, GraphTimer, take_turns

REPEATS, ROUNDS = 50, 11


def _workload(sequences: int, shortest: int, longest: int, heads: int, dim: int) -> Case:
    name = f"{sequences} sequences of {shortest} to {longest} keys, {heads} heads of {dim}"
    k_lens = tuple(shortest + (longest - shortest) * b // (sequences - 1) for b in range(sequences))
    return Case(name, "decode", (1,) * sequences, k_lens, heads, heads, dim, page_size=16, dtype=torch.float16)


WORKLOADS = _workload(4, 48, 128, heads=8, dim=64), _workload(16, 64, 512, heads=32, dim=128)


def _gather_and_softmax(inputs: Inputs, key_cache: Tensor, value_cache: Tensor) -> Tensor:
    """The whole batch at once, padded to the table's width."""
    k = key_cache[inputs.block_table].permute(0, 2, 1, 4, 3, 5).flatten(4).flatten(2, 3)  # [B, H, keys, D]
    v = value_cache[inputs.block_table].permute(0, 2, 1, 4, 3).flatten(2, 3)
    scores = inputs.q[:, :, None] @ k.mT * inputs.case.dim**-0.5
    hidden = torch.arange(k.shape[2], device=k.device) >= inputs.seq_lens[:, None, None, None]
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).squeeze(2)


def calls(inputs: Inputs) -> dict[str, Call]:
    case, out = inputs.case, torch.empty_like(inputs.q)
    key_cache = inputs.k.unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous()
    value_cache = inputs.v.permute(0, 2, 3, 1).contiguous()
    paging = inputs.block_table, inputs.seq_lens, case.page_size, max(case.k_lens)

    def drop_in() -> Tensor:
        paged_attention_v1(
            out, inputs.q, key_cache, value_cache, case.kv_heads, case.dim**-0.5, *paging, None, "auto", 1.0, 1.0
        )
        return out

    plain = partial(_gather_and_softmax, inputs, key_cache, value_cache)
    return {"v1": drop_in, "paged": ours.prepare(inputs, "auto"), "plain": plain}


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, float16, blocks of 16, the same cache in every call.")
    print("GPU time of a call and of the small kernel that follows it.\n")
    print("| workload | `paged_attention_v1` | `paged` | ratio | plain PyTorch |\n|---|--:|--:|--:|--:|")
    for case in WORKLOADS:
        timers = {name: GraphTimer([call], REPEATS) for name, call in calls(Inputs(case, "cuda")).items()}
        for name in ("v1", "paged"):
            torch.testing.assert_close(timers[name].result(), timers["plain"].result(), atol=1e-2, rtol=1e-2)
        v1, paged, plain = take_turns(timers, ROUNDS).values()
        print(f"| {case.name} | {v1:.1f} µs | {paged:.1f} µs | {v1 / paged:.2f} | {plain:.1f} µs |")


if __name__ == "__main__":
    main()
