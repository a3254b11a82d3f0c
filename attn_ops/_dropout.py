"""Which weights dropout keeps: a hash of (seed, sequence, head, query, key), so no mask is ever stored.

A row and a column are each hashed on their own, and one short round mixes them. That costs a kernel the same whether
it walks along keys or along queries. triton/dropout.py has the same arithmetic; here 32-bit words are held in int64.
"""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
# From Christopher Wellons' hash-prospector (public domain). Both are below 2**31, so no product overflows int64.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
ROW_SALT, COLUMN_SALT = 0x243F6A88, 0x13198A2E


def draw_seed(like: Tensor) -> Tensor:
    """From PyTorch's generator for the tensor's device."""
    return like.new_empty(1, dtype=torch.int64).random_()


def threshold(dropout_p: float) -> int:
    """A weight is kept if its hash is at least this."""
    return min(round(dropout_p * 2**32), WORD)


def _scramble(word: Tensor) -> Tensor:
    word = word * FIRST_MULTIPLIER & WORD
    return (word ^ word >> 15) * SECOND_MULTIPLIER & WORD


def _absorb(state: Tensor | int, *words: Tensor) -> Tensor:
    for word in words:
        word = word ^ state
        word = _scramble(word ^ word >> 16)
        word = word ^ word >> 15
        # Inductor stores what `as_strided` views. Else it would inline each word 8 times into the next.
        state = word = word.as_strided(word.shape, word.stride())
    return word


def kept(seed: Tensor, dropout_p: float, sequences: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """The four int64 indices broadcast against each other. Queries and keys count from 0 in each sequence."""
    low, high = seed.reshape(()) & WORD, seed.reshape(()) >> 32 & WORD
    rows = _absorb(ROW_SALT, low, high, sequences, heads, queries)
    columns = _absorb(COLUMN_SALT, high, low, sequences, keys)
    return _scramble(rows ^ columns) >= threshold(dropout_p)
