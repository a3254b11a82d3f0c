"""What vision, diffusion, encoder and language models ask of `scaled_dot_product_attention`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases import K

DOCUMENT_TOKENS = 1000  # on average
SPARSE_BLOCK, SPARSE_SHARE = 128, 0.2


@dataclass(frozen=True)
class ModelCall(Case):
    mask: Callable[[Case], Tensor] | None = None  # makes a 4-D one, on the CPU
    backward: bool = False


def right_padding(case: Case) -> Tensor:
    keys = case.k_lens[0]
    return torch.arange(keys) < torch.randint(keys // 8, keys + 1, (case.batch, 1, 1, 1))


def position_bias(case: Case) -> Tensor:
    return torch.randn(1, case.heads, case.q_lens[0], case.k_lens[0]).to(case.dtype)


def _causal(case: Case) -> Tensor:
    return torch.ones(1, 1, case.q_lens[0], case.k_lens[0], dtype=torch.bool).tril_()


def causal_documents(case: Case) -> Tensor:
    document = torch.bernoulli(torch.full(case.k_lens[:1], 1 / DOCUMENT_TOKENS)).cumsum(0)
    return _causal(case) & (document[:, None] == document)


def visible_prefixes(case: Case) -> Tensor:
    keys = case.k_lens[0]
    return _causal(case) | (torch.arange(keys) < torch.randint(keys // 8, keys // 2, (case.batch, 1, 1, 1)))


def sparse_blocks(case: Case) -> Tensor:
    """A random share of the blocks, and the diagonal."""
    block = torch.arange(case.k_lens[0]) // SPARSE_BLOCK
    chosen = torch.rand(2 * [int(block[-1]) + 1]).fill_diagonal_(0) < SPARSE_SHARE
    return chosen[block][:, block][None, None]


def model_call(label: str, batch: int, heads: int, queries: int, dim: int, keys: int = 0, **rest: Any) -> ModelCall:
    lengths = (queries,) * batch, (keys or queries,) * batch
    return replace(ModelCall(f"sdpa/{label}", "prefill", *lengths, heads, heads, dim, causal=False), **rest)


_FORWARD = [
    model_call("gpt2", 16, 12, K, 64, causal=True),
    model_call("vit", 64, 12, 197, 64),
    model_call("flux", 1, 24, 4608, 128),
    model_call("dit-d72", 8, 16, K, 72),
    model_call("unet-cross-d40", 8, 8, 4 * K, 40, keys=77),
    model_call("bert-padded", 32, 12, 512, 64, mask=right_padding),
    model_call("t5-bias", 16, 12, 512, 64, mask=position_bias),
    model_call("documents-8k", 1, 32, 8 * K, 128, mask=causal_documents),
    model_call("prefix-lm", 4, 16, 4 * K, 128, mask=visible_prefixes),
    model_call("block-sparse-16k", 1, 24, 16 * K, 128, mask=sparse_blocks),
    model_call("d100", 4, 32, 2 * K, 100, causal=True),
    model_call("float32-d64", 16, 12, K, 64, dtype=torch.float32),
    model_call("float32-d128", 4, 16, 2 * K, 128, dtype=torch.float32, causal=True),
    model_call("float32-d72", 8, 16, K, 72, dtype=torch.float32),
    model_call("float32-d160", 8, 8, K, 160, dtype=torch.float32),
    model_call("float32-d256", 4, 8, 2 * K, 256, dtype=torch.float32, causal=True),
    model_call("float32-d128-bias", 4, 16, 2 * K, 128, dtype=torch.float32, mask=position_bias),
    model_call("float32-d256-padded", 8, 8, K, 256, dtype=torch.float32, mask=right_padding),
]
CASES = _FORWARD + [replace(case, name=case.name.replace("/", "-train/"), backward=True) for case in _FORWARD]
