"""With `batch_invariant=True`, a request's bits do not depend on what it is run with."""

from itertools import accumulate

import pytest
import torch
from support import oracle
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, capture, interpreted
from support.cases import Call, Case

import attn_ops

MODEL = {"group": 4, "batch_invariant": True} | ({"kv_heads": 2, "head_sizes": (128, 128)} if HAS_GPU else {})
REQUEST, LONG, SHORT, EMPTY, CHUNK = range(5)
Q_LENS = {"decode": 1, "draft": 4, "prefill": 300 if HAS_GPU else 20}


class Server:
    """Five sequences in one cache, from which batches are put together."""

    def __init__(self, q_len, backend, device):
        q_lens = (q_len, q_len, q_len, q_len, 200 if HAS_GPU else 40)
        k_lens = (257, 600, 20, 0, 50) if interpreted(backend) else (4097, 32768, 333, 0, 900)
        self.call, self.backend = Call(Case("paged", q_lens, k_lens, **MODEL), device), backend

    def batch(self, members, *, packed=False, width=None):
        """A function that runs these sequences, and gives the request's out and lse."""
        call, place = self.call, members.index(REQUEST)
        queries = [call.q[call.rows(b)] for b in members]
        lengths = [call.case.k_lens[b] for b in members]
        table = call.arguments["block_table"][members]
        table = torch.nn.functional.pad(table, (0, (width or -(-max(lengths) // 16)) - table.shape[1]), value=-1)
        offsets = list(accumulate(map(len, queries), initial=0))
        changes = {
            "q": (torch.cat(queries) if packed else torch.stack(queries)).to(call.device),
            "cu_seqlens_q": call.vector(offsets) if packed else None,
            "block_table": table.contiguous(),
            "seq_lens": call.vector(lengths),
        }
        rows = slice(offsets[place], offsets[place + 1]) if packed else place
        return lambda: tuple(t[rows] for t in call.launch(self.backend, **changes))


def assert_invariant(q_len, backend, device):
    server = Server(q_len, backend, device)
    alone = server.batch([REQUEST])()
    q, k, v = server.call.q[:q_len], server.call.k[server.call.keys(REQUEST)], server.call.v[server.call.keys(REQUEST)]
    truth = oracle.attend(q.to(device), k.to(device), v.to(device))
    torch.testing.assert_close(alone, truth, rtol=0, atol=1e-3, check_dtype=False)

    before, after = (2, 1) if interpreted(backend) else (36, 26)
    batches = {
        "as row 37 of 64": server.batch([SHORT] * before + [EMPTY, REQUEST] + [SHORT] * after),
        "beside a long request": server.batch([LONG, REQUEST]),
        "in a mixed batch": server.batch([CHUNK, EMPTY, REQUEST, SHORT], packed=True),
        "with a wider table": server.batch([REQUEST], width=8192),
    }
    if HAS_GPU and backend != "torch":
        batches["in a graph"] = capture(server.batch([SHORT, REQUEST]))
    for name, run in batches.items():
        assert_same_bits(run(), alone, name)


@pytest.mark.parametrize("request_size", Q_LENS)
def test_a_paged_request_keeps_its_bits(backend, device, request_size):
    assert_invariant(Q_LENS[request_size], backend, device)


@pytest.mark.gpu
@pytest.mark.parametrize("request_size", Q_LENS)
def test_auto_picks_its_backend_without_looking_at_the_batch(device, request_size):
    assert_invariant(Q_LENS[request_size], "auto", device)


def test_a_prompt_keeps_its_bits_dense_or_packed(backend, device):
    lengths = (700, 3, 2300, 40) if HAS_GPU else (30, 3, 70, 9)
    call = Call(Case("prefill", lengths, lengths, **MODEL), device)
    together = call.run(backend)
    for b in (1, 2):
        rows = call.rows(b)
        q, k, v = (call.arguments[name][None, rows] for name in "qkv")
        alone = attn_ops.prefill_with_lse(q, k, v, batch_invariant=True, backend=backend)
        assert_same_bits([t[0] for t in alone], [t[rows] for t in together], f"{lengths[b]} tokens")


@pytest.mark.gpu
def test_a_batch_of_thousands_keeps_its_bits(device):
    server = Server(1, "cuda", device)
    crowd = server.batch([SHORT] * 1500 + [REQUEST, CHUNK], packed=True, width=8192)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_same_bits(crowd(), server.batch([REQUEST])(), "after 1,500 others")
    assert torch.cuda.max_memory_allocated() - before < 72 << 20  # with the results

    server = Server(300, "cuda", device)
    decodes = server.call.q[:1].expand(200, -1, -1)
    q = torch.cat([decodes, server.call.q[:300]]).to(device)
    table = torch.nn.functional.pad(server.call.arguments["block_table"][[REQUEST] * 201], (0, 4096))
    lengths, offsets = server.call.vector([4097] * 201), server.call.vector([*range(201), 500])
    results = server.call.run("cuda", q=q, block_table=table, seq_lens=lengths, cu_seqlens_q=offsets)
    assert_same_bits([t[200:] for t in results], server.batch([REQUEST])(), "a chunk after many decodes")
