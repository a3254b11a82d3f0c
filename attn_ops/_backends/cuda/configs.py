"""What each kernel is compiled with, as pure functions of a signature and a GPU. No length or batch size is."""

from dataclasses import dataclass, fields, replace
from math import gcd
from typing import Any, ClassVar, NamedTuple

import torch

from attn_ops._backends.cuda.layouts import key_layout, value_layout
from attn_ops._problem import Problem, key_strides

HEAD_SIZES = {(64, 64), (80, 80), (96, 96), (112, 112), (128, 128), (192, 128), (192, 192), (256, 256)}

DECODE_STATIC_BYTES = 8192  # of shared memory, beside the stages


class Gpu(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one CTA may have
    l2_bytes: int

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Build:
    """Each field is a constant of the same name, in capitals, in the source."""

    source: ClassVar[str] = "combine/combine.cu"
    element: torch.dtype
    v_dim: int

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return 0

    def constants(self) -> dict[str, str]:
        values = {f.name: getattr(self, f.name) for f in fields(self)} | {"shared_bytes": self.shared_bytes}
        return {name.upper(): str(value).lower().replace("torch.", "Dtype::") for name, value in values.items()}


@dataclass(frozen=True)
class PrefillBuild(Build):
    source: ClassVar[str] = "prefill/prefill.cu"
    dim: int
    softcap: bool
    causal_bias: bool  # ALiBi in its cheap form
    general_bias: bool  # ALiBi in any other, and a scale that is not positive
    block_keys: int = 128
    copy_keys: int = 128  # keys in one copy: no more than a page
    warpgroups: int = 2
    q_stages: int = 2
    interleaved: bool = False

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def shared_bytes(self) -> int:
        k_panels, v_panels = ceil_div(self.dim, 64), ceil_div(self.v_dim, 64)
        rows = 2 * self.block_keys * (k_panels + v_panels) + self.q_stages * self.tile_rows * k_panels
        return 128 * rows + 2048 * self.warpgroups + 1024  # operands, the warps' staging, tiles and barriers


@dataclass(frozen=True)
class DecodeBuild(Build):
    source: ClassVar[str] = "decode/decode.cu"
    dim: int
    stored: torch.dtype
    k_packed: bool
    v_transposed: bool
    whole_blocks: bool  # no 16 keys straddle pages
    softcap: bool
    alibi: bool
    draft: bool
    invariant: bool
    rows: int
    team_warps: int = 4
    teams: int = 2
    stages: int = 2

    @property
    def threads(self) -> int:
        return 32 * self.team_warps * self.teams

    @property
    def block_bytes(self) -> int:
        k_bytes, v_bytes = (16 * 128 * ceil_div(dim * self.stored.itemsize, 128) for dim in (self.dim, self.v_dim))
        return k_bytes + (16 * 32 * ceil_div(self.v_dim, 32) * self.stored.itemsize if self.v_transposed else v_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.team_warps * self.teams * self.stages * self.block_bytes


def why_no_prefill_kernel(p: Problem, gpu: Gpu) -> str | None:
    if gpu.capability != (9, 0):
        return "its kernel for many queries needs a Hopper GPU"
    if p.stored_dtype != p.q.dtype:
        return "its kernel for many queries does not read fp8"
    if p.op != "prefill" and (key_layout(p.k), value_layout(p.v)) != ("rows", "rows"):  # other keys may be copied
        return "its kernel for many queries reads neither x-packed keys nor transposed values"
    if p.block_table is not None and p.page_size % 8:
        return "its kernel for many queries needs a page size that is a multiple of 8"
    return None


def _prefill_tiling(p: Problem) -> dict[str, Any]:
    """The fastest on an H100. Where the softmax takes longer than the products, a third warpgroup fills the gaps."""
    if p.dim == 64:
        return {"warpgroups": 3}
    if p.dim <= 128:
        return {"warpgroups": 3, "block_keys": 64} if p.softcap else {}
    return {"q_stages": 1, "block_keys": {128: 128, 192: 96, 256: 64}[p.v_dim]}


def page_groups(cache: torch.Tensor) -> int:
    """The page stride in groups of 8 keys, or 0 if such groups do not lie evenly across the whole cache."""
    strides = key_strides(cache)
    groups, rest = divmod(strides.page, 8 * strides.token) if strides.token else (0, 0)
    return 0 if rest or groups * cache.shape[0] + cache.shape[1] >= 2**31 else groups


def prefill_build(p: Problem) -> PrefillBuild:
    alibi, positive = p.alibi_slopes is not None, (p.softcap or p.score_scale) > 1e-20
    causal_bias = alibi and positive and p.reach_right == 0
    general_bias = (alibi and not causal_bias) or not positive
    build = PrefillBuild(p.q.dtype, p.v_dim, p.dim, bool(p.softcap), causal_bias, general_bias, **_prefill_tiling(p))
    if p.block_table is None:
        return replace(build, copy_keys=build.block_keys)
    several_whole_panels = p.dim > 64 and p.dim % 64 == p.v_dim % 64 == 0
    interleaved = several_whole_panels and all(map(page_groups, (p.k, p.v)))
    return replace(build, copy_keys=gcd(build.block_keys, p.page_size), interleaved=interleaved)


def decode_build(p: Problem, gpu: Gpu, rows_wanted: int) -> DecodeBuild:
    build = DecodeBuild(
        element=p.q.dtype,
        v_dim=p.v_dim,
        dim=p.dim,
        stored=p.stored_dtype,
        k_packed=key_layout(p.k) == "x-packed",
        v_transposed=value_layout(p.v) == "transposed",
        whole_blocks=p.block_table is None or p.page_size % 16 == 0,
        softcap=bool(p.softcap),
        alibi=p.alibi_slopes is not None,
        draft=p.draft_mask is not None,
        invariant=p.batch_invariant,
        rows=8 if rows_wanted <= 8 or p.v_dim > 128 else 16,  # 16 wider rows would not fit in registers
    )
    sizes = (build, replace(build, teams=1), replace(build, teams=1, team_warps=2))
    return next(size for size in sizes if size.shared_bytes + DECODE_STATIC_BYTES <= gpu.shared_bytes)
