"""The three ways to attend. A prompt runs eagerly, and any other step from a CUDA graph.

Only attention is swapped, so nobody pays for page bookkeeping: everyone's slots are laid out in advance.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attn_ops
from benchmarks.end_to_end.workloads import PAGE_SIZE, Attend, Caches, Runner, Workload
from benchmarks.timing import GraphTimer, take_turns

MOST_FOLDED_TOKENS = 16  # more fill a tile by themselves
SDPA_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _runner(
    work: Workload,
    caches: Caches,
    first_slots: list[int],
    attend_at: Callable[[Tensor], Attend],
    plan: Callable[[int], object] = lambda number: None,
) -> Runner:
    """Sequence b's slots run on from `first_slots[b]`. `attend_at` takes a step's positions, and `plan` its number."""
    work.write_history(caches, work.runs(first_slots, work.lengths))
    first_positions = work.runs(work.lengths, work.counts)
    token_slots, advance = (work.ints(n).repeat_interleave(work.ints(work.counts)) for n in (first_slots, work.counts))
    tokens, positions = work.tokens[0].clone(), first_positions.clone()

    def forward() -> Tensor:
        logits = work.forward(tokens, positions, token_slots + positions, caches, attend_at(positions))
        positions.add_(advance)
        return logits

    plan(0)
    captured = None if work.is_prompt else GraphTimer([forward], 1, spaced=False)

    def step(number: int) -> Tensor:
        plan(number)
        tokens.copy_(work.tokens[number])
        if captured is None:
            return forward()
        captured.graph.replay()
        return captured.out

    return Runner(partial(positions.copy_, first_positions), step)


def _pages(work: Workload) -> tuple[Caches, list[int]]:
    """Paged caches, and each sequence's first page. Its others follow."""
    return work.new_caches(sum(work.page_counts), PAGE_SIZE), list(accumulate(work.page_counts[:-1], initial=0))


_choices: dict[tuple, str] = {}


def _fastest(work: Workload, forms: Mapping[str, Callable[[], Attend]], tokens: range, caches: Caches) -> str:
    """The form that takes least time over these tokens of one layer. A model of any depth gets the same one."""
    if (key := (*forms, *work.lengths, *work.counts, tokens)) in _choices:
        return _choices[key]
    q = torch.randn(len(tokens), work.config.heads, work.config.head_size, dtype=work.dtype, device=work.device)
    timers = {}
    for name, form in forms.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # not every kernel takes every form
            timers[name] = GraphTimer([partial(form(), q, *caches[0])], 4)
    if not timers:
        raise RuntimeError(f"none of {', '.join(forms)} takes this call")
    microseconds = take_turns(timers, 1)
    return _choices.setdefault(key, min(microseconds, key=microseconds.__getitem__))


def ours(work: Workload) -> Runner:
    caches, first_pages = _pages(work)
    table = work.ints(first_pages)[:, None] + work.ints(range(max(work.page_counts)))
    offsets = None if max(work.counts) == 1 else work.offsets  # as `PagedKVCache` gives them

    def attend_at(positions: Tensor) -> Attend:
        if work.is_prompt:
            return lambda q, *kv: attn_ops.prefill(q[None], *(t.flatten(0, 1)[None, : len(q)] for t in kv))[0]
        seq_lens = positions[work.last_rows] + 1
        return lambda q, k_cache, v_cache: attn_ops.paged(q, k_cache, v_cache, table, seq_lens, offsets)

    return _runner(work, caches, [page * PAGE_SIZE for page in first_pages], attend_at)


def _sdpa_form(work: Workload, sequences: slice, kernel: SDPBackend, folded: bool, positions: Tensor) -> Attend:
    """For sequences with equal counts, whose tokens stand at `positions`.

    Folded, a KV head's group of queries are its rows, so that even a kernel without GQA reads each key once.
    """
    batch, rows = len(work.counts[sequences]), work.config.heads // work.config.kv_heads if folded else 1
    keys, mask = len(positions) if work.is_prompt else max(work.page_counts[sequences]) * PAGE_SIZE, None
    if not work.is_prompt:  # built once for all layers
        hidden = torch.arange(keys, device=work.device) > positions.repeat_interleave(rows).view(batch, 1, -1, 1)
        mask = torch.zeros_like(hidden, dtype=work.dtype).masked_fill_(hidden, -torch.inf)

    def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        k, v = (t[sequences, :keys].transpose(1, 2) for t in (k_cache, v_cache))
        q = q.unflatten(0, (batch, -1)).unflatten(2, (-1, rows)).transpose(1, 2)  # [B, heads, tokens, rows, D]
        with sdpa_kernel(kernel):
            out = scaled_dot_product_attention(
                q.flatten(2, 3), k, v, mask, is_causal=mask is None, enable_gqa=not folded
            )
        return out.view(q.shape).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    return attend


def sdpa(work: Workload) -> Runner:
    """A static cache, `[B, Hk, capacity, D]` in memory. Each run of equal counts gets a call, in its fastest form."""
    batch, config = len(work.lengths), work.config
    shape = (batch, config.kv_heads, work.capacity, config.head_size)
    caches = [(k.view(shape).transpose(1, 2), v.view(shape).transpose(1, 2)) for k, v in work.new_caches(*shape[::2])]
    positions, calls, names, first = work.runs(work.lengths, work.counts), [], [], 0
    for count, run in groupby(work.counts):
        sequences = slice(first, first + len(list(run)))
        tokens, first = slice(sum(work.counts[:first]), sum(work.counts[: sequences.stop])), sequences.stop
        forms = {
            name + ", heads as rows" * folded: partial(_sdpa_form, work, sequences, kernel, folded)
            for name, kernel in SDPA_KERNELS.items()
            for folded in ((False, True) if count <= MOST_FOLDED_TOKENS else (False,))
        }
        trials = {name: partial(form, positions[tokens]) for name, form in forms.items()}
        names.append(_fastest(work, trials, range(tokens.start, tokens.stop), caches))
        calls.append((tokens, forms[names[-1]]))

    def attend_at(positions: Tensor) -> Attend:
        parts = [(tokens, form(positions[tokens])) for tokens, form in calls]
        if len(parts) == 1:
            return parts[0][1]
        return lambda q, *kv: torch.cat([attend(q[tokens], *kv) for tokens, attend in parts])

    return _runner(work, caches, [b * work.capacity for b in range(batch)], attend_at)._replace(form="; ".join(names))


def _flashinfer_pages(work: Workload, first_pages: list[int], number: int) -> tuple[Tensor, Tensor, Tensor]:
    """A step's offsets and last pages' lengths on the host, where the plan reads them, and its pages on the device."""
    last_keys = [length + (number + 1) * count - 1 for length, count in zip(work.lengths, work.counts, strict=True)]
    counts = [key // PAGE_SIZE + 1 for key in last_keys]
    offsets, last_lengths = accumulate(counts, initial=0), (key % PAGE_SIZE + 1 for key in last_keys)
    return work.ints(offsets, "cpu"), work.runs(first_pages, counts).int(), work.ints(last_lengths, "cpu")


def _flashinfer_form(work: Workload, first_pages: list[int], backend: str) -> tuple[Attend, Callable[[int], object]]:
    """A wrapper's call, and its plan for a step."""
    import flashinfer

    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device=work.device)
    sizes, offsets = (work.config.heads, work.config.kv_heads, work.config.head_size), work.offsets.cpu()
    dtypes = {"q_data_type": work.dtype, "kv_data_type": work.dtype}
    if work.is_prompt:
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend)
        return (
            lambda q, *kv: ragged.run(q, *(t.flatten(0, 1)[: len(q)] for t in kv)),
            lambda number: ragged.plan(offsets, offsets, *sizes, causal=True, **dtypes),
        )

    layouts = [_flashinfer_pages(work, first_pages, number) for number in range(len(work.tokens))]
    buffers = [t.to(work.device, copy=True) for t in layouts[-1]]  # which has the most pages
    if max(work.counts) == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", True, True, *buffers, backend=backend)
        plan = wrapper.plan
    else:
        buffers.insert(0, work.offsets.clone())
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", True, *buffers, backend=backend)
        plan = partial(wrapper.plan, offsets, causal=True)
    return lambda q, *kv: wrapper.run(q, kv), lambda number: plan(*layouts[number], *sizes, PAGE_SIZE, **dtypes)


def flashinfer(work: Workload) -> Runner:
    """Its plan runs at every step."""
    caches, first_pages = _pages(work)
    has_fa3 = torch.cuda.get_device_capability() == (9, 0) and max(work.counts) > 1
    backends = ["fa2", "fa3"] if has_fa3 else ["fa2"]
    forms = {backend: _flashinfer_form(work, first_pages, backend) for backend in backends}

    def planned(backend: str) -> Attend:
        attend, plan = forms[backend]
        plan(0)
        return attend

    trials = {backend: partial(planned, backend) for backend in forms}
    best = _fastest(work, trials, range(sum(work.counts)), caches)
    attend, plan = forms[best]
    first_slots = [page * PAGE_SIZE for page in first_pages]
    return _runner(work, caches, first_slots, lambda positions: attend, plan)._replace(form=best)


CONTENDERS = {"attn_ops": ours, "sdpa": sdpa, "flashinfer": flashinfer}
