"""Gives a dropout call that has no seed one of its own, before autograd saves the call or a compiler sees it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from attn_ops._dropout import draw_seed
from attn_ops._ops.functional import register_kernels
from attn_ops._ops.schemas import LIBRARY
from attn_ops._torch_private import functional_mode, node_of, proxy_mode, register_tracing_rule


def seeded(q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor would swap `randint` for its own generator, and merges equal calls unless they take an `empty`."""
    if not options.get("dropout_p") or options.get("dropout_seed") is not None:
        return options
    return options | {"dropout_seed": torch.ops.attn._dropout_seed.default(torch.empty(0, device=q.device))}


def _seed_when_traced(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Any:
    """For graphs without gradients. Eager calls without them draw their seed in the real kernel."""
    with mode:
        options = seeded(args[0], options)
    return mode.__torch_dispatch__(op, types, args, options)


def _keep_seed(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Any:
    """To draw a seed again under checkpointing, a compiled graph would use copies of the GPU's generator. They start
    out alike for all calls, and ignore `manual_seed`.

    The seed is marked where it is used, because checkpointing overwrites the mark of an op that it has just run.
    """
    seed = options.get("dropout_seed")
    node = None if seed is None else node_of(seed, mode)
    if node is not None and node.target is torch.ops.attn._dropout_seed.default:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return mode.__torch_dispatch__(op, types, args, options)


register_kernels("_dropout_seed", draw_seed, lambda fresh: fresh.new_empty(1, dtype=torch.int64))
register_tracing_rule(LIBRARY, "prefill_with_lse", proxy_mode, _keep_seed)
for _op in ("prefill", "prefill_with_lse"):
    register_tracing_rule(LIBRARY, _op, functional_mode, _seed_when_traced)
