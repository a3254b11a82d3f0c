"""The host's side of csrc/common/score_mod.cuh. A new score modification needs these two files, and no kernel's."""

from ctypes import c_float, c_int64
from dataclasses import dataclass
from math import e, log2
from typing import Any

from attn_ops._backends.cuda.structs import struct
from attn_ops._problem import Problem

_FOLDABLE = {"scale", "softcap", "alibi_slopes"}  # any other takes the general form
FEATURES = {"scale", "softcap", "alibi_slopes"}
TENSORS = ("alibi_slopes",)  # the fields of ScoreModTensors

ScoreModLayout = struct("ScoreModLayout", (c_int64, "slope_seq_stride slope_head_stride"), (c_float, "scale cap"))


@dataclass(frozen=True, kw_only=True)
class ScoreModFlags:
    softcap: bool
    alibi: bool
    modified: bool  # by anything but the scale
    folded: bool


def modifies(p: Problem) -> bool:
    return bool(FEATURES.intersection(p.features()) - {"scale"})


def flags(p: Problem, may_fold: bool, may_offset: bool = True) -> dict[str, Any]:
    """The folded form needs a positive last factor, and a bias that is linear in the visible keys."""
    alibi = p.alibi_slopes is not None
    folds = (p.softcap or p.score_scale) > 1e-20 and (not alibi or (may_offset and p.reach_right == 0))
    folds &= FEATURES.intersection(p.features()) <= _FOLDABLE
    return {"softcap": bool(p.softcap), "alibi": alibi, "modified": modifies(p), "folded": may_fold and folds}


def layout(p: Problem) -> Any:
    slope_strides = (0, 0) if p.alibi_slopes is None else (0, *p.alibi_slopes.stride())[-2:]
    scale = p.score_scale / p.softcap if p.softcap else p.score_scale * log2(e)
    return ScoreModLayout(*slope_strides, scale, p.softcap * log2(e))
