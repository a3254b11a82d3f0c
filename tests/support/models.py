"""Pretrained models for the tests that need one."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from support.snippets import ROOT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH_SECONDS = 60


def python(*arguments, **options):
    path = os.pathsep.join([str(ROOT), str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, **options)


@cache
def fetch(name):
    """The model's folder, or why there is none. A child process can be stopped when the network never answers."""
    program = "import sys, llama_model; print(llama_model.find_model(sys.argv[1]))"
    try:
        child = python("-c", program, name, timeout=FETCH_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {FETCH_SECONDS} s"
    if child.returncode:
        return child.stderr.strip().splitlines()[-1][:200]
    return Path(child.stdout.splitlines()[-1])


def model_folder(name):
    found = Path(name) if Path(name).is_dir() else fetch(name)
    if not isinstance(found, Path):
        pytest.skip(f"{name} could not be fetched: {found}")
    return found
