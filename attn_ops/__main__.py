"""`python -m attn_ops`: versions, the device, and a small call on each backend. Exits with 1 if one goes wrong."""

import argparse
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor

import attn_ops
from attn_ops._backends.choice import FAILED
from attn_ops._options import BACKEND_NAMES

TOKENS, PAGE_SIZE, HEADS, KV_HEADS, HEAD_SIZE = 48, 16, 8, 2, 128
TOLERANCE = 2e-3  # relative; float16 rounds to within 5e-4


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()}); PyTorch finds no GPU"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _small_calls(device: torch.device) -> dict[str, tuple[tuple[Tensor, ...], Tensor]]:
    """Each op's arguments, and SDPA's float32 result on the CPU: a prompt, and its last token decoded from pages."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, TOKENS, h, HEAD_SIZE, generator=generator).half() for h in (HEADS, KV_HEADS, KV_HEADS)]
    q, k, v = (t.float().transpose(1, 2) for t in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    q, k, v = (t.to(device) for t in inputs)
    k_cache, v_cache = (t.view(-1, PAGE_SIZE, KV_HEADS, HEAD_SIZE).flip(0) for t in (k, v))
    block_table, seq_lens = torch.arange(len(k_cache), device=device).flip(0), torch.tensor([TOKENS], device=device)
    return {
        "prefill": ((q, k, v), expected.transpose(1, 2)),
        "paged": ((q[:, -1], k_cache, v_cache, block_table[None], seq_lens), expected[:, :, -1]),
    }


def _status(call: Callable[[], Tensor], expected: Tensor) -> str:
    try:
        error = float((call().cpu() - expected).norm() / expected.norm())
    except NotImplementedError as reason:
        return f"unavailable: {str(reason).split(': ', 1)[-1]}"
    except Exception as failure:  # the other backends' status is still worth having
        return f"FAILED: {type(failure).__name__}: {failure}"
    return f"{'ok' if error <= TOLERANCE else 'FAILED'}: the error against SDPA is {error:.1e}"


def _other_calls(q: Tensor, k: Tensor, v: Tensor) -> dict[str, tuple]:
    """Arguments for `explain`, from prefill's."""
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    caches, slots = (torch.empty_like(k), torch.empty_like(v)), torch.arange(TOKENS, device=q.device)
    return {
        "write_cache": (k[0], v[0], *caches, slots),
        "append": (None, k[0], v[0], *caches, None, None, slots),
        "merge": (q, lse, q, lse),
        "prefill_backward": (q, k, v),
    }


def _print_choice(op: str, arguments: tuple) -> bool:
    """Returns whether a backend failed."""
    try:
        choice = attn_ops.explain(op, *arguments)
    except Exception as failure:  # of the backend that ATTN_OPS_BACKEND names
        print(f"{op} in float16 FAILED: {type(failure).__name__}: {failure}", flush=True)
        return True
    failures = [f"\n  not {name}: {why}" for name, why in choice.declined.items() if why.startswith(FAILED)]
    print(f"{op} in float16, where auto picks {choice.backend}{''.join(failures)}", flush=True)
    return bool(failures)


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser("python -m attn_ops", description=__doc__).parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    facts = {"attn-ops": _version("attn-ops"), "python": platform.python_version()}
    facts["torch"] = torch.__version__ + (f", built for CUDA {torch.version.cuda}" if torch.version.cuda else "")
    facts |= {package: _version(package) for package in ("triton", "cuda-bindings")} | {"device": _describe(device)}
    for name, fact in facts.items():
        print(f"{name:15}{fact}")

    failed, calls = False, _small_calls(device)
    for op, (arguments, expected) in calls.items():
        print()
        failed |= _print_choice(op, arguments)
        for backend in (name for name in BACKEND_NAMES if name != "auto"):
            status = _status(partial(getattr(attn_ops, op), *arguments, backend=backend), expected)
            print(f"  {backend:8}{status}", flush=True)
            failed |= status.startswith("FAILED")
    print()
    for op, arguments in _other_calls(*calls["prefill"][0]).items():
        failed |= _print_choice(op, arguments)
    print("\nThe self-check", "FAILED." if failed else "passed.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
