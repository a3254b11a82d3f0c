"""Compiled kernels on disk. Each file begins with a digest, since a damaged cubin crashes the driver."""

import os
import warnings
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.kernel import KernelConfig


def _path(config: KernelConfig, target: str) -> Path:
    key = sha256(repr((config.source(), target, compiler.version(), compiler.OPTIONS)).encode())
    for source in sorted(compiler.SOURCES.rglob("*.cu*")):
        key.update(source.read_bytes())
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn_ops")
    return Path(os.environ.get("ATTN_OPS_CACHE_DIR") or default, f"{config.name}-{key.hexdigest()[:32]}")


def _sealed(path: Path, image: bytes) -> bytes:
    return sha256(path.name.encode() + image).digest() + image


def cached_image(config: KernelConfig, target: str) -> bytes:
    path = _path(config, target)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(path, image := stored[sha256().digest_size :]):
            return image
    image, _ = compiler.compile_kernel(config, target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(_sealed(path, image))
            os.replace(draft, path)
    except OSError as error:
        warnings.warn(f"attn_ops cannot cache kernels ({error.strerror}); set ATTN_OPS_CACHE_DIR", stacklevel=1)
    return image
