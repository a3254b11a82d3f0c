"""A `Case` describes an attention call in plain values. A `Call` makes its tensors, runs it and judges the result.

To repeat a failure, paste the case from its message: `Call(Case(...), device).check(backend)`.
"""

from bisect import bisect_right
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, groupby

import torch

import attn_ops
from support import oracle
from support.accuracy import Expected, faults, spans
from support.layouts import lay_out, poison


@dataclass(frozen=True, repr=False)
class Case:
    op: str
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]
    q_form: str = "packed"  # or "dense", [B, Sq, H, D]; or "single", [B, H, D]
    margins: tuple[int, int] = (0, 0)  # packed rows before the first sequence and after the last
    group: int = 1
    kv_heads: int = 1
    head_sizes: tuple[int, int] = (64, 64)
    dtype: torch.dtype = torch.float16
    # The cache
    page_size: int = 16  # for `decode`, the capacity is a multiple of this
    spare_pages: int = 0  # room in each sequence beyond the longest one's keys
    fp8: torch.dtype | None = None
    as_uint8: bool = False
    latent: bool = False  # the values are a view of the keys' first elements
    k_scale: str | None = None  # "one", or one for "each" KV head
    v_scale: str | None = None
    # Strides
    q_layout: str = "contiguous"
    k_layout: str = "contiguous"
    v_layout: str = "contiguous"
    x: int | None = None  # for x-packed keys; 16 bytes by default
    vector_layout: str = "contiguous"  # of index tensors and tensor options
    index_dtype: torch.dtype = torch.int32
    # Options
    scale: float | None = None
    causal: bool = True
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    alibi: str | None = None  # slopes for the "heads", or for the whole "batch"
    sinks: torch.dtype | None = None
    seq_starts: tuple[int, ...] | None = None
    seq_ends: tuple[int, ...] | None = None
    q_positions: tuple[int, ...] | None = None
    draft: int | None = None  # N
    key_ranges: str | None = None  # "documents", "random", or "wild" with the dtype's extremes among them
    attn_mask: str | None = None  # "random", right "padding", or "blocks" that are hidden, seen or mixed
    mask_dtype: torch.dtype = torch.bool
    mask_dims: str = "bhqk"  # those of [B, H, Sq, Sk] along which it varies
    mask_form: str = "ones"  # the others have size 1; or the leading ones are "dropped"; or all are "expanded"
    mask_layout: str = "contiguous"
    mask_lowest: bool = False  # an additive mask has finfo.min in place of -inf
    batch_invariant: bool = False
    # Values
    scores: str = "normal"  # or "rising" or "falling" along the keys, or with "outliers"
    seed: int = 0
    page_seed: int = 0

    def __repr__(self):
        given = ((f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default)
        return "Case(" + ", ".join(f"{name}={value!r}".replace(", ", ",") for name, value in given) + ")"

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))

    @property
    def heads(self):
        return self.group * self.kv_heads


# DeepSeek's latent attention.
MLA = Case("paged", (), (), group=16, head_sizes=(576, 512), dtype=torch.bfloat16, page_size=64, latent=True)


@contextmanager
def poisoned_allocations():
    """Inside, `torch.empty` gives NaN or the largest integer: outputs and scratch start as dirty as they can be."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


class Call:
    """The tensors are made on the CPU and copied over. Every key that the contract lets hold anything holds NaN."""

    def __init__(self, case, device, oracle_device=None):
        self.case, self.device, self.oracle_device = case, device, oracle_device or device
        self.batch = len(case.q_lens)
        self.random = torch.Generator().manual_seed(case.seed)
        before, after = case.margins if case.q_form == "packed" else (0, 0)
        self.q_offsets = list(accumulate(case.q_lens, initial=before))
        self.k_offsets = list(accumulate(case.k_lens, initial=0))
        self.tokens = self.q_offsets[-1] + after
        self.leading_shape = {
            "packed": (self.tokens,),
            "dense": (self.batch, max(case.q_lens, default=1)),
            "single": (self.batch,),
        }[case.q_form]
        self._make_options()
        self._make_values()
        self.arguments = self._query_arguments() | self._key_arguments() | self._option_arguments()

    # Values, with tokens and keys each in one dimension

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def _uniform(self, *shape):
        return torch.rand(shape, generator=self.random)

    def _make_options(self):
        case = self.case
        self.slopes = self.sinks = self.draft = self.ranges = self.mask = None
        if case.alibi:
            self.slopes = 2 ** (-1 - 8 * self._uniform(*[self.batch] * (case.alibi == "batch"), case.heads))
        if case.sinks:
            self.sinks = (1 + 2 * self._normal(case.heads)).to(case.sinks)
        if case.draft is not None:
            self.draft = self._uniform(self.tokens, case.draft) < 0.6
        if case.key_ranges:
            self.ranges = torch.full((self.tokens, 2), poison(case.index_dtype), dtype=case.index_dtype)
            for b in range(self.batch):
                self.ranges[self.rows(b)] = self._draw_ranges(case.q_lens[b], case.k_lens[b])
        if case.attn_mask:
            self.score_shape = (self.batch, case.heads, self.leading_shape[1], max(case.k_lens, default=0))
            self.mask = self._draw_mask()
        self.k_scale, self.v_scale = (
            kind and 0.1 + self._uniform(case.kv_heads if kind == "each" else 1)
            for kind in (case.k_scale, case.v_scale)
        )

    def _draw_ranges(self, queries, keys):
        case = self.case
        if case.key_ranges == "documents":  # each row sees the one that its position falls in
            cuts = torch.randint(keys + 1, (3,), generator=self.random)
            edges = torch.cat([cuts, torch.tensor([0, keys])]).sort().values
            document = torch.bucketize(oracle.positions(queries, keys), edges[1:-1], right=True)
            return torch.stack([edges[document], edges[document + 1]], -1)
        ranges = torch.randint(-2, keys + 3, (queries, 2), generator=self.random).sort().values
        if case.key_ranges == "wild":
            limits = torch.iinfo(case.index_dtype)
            extremes = torch.tensor([limits.min, limits.max, limits.min // 2 + 1, limits.max // 2 + 2, 0, keys // 2])
            picks = extremes[torch.randint(len(extremes), ranges.shape, generator=self.random)]
            ranges = torch.where(self._uniform(queries, 2) < 0.5, picks, ranges)
        return ranges

    def _draw_mask(self):
        """4-D, with size 1 where it is broadcast."""
        case = self.case
        shape = [size if dim in case.mask_dims else 1 for dim, size in zip("bhqk", self.score_shape, strict=True)]
        rows, keys = torch.arange(shape[2])[:, None], torch.arange(shape[3])
        seen, bias = self._uniform(*shape) < 0.7, 2 * self._normal(*shape)
        if case.attn_mask == "padding":
            seen = (keys < (shape[3] + 1) * self._uniform(*shape[:2], 1, 1) - 0.5).expand(shape)
            bias.zero_()
        elif case.attn_mask == "blocks":  # large enough to hold whole tiles, and aligned with none
            side = 300 if max(shape[2:]) > 600 else 150
            kinds = torch.randint(4, (*shape[:2], shape[2] // side + 1, shape[3] // side + 1), generator=self.random)
            kinds = kinds[:, :, rows // side, keys // side]
            seen, bias = (kinds == 0) | ((kinds == 1) & seen), bias * (kinds == 1)
        if shape[2] > 1:
            seen = seen & (self._uniform(*shape[:3], 1) > 0.05 * (rows < 40))  # some early rows see nothing
        if case.mask_dtype == torch.bool:
            return seen
        hidden = torch.finfo(case.mask_dtype).min if case.mask_lowest else -torch.inf
        return bias.to(case.mask_dtype).masked_fill(~seen, hidden)

    def bias(self, b, mask=None):
        """What the mask adds to a sequence's scores: float64 [H, Sq, Sk], within the range of the call's scores."""
        if (mask := self.mask if mask is None else mask) is None:
            return None
        mask = mask.double().log() if mask.dtype == torch.bool else mask.double()
        limit = torch.finfo(torch.promote_types(self.case.dtype, torch.float32)).max
        too_low = mask.isfinite() & (mask < -limit)
        return torch.where(too_low, mask - mask.detach() - limit, mask).expand(self.score_shape)[b]

    def largest_biases(self, b, seen):
        """[Sq, H]: the magnitude at which the mask has each row's scores rounded; inf if the row sees no key."""
        magnitudes = self.bias(b).masked_fill(~seen, -torch.inf).amax(-1).abs().T
        return magnitudes.masked_fill((magnitudes > 1e30) & magnitudes.isfinite(), 0)  # which leaves nothing to round

    def _make_values(self):
        case, keys = self.case, self.k_offsets[-1]
        dim, v_dim = case.head_sizes
        k_lens = torch.tensor(case.k_lens, dtype=torch.int64)
        self.key_sequence = torch.arange(self.batch).repeat_interleave(k_lens)
        self.key_number = torch.arange(keys) - torch.tensor(self.k_offsets)[self.key_sequence]

        q = self._normal(self.tokens, case.heads, dim)
        k, v = self._normal(keys, case.kv_heads, dim), self._normal(keys, case.kv_heads, v_dim)
        if case.scores == "outliers":
            q, k, v = (t * (1 + 9 * (self._uniform(*t.shape) < 0.003)) for t in (q, k, v))
        elif case.scores != "normal":  # by 24 from end to end, at the default scale
            along = self.key_number / k_lens[self.key_sequence] - 0.5
            q[..., 0] = dim**0.5
            k[..., 0] = {"rising": 24, "falling": -24}[case.scores] * along[:, None]
        q[: self.q_offsets[0]] = q[self.q_offsets[-1] :] = torch.nan
        self.q = q.to(case.dtype)
        if case.fp8:
            self.k, self.v = oracle.quantize(k, self.k_scale, case.fp8), oracle.quantize(v, self.v_scale, case.fp8)
        else:
            self.k, self.v = k.to(case.dtype), v.to(case.dtype)
        if case.latent:
            self.v = self.k[..., :v_dim]

    def rows(self, b):
        return slice(self.q_offsets[b], self.q_offsets[b + 1])

    def keys(self, b):
        return slice(self.k_offsets[b], self.k_offsets[b + 1])

    def position(self, b):
        case = self.case
        return case.q_positions[b] if case.q_positions else case.k_lens[b] - case.q_lens[b]

    def _live_range(self, b):
        case = self.case
        first = case.seq_starts[b] if case.seq_starts else 0
        if case.window_left >= 0:
            depth = 0
            if case.draft and 0 < case.q_lens[b] <= case.draft:
                depth = 0 if self.draft[self.rows(b), : case.q_lens[b]].any(-1).all() else -1
            first = max(first, self.position(b) + depth - case.window_left)
        return first, case.seq_ends[b] if case.seq_ends else case.k_lens[b]

    # Arguments

    def vector(self, values, dtype=None):
        """An index tensor from numbers, or a tensor option, laid out as the case says."""
        if values is None:
            return None
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(values, dtype=self.case.index_dtype)
        return lay_out(values.to(dtype or values.dtype), self.case.vector_layout, self.device)

    def _query_arguments(self):
        q = lay_out(self.q.unflatten(0, self.leading_shape), self.case.q_layout, self.device)
        return {"q": q} | ({"cu_seqlens_q": self.vector(self.q_offsets)} if self.case.q_form == "packed" else {})

    def _key_arguments(self):
        case, b, j = self.case, self.key_sequence, self.key_number
        first, end = torch.tensor([self._live_range(n) for n in range(self.batch)]).reshape(-1, 2).T
        live = (j >= first[b]) & (j < end[b])
        longest = max(case.k_lens, default=0)
        width = -(-longest // case.page_size) + case.spare_pages
        arguments = {} if case.op == "prefill" else {"seq_lens": self.vector(case.k_lens)}
        if case.op == "paged":
            table, pages = self._make_table(width, b[live], j[live] // case.page_size)
            arguments["block_table"] = self.vector(table, case.index_dtype)
            shape, self.slots = (pages, case.page_size), table[b, j // case.page_size] * case.page_size
            self.slots += j % case.page_size
        elif case.op == "prefill" and case.q_form == "packed":
            shared = case.q_lens == case.k_lens
            before, after = case.margins if shared else reversed(case.margins)
            if not shared:
                arguments["cu_seqlens_k"] = self.vector([before + offset for offset in self.k_offsets])
            shape, self.slots = (before + len(j) + after,), before + torch.arange(len(j))
        else:
            capacity = longest if case.op == "prefill" else width * case.page_size
            shape, self.slots = (self.batch, capacity), b * capacity + j
        self.slots[~live] = -1
        names = ("k", "v") if case.op == "prefill" else ("k_cache", "v_cache")
        k = self._store(self.k, shape, case.k_layout)
        v = k[..., : case.head_sizes[1]] if case.latent else self._store(self.v, shape, case.v_layout)
        return arguments | dict(zip(names, (k, v), strict=True))

    def _make_table(self, width, sequences, columns):
        """Live pages in a random order among a few unused ones, and garbage in every other entry."""
        random = torch.Generator().manual_seed(self.case.page_seed)
        used = torch.zeros(self.batch, width, dtype=torch.bool)
        used[sequences, columns] = True
        pages = int(used.sum()) + 2
        order = torch.randperm(pages, generator=random)
        garbage = torch.tensor([-1, 2**31 - 1, -(2**31), pages, order[-1]])
        table = garbage[torch.randint(len(garbage), used.shape, generator=random)]
        table[used] = order[:-2]
        return table, pages

    def _store(self, rows, shape, layout):
        case, live = self.case, self.slots >= 0
        rows = rows.view(torch.uint8) if case.fp8 else rows
        store = torch.full((*shape, *rows.shape[1:]), poison(rows.dtype), dtype=rows.dtype)
        store.flatten(0, -3)[self.slots[live]] = rows[live]
        if layout == "x_packed":
            x = case.x or 16 // store.itemsize
            store = store.unflatten(-1, (store.shape[-1] // x, x))
        store = lay_out(store, layout, self.device)
        return store.view(case.fp8) if case.fp8 and not case.as_uint8 else store

    def _mask_argument(self):
        case, mask = self.case, lay_out(self.mask, self.case.mask_layout, self.device)
        if case.mask_form == "dropped":
            return mask[(0,) * min(map("bhqk".index, case.mask_dims), default=4)]
        return mask.expand(self.score_shape) if case.mask_form == "expanded" else mask

    def _option_arguments(self):
        case = self.case
        plain = ("scale", "causal", "window_left", "window_right", "softcap", "batch_invariant")
        tensors = {
            "alibi_slopes": self.slopes,
            "sinks": self.sinks,
            "seq_starts": case.seq_starts,
            "seq_ends": case.seq_ends,
            "q_positions": case.q_positions,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "draft_mask": None if self.draft is None else self.draft.unflatten(0, self.leading_shape),
            "key_ranges": None if self.ranges is None else self.ranges.unflatten(0, self.leading_shape),
        }
        options = {name: getattr(case, name) for name in plain} | ({"cache_dtype": case.fp8} if case.as_uint8 else {})
        if case.attn_mask:
            options["attn_mask"] = self._mask_argument()
        return options | {name: self.vector(values) for name, values in tensors.items() if values is not None}

    # Results

    def launch(self, backend, **changes):
        """(out, lse), with any arguments changed."""
        return getattr(attn_ops, f"{self.case.op}_with_lse")(**(self.arguments | changes), backend=backend)

    def run(self, backend, **changes):
        with poisoned_allocations():
            return self.launch(backend, **changes)

    def _expect_sequence(self, b, expected):
        case, rows = self.case, self.rows(b)
        q, k, v = self.q[rows], self.k[self.keys(b)], self.v[self.keys(b)]
        mask = {
            "causal": case.causal,
            "window_left": case.window_left,
            "window_right": case.window_right,
            "start": case.seq_starts[b] if case.seq_starts else None,
            "end": case.seq_ends[b] if case.seq_ends else None,
            "q_position": self.position(b),
            "draft": None if self.draft is None else self.draft[rows],
            "ranges": None if self.ranges is None else self.ranges[rows],
        }
        seen = oracle.visible(len(q), len(k), **mask)
        sees_a_key, mask_units = seen.any(-1, keepdim=True), 0
        if case.attn_mask:
            biases = self.largest_biases(b, seen)
            sees_a_key, mask_units = biases.isfinite(), biases.nan_to_num(0, 0).amax(-1, keepdim=True)
        if case.fp8:
            k, v = oracle.dequantize(k, self.k_scale), oracle.dequantize(v, self.v_scale)
        if q.numel() * len(k) > 2**20:  # small sequences are quicker where they are
            q, k, v = (t.to(self.oracle_device) for t in (q, k, v))
        slopes = self.slopes[b] if case.alibi == "batch" else self.slopes
        options = {"scale": case.scale, "softcap": case.softcap, "slopes": slopes, "sinks": self.sinks, **mask}
        options["bias"] = self.bias(b)
        expected.out[rows], expected.lse[rows] = (t.cpu() for t in oracle.attend(q, k, v, **options))
        plain = oracle.attend(q, k, v, dtype=case.dtype, **options)
        expected.plain_out[rows], expected.plain_lse[rows] = (t.cpu() for t in plain)

        # In a row of few elements, all may be small by cancellation.
        size = expected.out[rows].abs().amax(-1) if v.shape[-1] >= 16 else v.abs().max().cpu()
        expected.out_size[rows] = size.clamp(min=2**-7) * sees_a_key
        scale = q.shape[-1] ** -0.5 if case.scale is None else abs(case.scale)
        largest_score = scale * (q.double().norm(dim=-1).max() * k.double().norm(dim=-1).max()).item()
        largest_bias = 0 if slopes is None else slopes.max().item() * (abs(self.position(b)) + len(q) + len(k))
        largest_sink = 0 if self.sinks is None else self.sinks.abs().max().item()
        # Scores and sums are kept in float32 or wider, and the rounding of a sum grows with the root of its length.
        units = largest_score + largest_bias + largest_sink + mask_units + case.softcap + len(k) ** 0.5 / 2
        ulp = torch.finfo(torch.promote_types(case.dtype, torch.float32)).eps * units
        if case.dtype.itemsize == 2:  # a GPU's own tanh is good to 11 bits, as float16's is
            ulp += 2**-13 * min(case.softcap, largest_score)
        expected.score_ulp[rows] = ulp

    @cached_property
    def expected(self):
        case = self.case
        out = torch.zeros(self.tokens, case.heads, case.head_sizes[1], dtype=torch.float64)
        lse = torch.full(out.shape[:2], -torch.inf, dtype=torch.float64)
        if case.sinks:
            lse[:] = self.sinks
        expected = Expected(
            out,
            lse,
            out.to(case.dtype, copy=True),
            lse.clone(),
            *(lse.new_zeros(self.tokens, n) for n in (case.heads, 1)),
        )
        for b in range(self.batch):
            if case.q_lens[b] and case.k_lens[b]:
                self._expect_sequence(b, expected)
        return expected

    def _name_tokens(self, tokens):
        names = []
        for b, run in groupby(tokens, lambda token: bisect_right(self.q_offsets, token) - 1):
            if 0 <= b < self.batch:
                queries = spans([token - self.q_offsets[b] for token in run])
                names.append(f"sequence {b} (Sq {self.case.q_lens[b]}, Sk {self.case.k_lens[b]}) queries {queries}")
            else:
                names.append(f"tokens {spans(list(run))}, outside every sequence")
        return "; ".join(names[:6]) + (f"; and {len(names) - 6} more sequences" if len(names) > 6 else "")

    def assert_right(self, out, lse=None, *, note="", spoiled=()):
        """The rows of the `spoiled` sequences may hold anything."""
        __tracebackhide__ = True
        case, expected = self.case, self.expected
        assert (out.shape, out.dtype) == ((*self.leading_shape, *expected.out.shape[1:]), case.dtype), case
        if lse is not None:
            assert (lse.shape, lse.dtype) == (out.shape[:-1], torch.promote_types(case.dtype, torch.float32)), case
        if spoiled:
            out, lse = out.cpu().flatten(0, -3).clone(), lse.cpu().flatten(0, -2).clone()
            for rows in map(self.rows, spoiled):
                out[rows], lse[rows] = expected.out[rows], expected.lse[rows]
        if lines := faults(out, lse, expected, self._name_tokens):
            raise AssertionError("\n".join([f"{note} {case}".strip(), *lines]))

    def check(self, backend):
        __tracebackhide__ = True
        try:
            out, lse = self.run(backend)
            assert out.is_contiguous() and out.device == self.arguments["q"].device
            out, lse = out.cpu(), lse.cpu()
        except Exception as error:
            error.add_note(repr(self.case))
            raise
        self.assert_right(out, lse)
