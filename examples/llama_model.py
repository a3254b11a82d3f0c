"""A Llama over packed tokens, and its weights. Attention, with its rotary embedding, is passed in."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q [T, H, D], k and v [T, Hk, D], unrotated -> [T, H, D]


@dataclass(frozen=True)
class Config:
    """The defaults make a model small enough to run anywhere."""

    vocabulary: int = 1024
    layers: int = 2
    hidden: int = 256
    intermediate: int = 512
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    llama3_rope: dict[str, Any] | None = None
    tied_embeddings: bool = False


def rope_frequencies(config: Config) -> Tensor:
    frequencies = 1 / config.rope_theta ** (torch.arange(0, config.head_size, 2) / config.head_size)
    if rope := config.llama3_rope:
        # Pairs that turn often within the original context keep their speed, slow ones slow down, the rest blend.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    return frequencies


class Layer(nn.Module):
    """Weights are named as in Hugging Face checkpoints."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.input_layernorm = nn.RMSNorm(config.hidden, config.norm_epsilon)
        self.q_proj = nn.Linear(config.hidden, config.heads * config.head_size, bias=False)
        self.k_proj = nn.Linear(config.hidden, config.kv_heads * config.head_size, bias=False)
        self.v_proj = nn.Linear(config.hidden, config.kv_heads * config.head_size, bias=False)
        self.o_proj = nn.Linear(config.heads * config.head_size, config.hidden, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden, config.norm_epsilon)
        self.gate_proj = nn.Linear(config.hidden, config.intermediate, bias=False)
        self.up_proj = nn.Linear(config.hidden, config.intermediate, bias=False)
        self.down_proj = nn.Linear(config.intermediate, config.hidden, bias=False)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        normed = self.input_layernorm(x)
        q, k, v = (p(normed).unflatten(1, (-1, self.head_size)) for p in (self.q_proj, self.k_proj, self.v_proj))
        x = x + self.o_proj(attention(q, k, v).flatten(1))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nn.Module):
    """Its weights start unset: see `random_llama` and `load_llama`."""

    def __init__(self, config: Config, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.device = config, device
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding(config.vocabulary, config.hidden)
            self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
            self.norm = nn.RMSNorm(config.hidden, config.norm_epsilon)
            self.lm_head = nn.Linear(config.hidden, config.vocabulary, bias=False)
        self.to(dtype).to_empty(device=device).requires_grad_(False)
        if config.tied_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def rotary_tables(self, length: int) -> tuple[Tensor, Tensor]:
        """cos and sin, `[length, D / 2]`, in float32 whatever the weights are."""
        angles = torch.arange(length, device=self.device)[:, None] * rope_frequencies(self.config).to(self.device)
        return angles.cos(), angles.sin()

    def forward(self, tokens: Tensor, attentions: Sequence[Attention], rows: Tensor | slice) -> Tensor:
        """Logits for the given `rows` of `tokens` `[T]`. `attentions` has one function for each layer."""
        x = self.embed_tokens(tokens)
        for layer, attention in zip(self.layers, attentions, strict=True):
            x = layer(x, attention)
        return self.lm_head(self.norm(x[rows]))


def random_llama(config: Config, device: str, dtype: torch.dtype) -> Llama:
    """Each matrix keeps its input's variance, so that attention is neither flat nor fixed on one key."""
    model = Llama(config, device, dtype)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)
    return model


def read_config(path: Path) -> Config:
    settings = json.loads(path.read_text())
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    settings["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    implemented: dict[str, tuple] = {
        "model_type": ("llama",),
        "rope_type": ("default", "llama3"),
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "quantization_config": (None,),
    }
    for name, values in implemented.items():
        if settings.get(name, values[0]) not in values:
            choices = " or ".join(map(repr, values))
            raise NotImplementedError(f"{name} is {settings[name]!r} in {path}, but this example needs {choices}")
    heads = settings["num_attention_heads"]
    return Config(
        vocabulary=settings["vocab_size"],
        layers=settings["num_hidden_layers"],
        hidden=settings["hidden_size"],
        intermediate=settings["intermediate_size"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or settings["hidden_size"] // heads,
        norm_epsilon=settings["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", settings.get("rope_theta", 10000.0)),
        llama3_rope=rope if settings["rope_type"] == "llama3" else None,
        tied_embeddings=settings.get("tie_word_embeddings", False),
    )


def find_model(name: str) -> Path:
    """The folder of that name, or else a download of the Hugging Face model."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["model*.safetensors", "*.json", "*.jinja", "tokenizer.model"]))


def load_llama(folder: Path, device: str, dtype: torch.dtype) -> Llama:
    from safetensors.torch import load_file

    model = Llama(read_config(folder / "config.json"), device, dtype)
    weights = {
        name.removeprefix("model.").replace("self_attn.", "").replace("mlp.", ""): weight
        for file in folder.glob("model*.safetensors")
        for name, weight in load_file(file).items()
        if not name.endswith("inv_freq")  # older checkpoints store the rope frequencies
    }
    if not weights:
        raise FileNotFoundError(f"{folder} has no model*.safetensors file")
    if model.config.tied_embeddings:
        weights["lm_head.weight"] = weights["embed_tokens.weight"]
    model.load_state_dict(weights)
    return model
