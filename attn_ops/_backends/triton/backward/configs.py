"""What is fixed when a backward kernel is built. It depends on no length and no batch size."""

from dataclasses import dataclass

import torch

from attn_ops._backends.gpu import Gpu
from attn_ops._backends.triton.configs import SLICE, Config, Tiling, before_ampere, can_slice, make_config, padded
from attn_ops._backends.triton.runtime import HOPPER
from attn_ops._backends.triton.score_mod import score_flags
from attn_ops._problem import Problem


@dataclass(frozen=True, kw_only=True)
class QueryConfig(Config):
    for_q: bool  # if not, the launch only leaves the rows' statistics


@dataclass(frozen=True, kw_only=True)
class KeyConfig(Config):
    """`tile` counts the queries of one head."""

    for_k: bool  # which gradients this launch computes
    for_v: bool


def _widest(p: Problem) -> int:
    return padded(max(p.dim, p.v_dim), 64)


def _is_plain(p: Problem) -> bool:
    """Other scores and masks need more registers."""
    return not (score_flags(p).any or p.dropout_p or p.key_ranges is not None)


def _small_tiling(p: Problem, gpu: Gpu) -> Tiling | None:
    """For both kernels, where Hopper's warpgroup products are not to be had. These fit 99 KB of shared memory."""
    if p.q.dtype == torch.float32 and gpu.capability == HOPPER:
        return None if _widest(p) <= 128 or can_slice(p, gpu) else Tiling(16, 16, 8, 1, 1)
    if p.q.dtype == torch.float32 or before_ampere(gpu):
        size = 32 if _widest(p) <= 64 else 16
        return Tiling(size, size, 8, 1, 1)
    if gpu.capability != HOPPER:
        return Tiling(64, 64, 8, 2, 1) if _widest(p) <= 128 else Tiling(32, 32, 8, 2, 1)
    return None


def _query_tiling(p: Problem, gpu: Gpu) -> Tiling:
    if _widest(p) > 64 and can_slice(p, gpu):
        return Tiling(128, 64, 8, 3, 1, SLICE)
    if p.q.dtype == torch.float32:
        return Tiling(128, 64, 8, 2, 1) if _widest(p) == 64 else Tiling(64, 64, 4, 1, 1)
    if _widest(p) == 256:
        return Tiling(128, 32, 8, 3 if p.attn_mask is None else 2, 1)
    if not _is_plain(p):
        return Tiling(64, 64, 4, 2, 2)
    return Tiling(64, 64, 4, 3, 3) if _widest(p) == 64 else Tiling(128, 64, 8, 3, 1)


def _key_tiling(p: Problem, gpu: Gpu, for_k: bool) -> Tiling:
    if _widest(p) > 64 and can_slice(p, gpu):  # v's gradient alone has one operand fewer, so whole heads fit longer
        return Tiling(64, 128, 8, 3, 1, SLICE) if for_k or _widest(p) > 128 else Tiling(64, 128, 8, 1, 1)
    if p.q.dtype == torch.float32:
        if _widest(p) == 64:
            return Tiling(64, 128, 8, 2, 1) if _is_plain(p) else Tiling(32, 64, 4, 2, 2)
        tile, stages = (64, 1) if _is_plain(p) else (32, 2)
        return Tiling(tile, 64, 4, stages, 1) if for_k else Tiling(tile, 128, 8, stages, 1)
    if _widest(p) == 256:
        return Tiling(32, 128, 8, 3, 1) if for_k else Tiling(32, 128, 8, 4, 1)
    tile = 64 if _is_plain(p) else 32
    return Tiling(tile, 64, 4, 3, 2) if _widest(p) == 64 else Tiling(tile, 128, 8, 3, 1)


def _key_passes(p: Problem, gpu: Gpu) -> list[tuple[bool, bool]]:
    """A Hopper warpgroup sums 64 keys, and has no registers for both of their gradients when heads are wide."""
    wide = _widest(p) * p.q.itemsize > 256
    return [(True, False), (False, True)] if wide and not _small_tiling(p, gpu) else [(True, True)]


def _tiled(p: Problem, gpu: Gpu, tiling: Tiling) -> Config:
    return make_config(p, gpu, tiling, padded(p.dim, 64))


def query_config(p: Problem, gpu: Gpu, for_q: bool = True) -> QueryConfig:
    return QueryConfig(**vars(_tiled(p, gpu, _small_tiling(p, gpu) or _query_tiling(p, gpu))), for_q=for_q)


def mask_config(p: Problem, gpu: Gpu) -> Config:
    """Each term has its own rows and keys, and may be skipped, so only its slices are pipelined."""
    if can_slice(p, gpu):
        return _tiled(p, gpu, Tiling(64, 64, 4, 3, 2, SLICE))
    tiling = _small_tiling(p, gpu) or Tiling(32 if p.q.dtype == torch.float32 else 64, 64, 4, 1, 1)
    return _tiled(p, gpu, tiling._replace(stages=1))


def key_configs(p: Problem, gpu: Gpu) -> list[KeyConfig]:
    return [
        KeyConfig(**vars(_tiled(p, gpu, _small_tiling(p, gpu) or _key_tiling(p, gpu, k))), for_k=k, for_v=v)
        for k, v in _key_passes(p, gpu)
    ]
