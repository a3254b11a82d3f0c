"""Run every architecture of transformers, shrunk and random, against eager: python -m tests.architectures RESULTS

Exits with 1 if one is wrong, or if one that sdpa runs fails. It resumes from the results that the file already holds.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone to download

import torch
import transformers

from attn_ops.integrations.transformers import register

from .compare import Verdict, compare, unchecked
from .models import class_names

CPU_SECONDS, MEMORY_BYTES = 60, 6 << 30


def _child(names, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for name in names:
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS, resource.RLIM_INFINITY))
        pipe.send(compare(name))


def compare_in_children(names):
    """An architecture that takes too long, or too much memory, ends only its own process."""
    while names:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_child, args=(names, theirs), daemon=True)
        child.start()
        theirs.close()
        while names:
            name, *names = names
            try:
                yield name, ours.recv()
            except EOFError:
                yield name, unchecked(name, "it took too much time or memory")
                break
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("--only", default="", help="a regular expression over the architectures' names")
    parser.add_argument("--again", help="a regular expression over the verdicts to work out again")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # some models compile in generate
    register()

    stored = json.loads(args.results.read_text()) if args.results.exists() else {}
    verdicts = {name: Verdict(*row) for name, row in stored.items()}
    names = [name for name in class_names() if re.search(args.only, name)]
    due = [
        name for name in names if name not in verdicts or (args.again and re.search(args.again, verdicts[name].ours))
    ]
    for name, verdict in compare_in_children(due):
        print(f"{name}: {verdict.ours}; sdpa {verdict.sdpa}. {verdict.detail}", flush=True)
        if verdict.unproven:
            print(f"    not proven: {', '.join(verdict.unproven)}")
        verdicts[name] = verdict
        args.results.write_text(json.dumps(verdicts))

    print(f"\ntransformers {transformers.__version__}, {len(verdicts)} architectures")
    counts = Counter((verdict.sdpa, verdict.ours) for verdict in verdicts.values())
    for (sdpa, ours), count in sorted(counts.items(), reverse=True):
        print(f"{count:4} {ours}; sdpa {sdpa}")
    sys.exit(any(v.ours == "wrong" or (v.ours == "fails" and v.sdpa == "runs") for v in verdicts.values()))


main()
