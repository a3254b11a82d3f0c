"""compat.vllm_flash_attn, called as vLLM's attention backend calls it."""

import pytest
import torch
from support.compat import (
    DIM,
    KV_HEADS,
    Maker,
    assert_near,
    assert_near_in_bfloat16,
    attend_each,
    eager,
    paged_rows,
    traced,
)

from attn_ops.compat import vllm_flash_attn
from attn_ops.compat.vllm_flash_attn import flash_attn_varlen_func

Q_LENS, K_LENS = [1, 5, 0, 2], [30, 5, 7, 0]


def cached(m, ks, vs):
    """The caches, and the arguments that say what is in them."""
    table, pages = m.table(K_LENS, 16)
    caches = [paged_rows(rows, table, pages, 16).to(m.device).view(rows[0].dtype) for rows in (ks, vs)]
    lengths = dict(max_seqlen_q=5, cu_seqlens_q=m.offsets(Q_LENS), max_seqlen_k=30, seqused_k=m.ints(K_LENS))
    return caches, lengths | {"block_table": m.ints(table)}


def check_step(run, device, **hints):
    m = Maker(device)
    q, ks, vs = m.normal(8, 4, DIM), *(t.split(K_LENS) for t in m.normal(2, 42, KV_HEADS, DIM))
    slopes, sinks, buffer = m.slopes(4), m.normal(4), m.nans(10, 4, DIM)
    caches, options = cached(m, ks, vs)
    options |= dict(softmax_scale=0.2, causal=True, window_size=[9, 0], softcap=3.0, alibi_slopes=slopes, s_aux=sinks)
    options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.ones((), device=device).expand(4, KV_HEADS))
    out = run(flash_attn_varlen_func)(q, *caches, out=buffer[:8], **options, **hints)
    rules = dict(scale=0.2, window_left=9, softcap=3.0, sinks=sinks.cpu())
    assert_near(buffer[:8], attend_each(q.split(Q_LENS), ks, vs, slopes, **rules)[0])
    assert out.data_ptr() == buffer.data_ptr() and buffer[8:].isnan().all()


@pytest.mark.parametrize("num_splits", [0, 1, 32])
def test_a_step_of_decodes_and_chunks_goes_into_out(device, num_splits):
    plan = vllm_flash_attn.get_scheduler_metadata(4, 5, 30, 4, KV_HEADS, DIM, Maker(device).ints(K_LENS), page_size=16)
    check_step(eager, device, num_splits=num_splits, scheduler_metadata=plan, fa_version=3)


@traced
def test_traced(run, device):
    check_step(run, device)


@pytest.mark.parametrize("with_cache", [False, True])
@pytest.mark.parametrize(("fa_version", "empty"), [(2, torch.inf), (3, -torch.inf)])
def test_each_versions_lse(device, with_cache, fa_version, empty):
    m = Maker(device)
    q, (k, v), buffer = m.normal(8, 4, DIM), m.normal(2, 42, KV_HEADS, DIM), m.nans(8, 4, DIM)
    wanted, wanted_lse = attend_each(q.split(Q_LENS), k.split(K_LENS), v.split(K_LENS), causal=False)
    caches, options = cached(m, k.split(K_LENS), v.split(K_LENS))
    if not with_cache:
        caches, options = (k, v), options | dict(seqused_k=None, block_table=None, cu_seqlens_k=m.offsets(K_LENS))
    out, lse = flash_attn_varlen_func(q, *caches, out=buffer, return_softmax_lse=True, fa_version=fa_version, **options)
    assert out is buffer
    assert_near(out, wanted)
    assert_near(lse, wanted_lse.T.nan_to_num(neginf=empty))


@pytest.mark.parametrize("fp8_queries", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_an_fp8_cache_with_descales(device, fp8_queries, shared):
    m = Maker(device)
    (q, q_descale, true_q), (k, k_descale, true_k), (v, v_descale, true_v) = (
        m.fp8(4, 30, heads, shared) for heads in (4, KV_HEADS, KV_HEADS)
    )
    if not fp8_queries:
        q, q_descale, true_q = q.bfloat16(), None, q.float()

    def cut(t, lengths):
        return [rows[:length] for rows, length in zip(t, lengths, strict=True)]

    caches, options = cached(m, cut(k, K_LENS), cut(v, K_LENS))
    options |= dict(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, causal=True, fa_version=3)
    out = m.nans(8, 4, DIM).bfloat16()
    flash_attn_varlen_func(torch.cat(cut(q.float(), Q_LENS)).to(q.dtype), *caches, out=out, **options)
    assert_near_in_bfloat16(out, attend_each(cut(true_q, Q_LENS), cut(true_k, K_LENS), cut(true_v, K_LENS))[0])


def test_the_default_scale_leaves_out_q_v(device):
    m = Maker(device)
    whole_q, buffer = m.normal(1, 2, 4, 192), m.normal(1, 16, 1, 192)
    (q_v, q), (v, k) = whole_q[0].split([128, 64], -1), buffer.split([128, 64], -1)
    out = flash_attn_varlen_func(q, k, v, 2, m.offsets([2]), 16, seqused_k=m.ints([16]), q_v=q_v, causal=True)
    assert_near(out, attend_each(whole_q, buffer, v, scale=64**-0.5)[0])


UNSUPPORTED = dict(dropout_p=0.1, return_attn_probs=True, cp_world_size=2, cp_rank=1, fa_version=4, mask_mod=max)
UNSUPPORTED |= dict.fromkeys(["output_scale", "cp_tot_seqused_k", "dynamic_causal", "gather_kv_indices"], torch.ones(1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(({name: value}, NotImplementedError, name) for name, value in UNSUPPORTED.items()),
        ({"seqused_k": None}, ValueError, "exactly one of cu_seqlens_k and seqused_k"),
        ({"seqused_k": None, "cu_seqlens_k": torch.zeros(5)}, ValueError, "needs seqused_k"),
        ({"out": torch.empty(1, 4, DIM)}, ValueError, "out has shape"),
        ({"out": torch.empty(8, 4, DIM, dtype=torch.float64)}, TypeError, "out has dtype"),
    ],
)
def test_what_cannot_be_honoured_raises(change, error, message):
    m = Maker("cpu")
    caches, options = cached(m, *(t.split(K_LENS) for t in m.normal(2, 42, KV_HEADS, DIM)))
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(m.normal(8, 4, DIM), *caches, **options | change)


def test_versions():
    assert [v for v in range(6) if vllm_flash_attn.is_fa_version_supported(v)] == [2, 3]
    assert [v for v in range(6) if vllm_flash_attn.fa_version_unsupported_reason(v) is None] == [2, 3]
