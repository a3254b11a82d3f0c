"""The run-time arguments that the backward kernels take beside the forward kernels' own."""

from typing import NamedTuple

from attn_ops._backends.triton.runtime import Long


class GradientAddresses(NamedTuple):
    """All contiguous. 0 stands for None. Where blocks of keys are split, k and v are the first partial, in float32."""

    out: Long
    lse: Long
    q: Long
    k: Long
    v: Long


class Layout(NamedTuple):
    """The scratch is `[H, tokens, 2]`: each row's lse in base 2, then its delta. `queries` writes it for `keys`.

    With `attn_mask` a row has two more words: its row max, which its lse then leaves out, and its row sum.
    Last, `key_ranges` adds two: the first and the end of the keys that it sees, or two zeros.
    """

    tokens: int
    partial_words: Long  # from one partial gradient of k or v to the next
