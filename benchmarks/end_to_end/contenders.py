"""The three ways to attend. Each attends to a prompt's keys as they come, and decodes from a CUDA graph.

Only attention is swapped, so nobody pays for page bookkeeping: everyone's slots are laid out in advance.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import attn_ops
from benchmarks.end_to_end.workloads import PAGE_SIZE, Attend, Caches, Runner, Workload
from benchmarks.timing import GraphTimer, take_turns

SDPA_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _runner(
    work: Workload,
    caches: Caches,
    first_slots: Tensor,
    attend_at: Callable[[Tensor], Attend],
    plan: Callable[[int], object] = lambda number: None,
) -> Runner:
    """Sequence b's slots run on from `first_slots[b]`. `attend_at` takes a step's positions, and `plan` its number."""
    if work.is_prompt:
        positions = torch.arange(work.tokens.shape[1], device=work.device)

        def prefill(number: int) -> Tensor:
            plan(number)
            return work.forward(work.tokens[number], positions, positions, caches, attend_at(positions))

        return Runner(lambda: None, prefill)

    spans = [torch.arange(first, first + n) for first, n in zip(first_slots.tolist(), work.lengths, strict=True)]
    work.write_history(caches, torch.cat(spans).to(work.device))
    lengths, first_slots = torch.tensor(work.lengths, device=work.device), first_slots.to(work.device)
    tokens, positions = work.tokens[0].clone(), lengths.clone()

    def forward() -> Tensor:
        logits = work.forward(tokens, positions, first_slots + positions, caches, attend_at(positions))
        positions.add_(1)
        return logits

    plan(0)
    captured = GraphTimer([forward], 1, spaced=False)

    def decode(number: int) -> Tensor:
        plan(number)
        tokens.copy_(work.tokens[number])
        captured.graph.replay()
        return captured.out

    return Runner(partial(positions.copy_, lengths), decode)


def ours(work: Workload) -> Runner:
    caches, counts = work.new_caches(sum(work.page_counts), PAGE_SIZE), torch.tensor(work.page_counts)
    first_pages = counts.cumsum(0) - counts
    table = (first_pages[:, None] + torch.arange(max(work.page_counts))).to(work.device)

    def attend_at(positions: Tensor) -> Attend:
        if work.is_prompt:
            return lambda q, k, v, k_cache, v_cache: attn_ops.prefill(q[None], k[None], v[None])[0]
        seq_lens = positions + 1
        return lambda q, k, v, k_cache, v_cache: attn_ops.paged(q, k_cache, v_cache, table, seq_lens)

    return _runner(work, caches, first_pages * PAGE_SIZE, attend_at)


def _sdpa_form(work: Workload, kernel: SDPBackend, folded: bool, positions: Tensor) -> Attend:
    """Folded, a KV head's group of queries are its rows, so that even a kernel without GQA reads each key once."""
    rows, mask = work.config.heads // work.config.kv_heads if folded else 1, None
    if not work.is_prompt:  # built once for all layers
        hidden = torch.arange(work.capacity, device=work.device) > positions[:, None, None, None]
        mask = torch.zeros(len(positions), 1, rows, work.capacity, dtype=work.dtype, device=work.device)
        mask.masked_fill_(hidden, -torch.inf)

    def attend(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            if work.is_prompt:
                q, k, v = (t[None].transpose(1, 2) for t in (q, k, v))
                return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)[0]
            k, v = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
            out = scaled_dot_product_attention(q.unflatten(1, (-1, rows)), k, v, mask, enable_gqa=not folded)
            return out.flatten(1, 2)

    return attend


def sdpa(work: Workload) -> Runner:
    """A static cache, `[B, Hk, capacity, D]` in memory, and whichever form is fastest on one layer of this workload."""
    batch, tokens, config = len(work.lengths), work.tokens.shape[1], work.config
    shape = (batch, config.kv_heads, work.capacity, config.head_size)
    caches = [(k.view(shape).transpose(1, 2), v.view(shape).transpose(1, 2)) for k, v in work.new_caches(*shape[::2])]
    forms = {
        name + ", heads as rows" * folded: partial(_sdpa_form, work, kernel, folded)
        for name, kernel in SDPA_KERNELS.items()
        for folded in ((False,) if work.is_prompt else (False, True))
    }
    q, k, v = (
        torch.randn(tokens, heads, config.head_size, dtype=work.dtype, device=work.device)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    )
    lengths, timers = torch.tensor(work.lengths, device=work.device), {}
    for name, form in forms.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # not every kernel takes every form
            timers[name] = GraphTimer([partial(form(lengths), q, k, v, *caches[0])], 4)
    if not timers:
        raise RuntimeError("none of SDPA's fused kernels takes this call")
    microseconds = take_turns(timers, 1)
    best = min(microseconds, key=microseconds.__getitem__)
    return _runner(work, caches, torch.arange(batch) * work.capacity, forms[best])._replace(form=best)


def flashinfer(work: Workload) -> Runner:
    """Its plan runs at every step. Its own cache write is a module of its own to compile, so it is given ours."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper

    def int32(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    def offsets(counts: Tensor) -> Tensor:
        return pad(counts.cumsum(0, dtype=torch.int32), (1, 0))

    caches, first_pages = work.new_caches(sum(work.page_counts), PAGE_SIZE), offsets(int32(work.page_counts))[:-1]
    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device=work.device)
    sizes = work.config.heads, work.config.kv_heads, work.config.head_size
    dtypes = {"q_data_type": work.dtype, "kv_data_type": work.dtype}
    runner = partial(_runner, work, caches, first_pages * PAGE_SIZE)

    if work.is_prompt:
        backend = "fa3" if torch.cuda.get_device_capability() == (9, 0) else "fa2"
        prefill, ends = (
            BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend),
            int32([0, work.tokens.shape[1]]),
        )
        return runner(
            lambda positions: lambda q, k, v, k_cache, v_cache: prefill.run(q, k, v),
            lambda number: prefill.plan(ends, ends, *sizes, causal=True, **dtypes),
        )._replace(form=backend)

    # For each step: offsets and last pages' lengths on the host, where the plan reads them, and pages on the device.
    layouts = []
    for number in range(len(work.tokens)):
        positions = int32(work.lengths) + number
        counts = positions // PAGE_SIZE + 1
        pages = [
            int32([*range(first, first + n)]) for first, n in zip(first_pages.tolist(), counts.tolist(), strict=True)
        ]
        layouts.append((offsets(counts), torch.cat(pages).to(work.device), positions % PAGE_SIZE + 1))
    indptr, indices, last_page_len = (t.to(work.device, copy=True) for t in layouts[-1])  # which has the most pages
    decode = BatchDecodeWithPagedKVCacheWrapper(
        workspace,
        use_cuda_graph=True,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=indptr,
        paged_kv_indices_buffer=indices,
        paged_kv_last_page_len_buffer=last_page_len,
        backend="fa2",
    )
    return runner(
        lambda positions: lambda q, k, v, k_cache, v_cache: decode.run(q, (k_cache, v_cache)),
        lambda number: decode.plan(*layouts[number], *sizes, PAGE_SIZE, **dtypes),
    )._replace(form="fa2")


CONTENDERS = {"attn_ops": ours, "sdpa": sdpa, "flashinfer": flashinfer}
