"""The combine kernel, which ends split-KV, and the layout of the scratch that it reads."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.structs import struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import ceil_div
from attn_ops._problem import Problem

JOB_BYTES = 64
MOST_SCRATCH_BYTES = 60 << 20

CombineSchedule = struct("CombineSchedule", (ctypes.c_float, "unshift"), (ctypes.c_int32, "in_order"))


@dataclass(frozen=True, kw_only=True)
class CombineConfig(KernelConfig):
    name = "combine"

    element: torch.dtype
    v_dim: int
    threads: int = 256
    quads: int = 1  # runs of 4 columns that a thread takes at once
    lane_bits: int = 5  # log 2 of the most lanes that share them


def stored_columns(v_dim: int) -> int:
    """Kernels write whole chunks of 16 bytes, so at other head sizes the output's rows are padded."""
    return 8 * ceil_div(v_dim, 8)


def partial_row_bytes(v_dim: int) -> int:
    return 4 * stored_columns(v_dim) + 32


class Scratch(NamedTuple):
    """The jobs, and then room for each one's partial results."""

    jobs: int
    partials: int  # for each job
    partial_rows: int  # in each of those
    row_bytes: int

    @property
    def first_row(self) -> int:
        return ceil_div(self.jobs * JOB_BYTES, self.row_bytes)

    @property
    def size(self) -> int:
        """In bytes."""
        return (self.first_row + self.jobs * self.partials * self.partial_rows) * self.row_bytes


def invariant_rows(tile_rows: int, ctas: int, row_bytes: int, most_bytes: int = MOST_SCRATCH_BYTES) -> int:
    """The most that a tile's later splits can have between them."""
    return most_bytes // (ctas * row_bytes) - tile_rows


def cta_scratch(config: Any, ctas: int, tile_rows: int, rows: int, row_bytes: int) -> Scratch:
    """For a kernel with a job for each CTA, in whose tiles at most `rows` are used.

    A range leaves a partial result at either end. With `invariant`, it leaves all its splits of one tile.
    """
    if not config.invariant:
        return Scratch(ctas, 2, rows, row_bytes)
    return Scratch(ctas, 1, tile_rows + min(config.invariant_rows, (config.invariant_splits - 1) * rows), row_bytes)


def launch(p: Problem, jobs: int, weight_shift: int, tall: bool = False, ctas_each: int = 1) -> KernelLaunch:
    """`tall` tiles have too many rows to read with few threads, a few bytes at a time."""
    config = CombineConfig(element=p.q.dtype, v_dim=stored_columns(p.v_dim))
    config = overridden("combine", replace(config, threads=512, quads=2, lane_bits=2) if tall else config)
    schedule = CombineSchedule(2.0**-weight_shift, tall and p.batch_invariant)
    return KernelLaunch(config, (jobs, ctas_each), config.threads, tail=bytes(schedule))
