"""The ops' schemas. Exported programs record them, so a schema may only gain arguments with defaults."""

import re

import torch

from attn_ops._options import options_of

LIBRARY = torch.library.Library("attn", "DEF")
# Each op's arguments in order, and their types as the schema spells them.
ARGUMENT_TYPES: dict[str, dict[str, str]] = {}


def _options(op: str) -> str:
    return ", ".join(f"{row.type} {name}={row.default!r}" for name, row in options_of(op).items())


_WRITE_OPTIONS = _options("write_cache")
ARGUMENTS = {
    "prefill": "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
    f"*, {_options('prefill')}",
    "decode": f"Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, *, {_options('decode')}",
    "paged": "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor seq_lens, "
    f"Tensor? cu_seqlens_q=None, *, {_options('paged')}",
}


def define(schema: str, *tags: torch.Tag) -> None:
    # With exact strides Inductor hands over each tensor as eager would: no cache is restrided, and the bits agree.
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
    op, _, arguments = re.sub(r"\(\w!\)", "", schema).partition("(")
    ARGUMENT_TYPES[op] = {name: kind for kind, name in re.findall(r"([\w?\[\]]+) (\w+)", arguments.partition(")")[0])}


for _name, _arguments in ARGUMENTS.items():
    define(f"{_name}({_arguments}) -> Tensor")
    define(f"{_name}_with_lse({_arguments}) -> (Tensor, Tensor)")
define(f"paged_into(Tensor(a!) out, {ARGUMENTS['paged']}) -> ()")
define(
    f"write_cache(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, {_WRITE_OPTIONS}) -> ()"
)
_APPEND_REST = (
    "Tensor? cos=None, Tensor? sin=None, Tensor? slots=None, Tensor? positions=None, Tensor? seq_lens=None, "
    f"Tensor? block_table=None, Tensor? cu_seqlens=None, bool interleaved=False, {_WRITE_OPTIONS}) -> (Tensor, Tensor)"
)
define(f"append(Tensor? q, Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, {_APPEND_REST}")
define("merge(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)")

# What compiled graphs call for the mutating ops; see in_place.py. With a v and no v_base, both caches are views
# of k_base. `after` is never read: it holds results that must be computed before the write.
define(f"_paged_into_placed(Tensor(a!) out_base, SymInt[] out_placement, {ARGUMENTS['paged']}) -> ()")
_PLACED = "Tensor(a!) k_base, SymInt[] k_placement, Tensor(b!)? v_base, SymInt[] v_placement, Tensor[] after"
define(f"_write_cache_placed(Tensor k, Tensor? v, {_PLACED}, Tensor slots, {_WRITE_OPTIONS}) -> ()")
define(f"_append_placed(Tensor? q, Tensor k, Tensor? v, {_PLACED}, {_APPEND_REST}")

# The last result of `_prefill_backward` is the gradient of the sinks, and is empty without them.
_BACKWARD_ARGUMENTS = f"Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {ARGUMENTS['prefill']}"
define(f"_prefill_backward({_BACKWARD_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")
define(f"_prefill_mask_backward({_BACKWARD_ARGUMENTS}) -> Tensor")
define(
    "_merge_backward(Tensor grad_out, Tensor grad_lse, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
define("_check_writable(Tensor cache) -> ()")
define("_dropout_seed(Tensor fresh) -> Tensor", torch.Tag.nondeterministic_seeded)
define("_refuse_backward(Tensor grad, Tensor like, str reason) -> Tensor")
