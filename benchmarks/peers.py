"""How other libraries are called. Each gets its easiest form of a case, and its host-side planning is not timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.case import Case
from benchmarks.inputs import Inputs, offsets

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Peer:
    package: str  # its name for pip
    module: str
    takes: Callable[[Case], bool]
    prepare: Callable[[Inputs], Call]

    def is_installed(self) -> bool:
        try:
            return find_spec(self.module) is not None
        except ImportError:  # of the package that holds the module
            return False


def _flash_attention_2(inputs: Inputs) -> Call:
    """The copy inside PyTorch."""
    case = inputs.case
    tensors = inputs.q, inputs.k, inputs.v, inputs.cu_seqlens_q, inputs.cu_seqlens_k
    arguments = *tensors, max(case.q_lens), max(case.k_lens), 0.0, case.causal, False  # no dropout, no debug mask
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def _cudnn(inputs: Inputs) -> Call:
    q, k, v = (t.transpose(1, 2) for t in inputs.dense())

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=inputs.case.causal, enable_gqa=True).transpose(1, 2)

    return call


def _flash_attention_3(inputs: Inputs) -> Call:
    """A forward-only bf16 build without paging: it is handed a cache's keys already in order, and in bf16."""
    from fa3_fwd_interface import flash_attn_func, flash_attn_varlen_func

    case = inputs.case
    lengths = inputs.cu_seqlens_q, inputs.cu_seqlens_k, max(case.q_lens), max(case.k_lens)
    if case.kind != "prefill":  # num_splits=0 lets it choose how to split the keys
        k, v = (t.to(case.dtype) for t in inputs.unpaged())
        return partial(flash_attn_varlen_func, inputs.q, k, v, *lengths, causal=case.causal, num_splits=0)
    if case.uniform:
        return partial(flash_attn_func, *inputs.dense(), causal=case.causal)
    return partial(flash_attn_varlen_func, inputs.q, inputs.k, inputs.v, *lengths, causal=case.causal)


def _flash_attention_4(inputs: Inputs) -> Call:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    case = inputs.case
    if case.uniform:
        attend = partial(flash_attn_func, *inputs.dense())
    else:
        attend = partial(
            flash_attn_varlen_func,
            *(inputs.q, inputs.k, inputs.v),
            cu_seqlens_q=inputs.cu_seqlens_q,
            cu_seqlens_k=inputs.cu_seqlens_k,
            max_seqlen_q=max(case.q_lens),
            max_seqlen_k=max(case.k_lens),
        )
    return lambda: attend(causal=case.causal)[0]


def _flashmla(inputs: Inputs) -> Call:
    """DeepSeek's kernel, in SGLang's build."""
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    case = inputs.case
    schedule = get_mla_metadata(inputs.seq_lens, case.q_lens[0] * case.heads, case.kv_heads, case.heads)
    tensors = inputs.q.unflatten(0, (case.batch, -1)), inputs.k, inputs.block_table, inputs.seq_lens
    return lambda: flash_mla_with_kvcache(*tensors, case.value_dim, *schedule, causal=case.causal)[0]


@cache
def _workspace(owner: str) -> Tensor:
    """All of a peer's calls use one buffer, as the layers of a model would. Split chunks need a large one."""
    return torch.zeros((256 if owner == "xqa" else 1536) * 2**20, dtype=torch.uint8, device="cuda")


def _flashinfer(backend: str, inputs: Inputs) -> Call:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    case = inputs.case
    last_page_lens = inputs.seq_lens - (inputs.page_counts - 1) * case.page_size
    layout = offsets(inputs.page_counts), inputs.page_ids, last_page_lens
    sizes = case.heads, case.kv_heads, case.dim, case.page_size
    dtypes = {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.k.dtype}
    if case.kind == "decode":
        planned = BatchDecodeWithPagedKVCacheWrapper(_workspace(backend), use_tensor_cores=True, backend=backend)
        planned.plan(*layout, *sizes, **dtypes)
    else:
        planned = BatchPrefillWithPagedKVCacheWrapper(_workspace(backend), backend=backend)
        planned.plan(inputs.cu_seqlens_q, *layout, *sizes, causal=case.causal, **dtypes)
    return partial(planned.run, inputs.q, (inputs.k, inputs.v))


def _xqa(inputs: Inputs) -> Call:
    """The decode kernel of TensorRT-LLM, through FlashInfer."""
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    case = inputs.case
    tensors = inputs.q, (inputs.k, inputs.v), _workspace("xqa"), inputs.block_table, inputs.seq_lens
    return partial(xqa_batch_decode_with_kv_cache, *tensors, max(case.k_lens), case.dim**-0.5)


# FlashInfer compiles for minutes on each new head size and dtype, and XQA on each new group and page size too.
# So they take only the shapes that the five kernels of decode/ serve.
def _flashinfer_takes(case: Case) -> bool:
    return case.kind != "prefill" and (case.dim, case.dtype) == (128, torch.bfloat16)


def _flashinfer_fa3_takes(case: Case) -> bool:
    return _flashinfer_takes(case) and case.kind == "mixed" and not case.fp8


def _xqa_takes(case: Case) -> bool:
    built = _flashinfer_takes(case) and case.page_size == 16 and case.heads // case.kv_heads in (1, 4, 8)
    return built and case.kind == "decode" and not case.fp8  # from an fp8 cache it is outside the tolerance


def _flash_attention_3_takes(case: Case) -> bool:
    return case.dtype == torch.bfloat16 and not case.mla


PEERS = {
    "fa2": Peer("torch", "torch", lambda case: case.kind == "prefill", _flash_attention_2),
    "cudnn": Peer("torch", "torch", lambda case: case.kind == "prefill" and case.uniform, _cudnn),
    "fa3": Peer("fa3-fwd", "fa3_fwd_interface", _flash_attention_3_takes, _flash_attention_3),
    "fa4": Peer("flash-attn-4", "flash_attn.cute", lambda case: case.kind == "prefill", _flash_attention_4),
    "fi-fa2": Peer("flashinfer-python", "flashinfer", _flashinfer_takes, partial(_flashinfer, "fa2")),
    "fi-fa3": Peer("flashinfer-python", "flashinfer", _flashinfer_fa3_takes, partial(_flashinfer, "fa3")),
    "xqa": Peer("flashinfer-python", "flashinfer", _xqa_takes, _xqa),
    "flashmla": Peer("sglang-kernel", "sgl_kernel.flash_mla", lambda case: case.mla, _flashmla),
}
DEFAULT_PEERS = [who for who in PEERS if who != "fi-fa3"]  # which compiles for minutes, and is slower than fa3
