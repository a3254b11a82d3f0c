"""Fields for the architectures whose default configs make no working model. Each is set wherever a config has it."""

_GLM_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
_HALF_ROTARY = {"rope_parameters": _GLM_ROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}, "head_dim": 128}
_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SERIES = {"prediction_length": 4, "context_length": 4, "lags_sequence": [1], "feature_size": 3}

FIXES = {
    "glm4v_moe": {"num_attention_heads": 32},
    "(?!glm4v_moe)glm4v|glm46v|glm_image|glmga": _HALF_ROTARY,
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 2}},
    "granitemoehybrid": _KINDS,
    "bamba": {"attn_layer_indices": [1]},
    "lfm2_moe": _KINDS | {"layer_types": ["conv", "full_attention"]},
    "gemma3n": {"num_kv_shared_layers": 0},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "xmod": {"default_language": "en_XX"},
    "dory": {"initializer_range": 0.2},  # its scores grow as a weight over this, squared
    "sam3_lite_text": {"use_repmixer_blocks": False},
    "step3p7": {"sliding_window": 6},
    "vitpose|mgp-str": {"image_size": [64, 64]},
    "vibevoice": {"num_filters": 2, "depths": [1] * 7},
    "rwkv|xlstm": {"hidden_size": 128, "attention_hidden_size": 128, "embedding_dim": 128},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 2},
    "codegen": {"n_embd": 256, "n_head": 4, "rotary_dim": 16},
    "glm5_next": {"hidden_size": 128, "linear_head_dim": 16},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "autoformer|informer|time_series_transformer": _SERIES,
}

# Where a default is None, and the model needs a number.
MISSING = {
    "vocab_size": 512,
    "image_token_index": 3,
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
}

_BERT, _VIT = {"model_type": "bert"}, {"model_type": "vit"}
_DECODER = _BERT | {"is_decoder": True, "add_cross_attention": True}
_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [8] * 4, "out_features": ["stage4"]}
_INDEXER = dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=4, indexer_compress_ratio=2)

# Arguments for the config, where it has no default or that needs another package.
ARGUMENTS = {
    "encoder-decoder": {"encoder": _BERT, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": _VIT, "decoder": _DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {"vision_config": _VIT, "text_config": _BERT},
    **{name: {"backbone_config": _RESNET} for name in ("detr", "conditional_detr", "dab-detr", "table-transformer")},
    "deformable_detr": {"backbone_config": _RESNET | {"out_features": ["stage2", "stage3", "stage4"]}},
    "dbrx": {"d_model": 64, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"hidden_size": 64}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4_vision": {"pooling_kernel_size": 1},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 2},
    "zamba2": {"hidden_size": 64, "num_attention_heads": 2, "n_mamba_heads": 2},
    "zamba": {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 14},
    "emu3": {"vq_config": {"base_channels": 32, "hidden_size": 128}},
}
