"""The package as a user gets it: built from a copy of the sources, installed, and run far from the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# With a setuptools that can make wheels the build needs no network. Without one, the build fetches its own.
OFFLINE = any(Version(found.version) >= Version("70.1") for found in distributions(name="setuptools"))

USE = """
import sys
import torch
import attn_ops

site, device = sys.argv[1:]
assert attn_ops.__file__.startswith(site), attn_ops.__file__
assert not torch.cuda.is_initialized()
q = torch.zeros(1, 1, 64, dtype=torch.float16, device=device)
v_cache = torch.arange(1, 33, dtype=torch.float16, device=device).view(2, 16, 1, 1).repeat(1, 1, 1, 64)
table, lengths = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([[0, 1]], [17]))
backend = "torch" if device == "cpu" else "cuda"
out = torch.ops.attn.paged(q, torch.zeros_like(v_cache), v_cache, table, lengths, backend=backend)
print(out.float().mean().item())
"""


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_sources(folder):
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in ("attn_ops", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def install_and_use(requirement, folder, device):
    site = folder / "site"
    offline = ["--no-index", "--no-build-isolation"] if OFFLINE else []
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *offline, "--target", site, requirement)

    environment = {name: value for name, value in os.environ.items() if name not in ("CUDA_HOME", "CUDA_PATH")}
    environment["PATH"] = os.pathsep.join(entry for entry in os.get_exec_path() if not shutil.which("nvcc", path=entry))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment["ATTN_OPS_CACHE_DIR"] = str(folder / "cache")  # so that the installed sources are compiled
    return float(run(sys.executable, "-c", USE, site, device, cwd=folder, env=environment))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    """Built by way of the source distribution, which is so tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", *(["--no-isolation"] if OFFLINE else []), "--outdir", folder, sources)
    (path,) = folder.glob("*.whl")
    return path


def test_wheel_is_pure_python_and_carries_everything(sources, wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    kernels = {f"attn_ops/csrc/{name}" for name in files_in(sources / "csrc") if not name.endswith(".md")}
    assert any(name.endswith(".cu") for name in kernels)
    assert names - metadata == {f"attn_ops/{name}" for name in files_in(sources / "attn_ops")} | kernels
    assert "attn_ops/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_wheel_runs_outside_the_checkout(wheel, tmp_path, device):
    assert install_and_use(wheel, tmp_path, device.type) == pytest.approx(9, abs=0.02)


@pytest.mark.cpu_only
@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_git_install_runs_outside_the_checkout(tmp_path, tmp_path_factory):
    repository = copy_sources(tmp_path_factory.mktemp("repository"))
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Sources"]):
        run("git", *identity, *command, cwd=repository)
    assert install_and_use(f"git+{repository.as_uri()}", tmp_path, "cpu") == pytest.approx(9, abs=0.02)


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {Requirement(line).name for lines in (project["dependencies"], *extras) for line in lines}
    nodes = [node for path in (ROOT / "attn_ops").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    # `cuda` is a namespace that several packages share.
    imported = {"-".join(module.split(".")[: 2 if module.startswith("cuda.") else 1]) for module in modules}
    assert {"torch", "cuda-bindings"} <= imported - sys.stdlib_module_names - {"attn_ops"} <= declared


# What a build of PyTorch brings along. The stand-ins pin these exactly, which is the strictest case.
BUILDS = {
    "cu128": {"triton": "3.6.0", "cuda-bindings": "12.9.4"},
    "cu130": {"triton": "3.6.0", "cuda-bindings": "13.0.3"},
    "rocm7.2": {"triton-rocm": "3.6.0"},
    "xpu": {"triton-xpu": "3.7.0"},
    "cpu": {},
}


def stand_in(name, version, pins=()):
    """The files of a package that has only metadata."""
    folder, requires = f"{name.replace('-', '_')}-{version}.dist-info", [f"{n}=={v}" for n, v in dict(pins).items()]
    fields = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    return {f"{folder}/METADATA": "\n".join(fields), f"{folder}/WHEEL": "Wheel-Version: 1.0"}


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only torch and tqdm are required")
def test_pip_leaves_each_build_of_pytorch_as_it_is(wheel, tmp_path):
    """pip resolves in an environment of stand-ins, with newer releases of everything on offer."""
    for name in ("torch", "triton", "cuda_bindings", "tqdm"):
        with zipfile.ZipFile(tmp_path / f"{name}-99-py3-none-any.whl", "w") as archive:
            for path, text in stand_in(name, "99").items():
                archive.writestr(path, text)
    for build, pins in BUILDS.items():
        venv.create(tmp_path / build, symlinks=True)
        (site,) = (tmp_path / build).glob("lib/*/site-packages")
        for package in [("torch", f"2.11.0+{build}", pins), *pins.items()]:
            for path, text in stand_in(*package).items():
                (site / path).parent.mkdir(exist_ok=True)
                (site / path).write_text(text)
        pip = [sys.executable, "-m", "pip", "--python", tmp_path / build / "bin" / "python"]
        dry_run = ["install", "--dry-run", "--quiet", "--report", "-", "--no-index", "--find-links", tmp_path, wheel]
        report = json.loads(run(*pip, *dry_run, env=os.environ | {"PYTHONPATH": ""}))
        added = {entry["metadata"]["name"].replace("_", "-") for entry in report["install"]}
        assert added == {"attn-ops", "cuda-bindings", "tqdm"} - pins.keys(), build
