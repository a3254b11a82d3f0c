"""A Llama served on torch.ops.attn: chunked prefill, and a decode step compiled and replayed from CUDA graphs.

python examples/llama.py                                        a small random model, checked against SDPA
python examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct    a Hugging Face Llama, by name or folder

A Hugging Face model needs the `example` extra: pip install '.[example]'. On a CPU, torch.compile takes minutes on such
a model, and needs a C++ compiler. --eager skips it.
"""

import argparse
import copy
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import Event, Thread

import torch
from llama_model import Config, Llama, find_model, load_llama, random_llama
from llama_server import Request, Server
from torch import Tensor

from attn_ops.serving import compile_kernels

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "I have two days in Lisbon, and I like old trams, seafood and long walks. What should I do there?",
]


def sdpa_logits(model: Llama, requests: list[Request]) -> Tensor:
    """The logits behind the same answers from PyTorch's attention: one whole sequence at a time, with no cache."""

    def rotate(x: Tensor) -> Tensor:
        (first, second), (cos, sin) = x.chunk(2, dim=-1), (t[:, None] for t in model.rotary_tables(len(x)))
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.transpose(0, 1)[None] for t in (rotate(q), rotate(k), v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1)

    logits = []
    for request in requests:
        tokens = torch.tensor(request.prompt + request.answer[:-1], device=model.device)
        logits.append(model(tokens, [attention] * len(model.layers), slice(len(request.prompt) - 1, None)))
    return torch.stack(logits)


def logit_errors(model: Llama, requests: list[Request]) -> tuple[float, float]:
    """Our error and SDPA's in the model's dtype. Each is relative to a float32 SDPA run, in its worst sequence."""
    exact = sdpa_logits(copy.deepcopy(model).float(), requests).flatten(1)

    def error(logits: Tensor) -> float:
        return float(((logits.flatten(1) - exact).norm(dim=1) / exact.norm(dim=1)).max())

    return error(torch.stack([torch.stack(r.logits) for r in requests])), error(sdpa_logits(model, requests))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a Hugging Face name or a folder")
    parser.add_argument("--prompt", action="append", help="give it once for each request")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate for each prompt")
    parser.add_argument("--batch", type=int, default=4, help="the most requests that run at once")
    parser.add_argument("--chunk", type=int, default=64, help="the most tokens in one step")
    parser.add_argument("--backend", choices=["auto", "cuda", "triton", "torch"], default="auto")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16 on a GPU, else float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--eager", action="store_true", help="skip torch.compile: starts at once, and decodes slower")
    arguments = parser.parse_args(argv)
    if min(arguments.tokens, arguments.batch, arguments.chunk) < 1:
        parser.error("--tokens, --batch and --chunk must be at least 1")
    if arguments.prompt and not all(arguments.prompt):
        parser.error("--prompt must not be empty")
    arguments.dtype = getattr(torch, arguments.dtype or ("bfloat16" if arguments.device == "cuda" else "float32"))
    return arguments


@contextmanager
def progress(message: str) -> Iterator[None]:
    """A dot every two seconds, since torch.compile says nothing until it is done."""
    start, done = time.perf_counter(), Event()

    def print_dots() -> None:
        while not done.wait(2):
            print(".", end="", flush=True)

    print(message, end=" ...", flush=True)
    (thread := Thread(target=print_dots)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        print(f" {time.perf_counter() - start:.0f} s", flush=True)


def start_server(model: Llama, requests: list[Request], arguments: argparse.Namespace) -> Server:
    lengths = [len(request.prompt) for request in requests]
    print(f"Prompts of {lengths} tokens, {arguments.dtype} on {model.device}, backend {arguments.backend}.", flush=True)
    max_length = max(lengths) + arguments.tokens
    with nullcontext() if arguments.eager else progress("Compiling the decode step (--eager skips this)"):
        server = Server(model, max_length, arguments.batch, arguments.chunk, arguments.backend, arguments.eager)
    if model.device == "cuda":
        compile_kernels(server.cache, heads=model.config.heads, backend=arguments.backend)
    server.waiting.extend(requests)
    return server


def print_speed(server: Server, arguments: argparse.Namespace) -> None:
    if server.decoded_tokens:
        how = ("eager" if arguments.eager else "compiled") + (", from CUDA graphs" if server.captured else "")
        print(f"\nDecode ({how}): {server.decoded_tokens / server.decode_seconds:.0f} tokens/s.")


def check_random_model(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    model = random_llama(Config(), arguments.device, arguments.dtype)
    requests = [Request(list(text.encode()), arguments.tokens) for text in arguments.prompt or PROMPTS]  # byte tokens
    server = start_server(model, requests, arguments)
    for request in requests:
        print("Random weights chose tokens", *list(server.stream(request))[:12], "...")
    print_speed(server, arguments)
    error, sdpa_error = logit_errors(model, requests)
    matches = error <= 2 * sdpa_error + 1e-4  # the floor is for float32, where SDPA's error is 0 by definition
    verdict = "match" if matches else "DO NOT match"
    print(f"The logits {verdict} SDPA's: the error against float32 is {error:.1e}, and SDPA's own is {sdpa_error:.1e}.")
    return 0 if matches else 1


def answer_prompts(arguments: argparse.Namespace) -> int:
    from transformers import AutoTokenizer, TextStreamer

    folder, texts = find_model(arguments.model), arguments.prompt or PROMPTS
    model, tokenizer = load_llama(folder, arguments.device, arguments.dtype), AutoTokenizer.from_pretrained(folder)
    prompts: list = tokenizer(texts)["input_ids"]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = list(tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))
    requests = [Request(prompt, arguments.tokens, tokenizer.eos_token_id) for prompt in prompts]
    server, printer = start_server(model, requests, arguments), TextStreamer(tokenizer, skip_special_tokens=True)
    for text, request in zip(texts, requests, strict=True):
        print(f"\n> {text}")
        for token in server.stream(request):
            printer.put(torch.tensor([token]))
        printer.end()
    print_speed(server, arguments)
    return 0


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    return answer_prompts(arguments) if arguments.model else check_random_model(arguments)


if __name__ == "__main__":
    sys.exit(main())
