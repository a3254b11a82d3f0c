"""Gives a dropout call that has no seed one of its own, before autograd saves the call or a compiler sees it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from attn_ops._dropout import draw_seed
from attn_ops._ops.functional import register_kernels
from attn_ops._ops.schemas import LIBRARY
from attn_ops._torch_private import (
    checkpoint_forward_mode,
    checkpoint_recompute_mode,
    checkpoint_storage,
    current_backward_id,
    functional_mode,
    need_checkpoint_rules,
    node_of,
    proxy_mode,
    register_mode_rule,
)


def seeded(q: Tensor, options: dict[str, Any], under_a_mode: bool = False) -> dict[str, Any]:
    """Inductor would swap `randint` for its own generator, and merges equal calls unless they take an `empty`."""
    if not options.get("dropout_p") or options.get("dropout_seed") is not None:
        return options
    if under_a_mode:
        need_checkpoint_rules()
    return options | {"dropout_seed": torch.ops.attn._dropout_seed.default(torch.empty(0, device=q.device))}


def _seed_when_traced(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Any:
    """For inference mode, which skips autograd's kernel. Eager calls then draw their seed in the real kernel."""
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


@dataclass
class _CheckpointSeeds:
    """Those drawn in one selective checkpoint. Each backward pass recomputes it from the start, and may stop early."""

    seeds: list[Tensor] = field(default_factory=list)
    backward_id: int | None = None
    replayed: int = 0


def _seeds_of(mode: Any) -> _CheckpointSeeds:
    return checkpoint_storage(mode).setdefault(_CheckpointSeeds, _CheckpointSeeds())


def _save_seed(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Tensor:
    """Whatever the policy says. A seed drawn again may differ, as saved random ops don't advance the generator."""
    if type(args[0]) is not Tensor:  # traced, so `_keep_seed` applies
        return mode.__torch_dispatch__(op, types, args, options)
    _seeds_of(mode).seeds.append(seed := op(*args))
    return seed


def _replay_seed(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Tensor:
    if type(args[0]) is not Tensor:
        return mode.__torch_dispatch__(op, types, args, options)
    op(*args)  # advances the generator as the forward pass did, for the random ops that follow
    saved = _seeds_of(mode)
    if saved.backward_id != (backward_id := current_backward_id()):
        saved.backward_id, saved.replayed = backward_id, 0
    saved.replayed += 1
    return saved.seeds[(saved.replayed - 1) % len(saved.seeds)]  # outside a backward pass, all replays share an id


register_kernels("_dropout_seed", draw_seed, lambda fresh: fresh.new_empty(1, dtype=torch.int64))
register_mode_rule(LIBRARY, "_dropout_seed", checkpoint_forward_mode, _save_seed)
register_mode_rule(LIBRARY, "_dropout_seed", checkpoint_recompute_mode, _replay_seed)
for _op in ("prefill", "prefill_with_lse"):
    register_mode_rule(LIBRARY, _op, functional_mode, _seed_when_traced)
    register_mode_rule(LIBRARY, _op, proxy_mode, _keep_seed)
