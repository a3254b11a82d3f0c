"""A `Training` is a prefill `Call` with dropout, gradients for its results, and a judge of the inputs' gradients."""

from functools import cached_property

import torch

import attn_ops
from support import oracle
from support.cases import Call, poisoned_allocations

ULPS = 4
SEED = -0x1234_5678_9ABC_DEF0  # both halves matter, and so does the sign


class Training(Call):
    """Every row that sees no key holds NaN, in q and in the gradient of out."""

    def __init__(self, case, device, dropout_p=0.0, through_lse=True, oracle_device=None, to_mask=True):
        super().__init__(case, device, oracle_device)
        self.dropout_p, self.through_lse = dropout_p, through_lse
        self.grad_out = self._normal(self.tokens, case.heads, case.head_sizes[1]).to(case.dtype)
        self.grad_lse = self._normal(self.tokens, case.heads) * through_lse
        self.blind = torch.ones(self.tokens, dtype=torch.bool)
        self.largest_bias = 0
        for b in range(self.batch):
            seen = oracle.visible(case.q_lens[b], case.k_lens[b], **self._mask(b))
            if case.attn_mask and seen.numel():
                self.largest_bias = max(self.largest_bias, _largest(self.largest_biases(b, seen).nan_to_num(0, 0)))
                seen = seen & self.bias(b).isfinite().any(0)
            self.blind[self.rows(b)] = ~seen.any(-1)
        self.q[self.blind] = self.grad_out[self.blind] = torch.nan
        if not case.sinks:
            self.grad_lse[self.blind] = torch.nan
        self.arguments |= self._query_arguments()
        if dropout_p:
            self.arguments |= {"dropout_p": dropout_p, "dropout_seed": torch.tensor([SEED]).to(device)}
        to_mask &= case.attn_mask is not None and case.mask_dtype != torch.bool
        self.names = ("q", "k", "v", *["sinks"] * bool(case.sinks), *["attn_mask"] * to_mask)
        self.given = [t.unflatten(0, self.leading_shape).to(device) for t in (self.grad_out, self.grad_lse)]

    def _mask(self, b):
        case = self.case
        bounds = {name: each[b] for name, each in (("start", case.seq_starts), ("end", case.seq_ends)) if each}
        plain = {name: getattr(case, name) for name in ("causal", "window_left", "window_right")}
        ranges = None if self.ranges is None else self.ranges[self.rows(b)]
        return plain | bounds | {"q_position": self.position(b), "ranges": ranges}

    def differentiate(self, backend, function=attn_ops.prefill_with_lse, **changes):
        """out, then the gradient of each of `names`."""
        leaves = {name: self.arguments[name].detach().requires_grad_() for name in self.names}
        results = function(**(self.arguments | leaves | changes), backend=backend)
        used = 1 + self.through_lse
        return results[0].detach(), *torch.autograd.grad(results[:used], list(leaves.values()), self.given[:used])

    def _dropout(self, b):
        shape = (b + 1, self.case.heads, self.case.q_lens[b], self.case.k_lens[b])
        return attn_ops.dropout_mask(torch.tensor([SEED]), self.dropout_p, shape)[b].double() / (1 - self.dropout_p)

    def _by_oracle(self, dtype):
        """As `differentiate`, in float64, with all tokens in one dimension and all keys in another."""
        case = self.case
        q, k, v = (t.nan_to_num(0).to(self.oracle_device, dtype).requires_grad_() for t in (self.q, self.k, self.v))
        sinks = self.sinks.to(q.device, torch.float64, copy=True).requires_grad_() if case.sinks else None
        mask = self.arguments["attn_mask"].to("cpu", copy=True).contiguous() if case.attn_mask else None
        if "attn_mask" in self.names:
            mask = mask.double().requires_grad_()
        grad_out, grad_lse = (t.nan_to_num(0).to(q.device, torch.float64) for t in (self.grad_out, self.grad_lse))
        out = torch.zeros_like(grad_out)
        lse = torch.zeros_like(grad_lse) + (sinks if case.sinks else 0)
        for b in range(self.batch):
            rows, keys = self.rows(b), self.keys(b)
            if not self.blind[rows].all():
                options = {"scale": case.scale, "softcap": case.softcap, "sinks": sinks, **self._mask(b)}
                options["slopes"] = self.slopes[b] if case.alibi == "batch" else self.slopes
                options["dropout"] = self._dropout(b) if self.dropout_p else None
                options["bias"] = self.bias(b, mask)
                out[rows], lse[rows] = oracle.attend(q[rows], k[keys], v[keys], dtype=dtype, **options)
        leaves = [{"q": q, "k": k, "v": v, "sinks": sinks, "attn_mask": mask}[name] for name in self.names]
        loss = (out * grad_out).sum() + (lse.nan_to_num(0, 0, 0) * grad_lse).sum() + 0 * q.sum()
        return [t.detach().double().cpu() for t in (out, *torch.autograd.grad(loss, leaves, materialize_grads=True))]

    @cached_property
    def judged(self):
        """For out and each gradient: the truth, and three times plain PyTorch's worst error plus a floor."""
        case = self.case
        truth, plain = self._by_oracle(torch.float64), self._by_oracle(case.dtype)
        q, k, v, grad_out = (_largest(t.double().norm(dim=-1)) for t in (self.q, self.k, self.v, self.grad_out))
        scale = case.head_sizes[0] ** -0.5 if case.scale is None else abs(case.scale)
        # Weights come from scores and an lse that are kept in float32 or wider.
        farthest = max((abs(self.position(b)) + case.q_lens[b] + case.k_lens[b] for b in range(self.batch)), default=0)
        units = (
            scale * q * k + case.softcap + self.largest_bias + (_largest(self.slopes) * farthest if case.alibi else 0)
        )
        ulp = torch.finfo(case.dtype).eps + torch.finfo(torch.promote_types(case.dtype, torch.float32)).eps * units
        # A score's gradient is a difference of two products with grad_out. It may cancel, and their rounding does not.
        product = grad_out * v / case.head_sizes[1] ** 0.5 / (1 - self.dropout_p)
        term = product * scale / case.head_sizes[0] ** 0.5
        sizes = {"out": 0, "q": term * k, "k": term * q, "v": 0, "sinks": product, "attn_mask": product}
        ulps = dict.fromkeys(sizes, ulp)
        ulps |= {name: ulp + torch.finfo(self.arguments[name].dtype).eps for name in self.names[3:]}
        return [
            (true, 3 * _largest(rough - true) + ULPS * ulps[name] * max(_largest(true), sizes[name]))
            for name, true, rough in zip(("out", *self.names), truth, plain, strict=True)
        ]

    def assert_gradients_right(self, results):
        __tracebackhide__ = True
        live = self.slots >= 0
        for name, got, (true, allowed) in zip(("out", *self.names), results, self.judged, strict=True):
            note = f"{name}, with dropout_p={self.dropout_p} and through_lse={self.through_lse}: {self.case}"
            if name != "out":
                assert (got.shape, got.dtype) == (self.arguments[name].shape, self.arguments[name].dtype), note
            got = got.cpu().double()
            if name in ("k", "v"):
                got, true = got.flatten(0, -3), true[live]
                assert not got.index_fill(0, self.slots[live], 0).any(), f"dead keys need zeros in {note}"
                got = got[self.slots[live]]
            elif name in ("out", "q"):
                got = got.flatten(0, -3)
                assert not got[self.blind].any(), f"rows that see no key need zeros in {note}"
            assert got.isfinite().all(), f"NaN or infinity in {note}"
            error = _largest(got - true)
            assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}, in {note}"

    def check(self, backend):
        __tracebackhide__ = True
        with poisoned_allocations():
            results = self.differentiate(backend)
        self.assert_gradients_right(results)


def _largest(t):
    return t.nan_to_num(0).abs().max().item() if t.numel() else 0.0
