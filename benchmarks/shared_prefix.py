"""A decode step of forks, by `SharedPrefixes` and by `paged`: python -m benchmarks.shared_prefix"""

from functools import partial

import torch

import attn_ops
from attn_ops.serving import PagedKVCache, SharedPrefixes
from benchmarks.reference import check_error
from benchmarks.timing import Call, GraphTimer, take_turns

LAYERS, HEADS, KV_HEADS, DIM = 8, 32, 8, 128  # the layers' caches together exceed L2
OWN_TOKENS = 128
WORKLOADS = (1, 64, 8192), (8, 8, 8192), (1, 8, 1024), (64, 1, 1024)  # prefixes, forks of each, and its tokens


def calls(prefixes: int, forks: int, length: int, device: str = "cuda") -> dict[str, list[Call]]:
    """A call for each layer, and the one that a step makes first."""
    cache = PagedKVCache(
        layers=LAYERS,
        kv_heads=KV_HEADS,
        head_size=DIM,
        pages=prefixes * (length + forks * OWN_TOKENS) // 16,
        max_sequences=prefixes * (forks + 1),
        max_length=length + OWN_TOKENS,
        dtype=torch.bfloat16,
        device=device,
    )
    sequences = []
    for _ in range(prefixes):
        cache.extend({(parent := cache.add()): length})
        sequences += [cache.fork(parent) for _ in range(forks)]
    for sequence in sequences:
        cache.extend({sequence: OWN_TOKENS - 1})
    step = cache.extend(dict.fromkeys(sequences, 1))
    layers = [(k.normal_(), v.normal_()) for k, v in cache.layers]
    q, shared = layers[0][0].new_empty(len(sequences), HEADS, DIM).normal_(), SharedPrefixes(cache, step)
    return {
        "paged": [partial(attn_ops.paged, q, *layer, step.block_table, step.seq_lens) for layer in layers],
        "shared": [partial(shared.paged, q, *layer) for layer in layers],
        "search": [lambda: SharedPrefixes(cache, step).lengths],
    }


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, bfloat16, {OWN_TOKENS} tokens of each fork's own. GPU time in µs.\n")
    print("| prefixes | `paged` | `SharedPrefixes.paged` | finding them, once a step |\n|---|--:|--:|--:|")
    for prefixes, forks, length in WORKLOADS:
        timers = {name: GraphTimer(each, 2) for name, each in calls(prefixes, forks, length).items()}
        plain, shared = (timers[name].result().float() for name in ("paged", "shared"))
        check_error(float(((shared - plain).norm(dim=-1) / plain.norm(dim=-1)).nan_to_num(torch.inf).max()))
        cells = " | ".join(f"{microseconds:.1f}" for microseconds in take_turns(timers, rounds=5).values())
        print(f"| {prefixes} of {length} tokens, with {forks} forks each | {cells} |", flush=True)


if __name__ == "__main__":
    main()
