"""The prefill and MLA kernels' stream-K without a GPU: their own C++, compiled for the CPU, with the host's plan."""

import ctypes
import subprocess
from functools import cache
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.kernels import combine, mla, prefill
from attn_ops._backends.cuda.problem import describe_layout, tensor_packer
from support.plans import GPUS, mla_call, paged_call

STAND_INS = Path(__file__).parents[1] / "kernels" / "on_cpu"
REPORT = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_int))


class Split(NamedTuple):
    cta: int
    tile: tuple[int, ...]  # sequence, first token, first head, tokens, heads
    blocks: int
    keys: list[range]  # none of them empty
    partial_row: int
    earlier_row: int

    @property
    def rows(self):
        return self.tile[3] * self.tile[4]


class Job(NamedTuple):
    tile: tuple[int, ...]
    partial_rows: list[int]  # where each split starts
    part: int
    parts: int


@cache
def _walk(config):
    source = config.source().replace("prefill/prefill.cu", "walk.cuh").replace("mla/mla.cu", "mla_walk.cuh")
    with TemporaryDirectory() as folder:
        library = Path(folder, "walk.so")
        flags = ["-std=c++20", "-O1", "-ftrapv", "-shared", "-fPIC", f"-I{STAND_INS}", f"-I{compiler.SOURCES}"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", library], input=source, text=True, check=True)
        return ctypes.CDLL(str(library)).walk


class Schedule:
    """Of a packed `paged` call. `wide` takes the wider gangs, where the device has a choice."""

    def __init__(self, q_lens, k_lens, margins=(0, 0), gpu="H100", wide=False, latent=False, **arguments):
        self.offsets = list(accumulate(q_lens, initial=margins[0]))
        self.tokens = self.offsets[-1] + margins[1]
        p = (mla_call if latent else paged_call)((self.tokens,), len(q_lens), max(*k_lens, 1), **arguments)
        p = p.replace(cu_seqlens_q=torch.tensor(self.offsets), seq_lens=torch.tensor(k_lens))
        launches, scratch_bytes = (mla if latent else prefill).plan(p, GPUS[gpu])
        launch = next(each for each in launches if each.kernel in ("attn_ops_mla", "attn_ops_prefill"))
        self.combines = launch is not launches[-1]
        self.config, self.ctas, self.splits = launch.config, launch.grid[0], []
        row_bytes = mla.partial_row_bytes(p) if latent else combine.partial_row_bytes(p.v_dim)
        self.scratch_rows = range(-(-self.ctas * combine.JOB_BYTES // row_bytes), scratch_bytes // row_bytes)

        def report(cta, f):
            keys = [range(f[6], f[7])]
            if latent and f[10] > mla.BLOCK_KEYS:  # a fixed part takes every n-th block
                keys = [range(key, min(key + mla.BLOCK_KEYS, f[7])) for key in range(f[6], f[7], f[10])]
            self.splits.append(Split(cta, tuple(f[:5]), f[5], [*filter(None, keys)], f[8], f[9]))

        jobs = torch.full((self.ctas, combine.JOB_BYTES // 4), -1, dtype=torch.int32)
        problem = tensor_packer(p)(p, 0, 0, jobs.data_ptr()) + bytes(describe_layout(p))
        choice = wide and not latent and prefill.PrefillSchedule.from_buffer_copy(launch.tail).gang_choices > 1
        _walk(self.config)(problem, launch.tail, choice, self.ctas, REPORT(report))
        self.jobs = [
            Job(tuple(tile), [first, *range(second, second + (splits - 1) * stride, stride)], part, parts)
            for *tile, _, _, _, splits, first, second, stride, part, parts, _, _ in jobs.tolist()
            if splits
        ]

    def busiest_over_mean(self):
        """A block takes 1, or 3/4 if one warpgroup has all the rows, and so does opening a split."""
        times = [0.0] * self.ctas
        for split in self.splits:
            times[split.cta] += 0.75 + split.blocks * (0.75 if split.rows <= 64 else 1)
        return max(times) * len(times) / sum(times)
