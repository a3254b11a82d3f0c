"""One engine, which has a process to itself."""

import os
import time
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from benchmarks.vllm_engine.requests import Request

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that each step can be timed
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # sampling is greedy, and this would be built at start-up
    # Nothing leaves the machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


class Settings(NamedTuple):
    folder: str  # with the model's config
    backend: str
    cache_bytes: int
    clients: int


@cache
def _engine(settings: Settings) -> Any:
    os.environ.update(ENVIRONMENT)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ["VLLM_CACHE_ROOT"] = os.path.join(settings.folder, settings.backend)
    import vllm

    # vLLM's own group of one would listen on every interface.
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return vllm.LLM(
        settings.folder,
        attention_backend=settings.backend,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_num_seqs=settings.clients,
        max_num_batched_tokens=8192,  # as `vllm serve` has on an H100
        max_cudagraph_capture_size=512,  # likewise
        kv_cache_memory_bytes=settings.cache_bytes,
        gpu_memory_utilization=0.01,  # only this much need be free
    ).llm_engine


def serve(settings: Settings, requests: list[Request]) -> list[float]:
    """Each step's seconds. A client sends a request when it has its last answer, so backends get the same steps."""
    engine, waiting = _engine(settings), list(enumerate(requests))
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    times, answered = [time.perf_counter()], 0
    while waiting or engine.has_unfinished_requests():
        while waiting and engine.get_num_unfinished_requests() < settings.clients:
            number, (prompt, new_tokens) = waiting.pop(0)
            sampling = SamplingParams(
                temperature=0, max_tokens=new_tokens, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
            )
            engine.add_request(str(number), {"prompt_token_ids": prompt}, sampling)
        answered += sum(len(result.outputs[0].token_ids) for result in engine.step())
        times.append(time.perf_counter())
    if answered != (asked := sum(request.new_tokens for request in requests)):
        raise RuntimeError(f"{settings.backend} gave {answered} tokens of {asked}")
    return [end - start for start, end in pairwise(times)]
