"""Which attention kernel takes a call. With the kernels' own plans it is a pure function, which needs no GPU."""

from types import ModuleType

from attn_ops._backends.cuda.kernel import Plan
from attn_ops._backends.cuda.kernels import decode, mla, prefill
from attn_ops._backends.gpu import Gpu
from attn_ops._backends.support import unsupported
from attn_ops._problem import Problem


def why_not(kernel: ModuleType, p: Problem, gpu: Gpu) -> str | None:
    return unsupported(p, kernel.FEATURES) or kernel.decline(p, gpu)


def kernels_for(p: Problem) -> tuple[ModuleType, ...]:
    """The better one first. With `batch_invariant` the choice must not depend on the batch."""
    if (p.dim, p.v_dim) == mla.HEAD_SIZES:
        return (mla,)
    few_rows = not p.packed and p.max_q_len * p.group <= decode.most_rows(p)
    return (decode, prefill) if few_rows and not p.batch_invariant else (prefill, decode)


def make_plan(p: Problem, gpu: Gpu) -> Plan:
    return next(kernel for kernel in kernels_for(p) if not why_not(kernel, p, gpu)).plan(p, gpu)
