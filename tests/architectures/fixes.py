"""Fields for the architectures whose default configs make no working model, or none that shrinks."""

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HALF_ROTARY = {
    "rope_parameters": _ROPE | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5},
    "head_dim": 128,
}
_SAM = {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]], "memory_attention_rope_feat_sizes": [4, 4]}
_RESAMPLER = {"perceiver_resampler_num_latents": 4, "perceiver_resampler_num_latents_2d": 4}
_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SERIES = {"prediction_length": 4, "context_length": 4, "label_length": 2, "lags_sequence": [1], "feature_size": 3}
_CONVOLUTIONS = ["reduce_channel", "return_channel"] + [
    f"{kind}_{ratio}ratio"
    for kind in ("vertical_long_to_small_conv", "horizontal_small_to_long_conv", "symmetric_conv_long")
    for ratio in ("long", "mid", "short")
]

# By a pattern for the start of an architecture's name, or for the whole of a part's. A field is set wherever it exists.
FIXES = {
    "glm4v_moe": {"num_attention_heads": 32},
    "(?!glm4v_moe)glm4v|glm46v|glm_image|glmga": _HALF_ROTARY,
    "qwen2_vl_vision": {"embed_dim": 128},
    "minicpm.*": {"insert_layer_id": 0},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 2}},
    "granitemoehybrid": _KINDS,
    "bamba": {"attn_layer_indices": [1]},
    "lfm2_moe": _KINDS | {"layer_types": ["conv", "full_attention"]},
    "gemma3n.*": {"num_kv_shared_layers": 0, "conf_num_hidden_layers": 1},
    "gemma4_audio": {"subsampling_conv_channels": [80, 32]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "efficientnet|align_vision_model": {"image_size": 64, "depth_coefficient": 0.2},
    "dac": {"encoder_hidden_size": 8, "decoder_hidden_size": 32},
    "cohere_asr_v2.*": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
    "neucodec|xcodec2": {"encoder_hidden_size": 4},
    "llama4_vision_model": {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
        "vision_output_dim": 64,
    },
    "sam(_hq)?(_vision_model)?$": {
        "image_size": 64,
        "image_embedding_size": 4,
        "window_size": 2,
        "global_attn_indexes": [1],
    },
    "videoprism.*": {"image_size": 72, "num_frames": 2},
    "vjepa2": {"crop_size": 64, "frames_per_clip": 2, "pred_hidden_size": 64, "pred_num_attention_heads": 2},
    "seggpt": {"image_size": [64, 32], "merge_index": 0, "intermediate_hidden_state_indices": [1]},
    "tvp": {"max_img_size": 64, "visual_prompt_size": 8, "num_frames": 2},
    "clvp": {"decoder_fixing_codes": [4] * 4, "vocab_size": 512},
    "omdet-turbo": {"image_size": 224, "img_size": 224, "vision_features_channels": [64] * 3},
    "clap_audio_model": {"patch_embeds_hidden_size": 16},
    "pp_ocrv(5_server|6_medium)_det": {
        "scale_factor_list": [1, 2, 4, 8],
        "kernel_list": [3, 2, 2],
        "intraclass_block_config": dict.fromkeys(_CONVOLUTIONS, (1, 1, 0)),
    },
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32},
    "slanext": {"max_text_length": 4},
    "muse_spark$": {"projector_hidden_size": 64, "hidden_sizes": [16] * 4, "moe_hidden_size": 64},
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
    "apertus1p5.*": {"image_token_offset": 256, "audio_token_offset": 320, "codebook_size": 64},
    "cohere_compass": {"rope_parameters": {"full_attention": _ROPE}},
    "hunyuan_vl": {"rope_parameters": _ROPE | {"mrope_section": [16] * 4}},
    "qwen2_5_omni_(text|talker)": {"head_dim": 128},
    "qwen2_5_omni_audio_encoder": {"n_window": 16},
    "zoedepth": {"fusion_hidden_size": 32, "bottleneck_features": 32},
    "higgs_audio_v2_tokenizer": {"sample_rate": 16000},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 16, "n_group": 1, "topk_group": 1},
    "(sam2|edgetam).*": _SAM | _RESAMPLER | {"image_size": 64, "memory_attention_rope_k_sizes": [2, 2]},
    "sam3.*": _SAM | {"image_size": 56, "pretrain_image_size": 56, "window_size": 2, "global_attn_indexes": [1]},
    "depth_pro": {"intermediate_hook_ids": [1, 0]},
    "pp_doclayout_v2": {"decoder_in_channels": [64] * 3, "class_thresholds": [0.0] * 2, "class_order": [0, 1]},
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
_LCNET = {
    "model_type": "pp_lcnet_v4",
    "out_indices": [1, 2, 3, 4],
    "block_configs": [[[3, 96, 96, stride, False]] for stride in (1, 2, 2, 2)],
}
_INDEXER = dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=4, indexer_compress_ratio=2)
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
_ASSISTANT = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
_TIMM = {"model_type": "timm_wrapper", "num_classes": 64}
_REPVIT = {
    "backbone_config": _TIMM
    | {"architecture": "repvit_m1", "model_args": {"features_only": True, "out_indices": [0, 1, 2, 3]}}
}
_PE = {"vision_config": _TIMM | {"architecture": "test_vit", "do_pooling": True, "model_args": {"img_size": 64}}}
_OMNI_TEXT = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_THINKER = {"vision_start_token_id": 2, "text_config": _OMNI_TEXT}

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
    "uvdoc": {"backbone_config": {"model_type": "uvdoc_backbone", "out_indices": [1, 2, 3, 4, 5, 6]}},
    "pp_ocrv6_small_det": {"backbone_config": _LCNET, "layer_list_out_channels": [96] * 4},
    "pp_ocrv6_medium_det": {"backbone_config": _LCNET},
    "vitmatte": {"hidden_size": 768},
    "qwen2_5_omni_thinker": _THINKER,
    "qwen2_5_omni": {"thinker_config": _THINKER},
    "qwen3_omni_moe": {
        "thinker_config": {"vision_start_token_id": 2},
        "talker_config": {"spatial_merge_size": 2, "text_config": {"shared_expert_intermediate_size": 64}},
    },
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "gemma4_assistant": {"text_config": _ASSISTANT | {"model_type": "gemma4_text"}},
    "gemma4_unified_assistant": {"text_config": _ASSISTANT | {"model_type": "gemma4_unified_text"}},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "2/4",
        "spatial_target_layers": [1],
    },
    "kolibri1_1": {
        "num_hidden_layers": 5,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 8,
    },
    "moonshine_streaming": {"num_key_value_heads": 8},
    "blt": {"num_hidden_layers": 2, "use_cache": False},
    "depth_pro": {"patch_size": 64, "use_fov_model": True}
    | {f"{part}_model_config": {"model_type": "dinov2"} for part in ("image", "patch", "fov")},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "instructblipvideo": {"video_token_index": 3},
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
    "timm_backbone": {"backbone": "test_resnet", "use_pretrained_backbone": False},
    "gemma3n": {"vision_config": {"architecture": "test_resnet"}},
    "gemma3n_vision": {"architecture": "test_resnet"},
    "edgetam_vision_model": _REPVIT,
    "edgetam": {"vision_config": _REPVIT | {"model_type": "edgetam_vision_model"}},
    "edgetam_video": {"vision_config": _REPVIT | {"model_type": "edgetam_vision_model"}},
    "pe_video_encoder": _PE,
    "pe_video": {"video_config": _PE},
    "pe_audio_video_encoder": {"video_config": _PE},
    "pe_audio_video": {"audio_video_config": {"video_config": _PE}},
    "perception_lm": {"vision_config": _PE["vision_config"] | {"model_args": {"embed_dim": 64, "img_size": 64}}},
    "fast_vlm": {"vision_config": _TIMM | {"architecture": "test_resnet", "hidden_size": 96}},
    "weathernext2": {
        "mesh_splits": 1,
        "grid_latitudes": 4,
        "grid_longitudes": 8,
        "attention_bandwidth": 14,
        "num_grid_to_mesh_edges": 32,
    },
    "zamba2": {"hidden_size": 64, "num_attention_heads": 2, "n_mamba_heads": 2},
    "zamba": {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 14},
    "emu3": {"vq_config": {"hidden_size": 128}},
}

# Where the class in transformers' tables takes another config.
CLASSES = {"musicgen": "MusicgenForConditionalGeneration", "musicgen_melody": "MusicgenMelodyForConditionalGeneration"}
