"""Small configs from the default ones, by the names of their fields."""

import copy
import re
from collections.abc import Iterator
from unittest import mock

import transformers

from .fixes import ARGUMENTS, FIXES, MISSING

VOCABULARY, HEADS = 512, 2
WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "hidden_dim", "emb_dim")
HEAD_COUNTS = re.compile(r"(^|_)(num_|n_)?(attention_|query_)?heads?$|^n_head$")
KV_HEAD_COUNTS = re.compile(r"(key_value|kv)_heads")
DEPTHS = re.compile(r"^((num|n)_(\w+_)?layers?|\w*(en|de)coder_layers|depth)$")
A_WIDTH = re.compile(r"size|dim|hidden|channel|d_model|n_embd|width|upsample_groups")
NOT_A_WIDTH = re.compile(r"vocab|image|head|window|chunk|position|patch|codebook|block")

# Small enough that windows, chunks and sparse selections hide some of a dozen tokens.
AT_MOST = {
    r"^(sliding_window|attention_chunk_size|local_attention|index_topk)$": 6,
    r"^index_block_size$|^index_topk_blocks$": 2,
    r"intermediate|ffn_(dim|hidden)|^d_ff$|mlp_dim|n_inner|lora_rank|feedforward": 64,
    r"^(n|num|moe_num)_(routed_|local_|zero_)?experts$|^zero_expert_num$": 4,
    r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$|^num_selected_experts$": 2,
    r"^(num_query_tokens|latent_query_num|linear_num_\w*heads|index_n_heads|index_num_(local|sink)_tokens)$": 2,
    r"^mm_tokens_per_image$": 4,
    r"^(num_queries|canvas_length)$": 12,
    r"^(base_channels|max_source_positions)$": 32,
    r"^(fusion|head)_hidden_size$": 32,
    r"^num_filters$": 8,
    r"^(n_groups?|num_expert_group|topk_group)$": 1,
    r"^(mamba_)?chunk_size$|^mamba_d_state$|^ssm_state_size$": 16,
}


def _is_int(value):
    return type(value) is int


def _tables(fields):
    yield fields
    for value in fields.values():
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            yield from _tables(value)


def _complete(fields, architecture):
    part = fields.get("model_type", "")
    for pattern, fixes in FIXES.items():
        if re.fullmatch(pattern, part) or (re.match(pattern, architecture) and "vision" not in part):
            fields.update({name: copy.deepcopy(value) for name, value in fixes.items() if name in fields})
    missing = dict(MISSING)
    if _is_int(heads := fields.get("num_attention_heads")) and _is_int(fields.get("hidden_size")):
        missing |= {"num_key_value_heads": heads, "head_dim": fields["hidden_size"] // heads}
    fields.update({name: value for name, value in missing.items() if fields.get(name, 0) is None})


def _cap(fields, token_ids):
    for name, value in fields.items():
        if "token_id" in name or name.endswith(("token_index", "_id", "padding_idx")):
            renumber = lambda old: token_ids.setdefault(old, VOCABULARY - 1 - len(token_ids))  # noqa: E731
            if _is_int(value) and value >= VOCABULARY // 2:
                fields[name] = renumber(value)
            elif isinstance(value, list):
                fields[name] = [renumber(old) if _is_int(old) and old >= VOCABULARY // 2 else old for old in value]
        elif _is_int(value) and "vocab_size" in name:
            fields[name] = min(value, VOCABULARY)
        elif _is_int(value):
            fields[name] = min([value] + [limit for pattern, limit in AT_MOST.items() if re.search(pattern, name)])


def _narrow(fields, widths):
    """Fewer heads of the same size, as rotary settings depend on that size."""
    width = next((fields[name] for name in WIDTHS if _is_int(fields.get(name))), None)
    counts = {name: n for name, n in fields.items() if _is_int(n) and re.search("(?<!d_)(?<!dim_)heads?$", name)}
    own = [name for name in counts if HEAD_COUNTS.search(name) and not re.search("mamba|linear|index|value|kv", name)]
    if width is None or not own or counts[own[0]] <= HEADS:
        return
    heads = counts[own[0]]
    widths.setdefault(width, HEADS * (width // heads if width % heads == 0 else 64))
    for name, count in counts.items():
        if name in own:
            fields[name] = min(count, HEADS)
        elif KV_HEAD_COUNTS.search(name):
            fields[name] = HEADS if count >= heads else 1
        elif "mamba" in name:
            fields[name] = max(1, count * widths[width] // width)
    for layer in (fields.get("per_layer_config") or {}).values():
        layer.update({name: fields[name] for name in counts if name in layer})
    if _is_int(fields.get("image_size")) and _is_int(fields.get("patch_size")) and "window_size" not in fields:
        fields["image_size"] = min(fields["image_size"], 8 * fields["patch_size"])


def _shorten(fields):
    """Keeps every stage, a layer of each kind, and one for each output of a backbone."""
    outputs, stages = fields.get("out_indices") or (), fields.get("depths")
    if isinstance(stages, list) and all(map(_is_int, stages)):
        fields["depths"] = [min(depth, 2) for depth in stages]
        return
    for name, depth in list(fields.items()):
        if DEPTHS.search(name) and _is_int(depth) and depth > 2:
            lists = {key: value for key, value in fields.items() if isinstance(value, list) and len(value) == depth}
            kinds = [value for value in lists.values() if isinstance(value[0], str)]
            fields[name] = max([2, len(outputs)] + [value.index(kind) + 1 for value in kinds for kind in value])
            fields.update({key: value[: fields[name]] for key, value in lists.items()})
            if overrides := fields.get("per_layer_config"):
                fields["per_layer_config"] = {i: layer for i, layer in overrides.items() if int(i) < fields[name]}
            if outputs:
                fields.update(out_features=None, out_indices=list(range(fields[name] + 1))[-len(outputs) :])


# To print a config, as its checks do, transformers otherwise builds the default one, which may download a backbone.
@mock.patch.object(transformers.PreTrainedConfig, "has_no_defaults_at_init", True, create=True)
def _shrunk(name, narrow, shallow, capped):
    kind = transformers.CONFIG_MAPPING[name]
    fields, widths, token_ids = kind(**copy.deepcopy(ARGUMENTS.get(name, {}))).to_dict(), {}, {}
    for table in list(_tables(fields)):
        for unwanted in ("_name_or_path", "output_attentions"):  # DBRX refuses its own
            table.pop(unwanted, None)
        _complete(table, name)
        if capped:
            _cap(table, token_ids)
        if narrow:
            _narrow(table, widths)
        if shallow:
            _shorten(table)
    for table in _tables(fields):
        for key, value in table.items():
            if _is_int(value) and A_WIDTH.search(key) and not NOT_A_WIDTH.search(key):
                table[key] = widths.get(value, value)
    return fields, kind.from_dict(copy.deepcopy(fields))


def configs(name, errors) -> Iterator["transformers.PreTrainedConfig"]:
    """Smallest first. Many fields depend on each other, so the first few may not make a working model."""
    seen = []
    for steps in ((1, 1, 1), (1, 0, 1), (0, 1, 1), (0, 0, 1), (1, 1, 0), (0, 1, 0), (0, 0, 0)):
        try:
            fields, config = _shrunk(name, *steps)
        except Exception as error:
            errors.append(error)
            continue
        if fields not in seen:
            seen.append(fields)
            yield config
