"""A step's index tensors. The ops need no plan, so these are vLLM's own buffers, and any batch can be captured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheSpec

LONGEST_WARM_UP = 8192  # tokens; longer steps launch the same kernels


@dataclass
class AttnOpsMetadata:
    num_actual_tokens: int  # the rows after these are padding
    query_start_loc: Tensor  # [B + 1]
    seq_lens: Tensor  # [B]
    block_table: Tensor  # [B, width]
    slot_mapping: Tensor  # [T]
    causal: bool
    packed: bool  # if not, each sequence has one query

    # vLLM's MLA layer reads the rest. Every token counts as a decode, so that all of them attend to the latent cache.
    num_prefills = 0
    prefill = None

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens

    @property
    def decode(self) -> Self:
        return self


def _always_packed(config: VllmConfig) -> bool:
    """Whether a graph that was captured with one query to a sequence may be replayed with more."""
    mixed_graphs = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return mixed_graphs or config.speculative_config is not None


class AttnOpsMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:  # it is abstract in the base class
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttnOpsMetadata:
        step = common_attn_metadata
        one_query_each = step.max_query_len == 1 and step.num_actual_tokens == len(step.seq_lens)
        return AttnOpsMetadata(
            step.num_actual_tokens,
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            step.causal,
            packed=not one_query_each or _always_packed(self.vllm_config),
        )

    def update_draft_decode_metadata(self, metadata: AttnOpsMetadata) -> None:
        """Nothing is derived from the buffers that the drafter updates."""


def warm_up_steps(config: VllmConfig, page_size: int, device: torch.device) -> Iterator[AttnOpsMetadata]:
    """Steps that are all padding. A kernel's build follows from a step's rough size, so these meet every build."""
    most_tokens = min(config.scheduler_config.max_num_batched_tokens, LONGEST_WARM_UP)
    most_sequences = min(config.scheduler_config.max_num_seqs, most_tokens)
    width = -(-config.model_config.max_model_len // page_size)
    slots = torch.full((most_tokens,), -1, device=device)
    ends = {1, min(2, most_sequences), most_sequences}
    for batch in ends | {1 << power for power in range(most_sequences.bit_length())}:
        offsets, table = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in (batch + 1, (batch, width)))
        ladder = {batch, *(min(batch + (1 << power), most_tokens) for power in range(most_tokens.bit_length()))}
        for tokens in ladder if batch in ends else [batch]:
            packed = tokens > batch or _always_packed(config)
            yield AttnOpsMetadata(tokens, offsets, offsets[:batch], table, slots[:tokens], True, packed)
