"""Inputs for the models whose signatures and configs don't say what they take."""

import re
import sys

import torch

from .inputs import BATCH, GRID, LENGTH, PADDING, PATCHES, RIGHT, TOKENS

_TEXT = {"input_ids": TOKENS, "attention_mask": PADDING}
_SLOTS = torch.arange(LENGTH).expand(BATCH, -1)


def _pixels(vision, *leading):
    return torch.randn(*leading, 3, vision.image_size, vision.image_size)


def _assistant(model, config):
    """It attends to the keys and values of the model that it drafts for."""
    layers = [layer.self_attn for layer in model.model.layers]
    shared = {a.layer_type: tuple(torch.randn(2, BATCH, 1, LENGTH, a.head_dim)) for a in layers}
    embeds = torch.randn(BATCH, 1, model.pre_projection.in_features)
    return {"inputs_embeds": embeds, "shared_kv_states": shared, "attention_mask": PADDING}


def _robot(model, config):
    vision = config.vlm_config.vision_config
    is_image = _SLOTS.new_ones(BATCH, (vision.image_size // vision.patch_size) ** 2)
    inputs = {
        "input_ids": torch.cat([is_image * config.vlm_config.image_token_id, TOKENS], dim=1),
        "attention_mask": torch.cat([is_image, RIGHT], dim=1),
        "pixel_values": _pixels(vision, BATCH, 1),
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
    }
    return inputs | ({"state": torch.randn(BATCH, config.max_state_dim)} if config.model_type == "pi0" else {})


def _tracker(model, config):
    """The second frame of a video, which attends to the memory of a click on the first."""
    if model.vision_encoder is None:  # inside a model that encodes the frames for it
        return None
    kind = getattr(sys.modules[type(model).__module__], type(model).__name__.replace("Model", "InferenceSession"))
    session = kind(video=_pixels(config, 2), video_height=32, video_width=32, dtype=torch.float32)
    click = {"point_coords": torch.full((1, 1, 1, 2), 8.0), "point_labels": torch.ones(1, 1, 1, dtype=torch.int32)}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    model(session, frame_idx=0)
    return {"inference_session": session, "frame_idx": 1}


def _memory(part, config):
    attention = part.layers[0].cross_attn_image
    memory = torch.randn(2, 16, BATCH, attention.k_proj.in_features)
    inputs = {"current_vision_features": torch.randn(16, BATCH, attention.q_proj.in_features)}
    inputs |= {"memory": memory[0], "memory_posision_embeddings": memory[1]}  # sic
    return inputs | ({"num_spatial_memory_tokens": 1} if type(part).__name__.startswith("EdgeTam") else {})


def _decisions(model, config):
    widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1}
    return {name: torch.randn(BATCH, LENGTH, n) for name, n in widths.items()} | {"timesteps": _SLOTS}


def _weather(model, config):
    """Each block of mesh nodes sees some of its own and of its two neighbours."""
    size, spatial = config.attention_bandwidth, config.num_node_spatial_features
    return {
        "grid_features": torch.randn(BATCH, config.num_grid_input_channels - spatial, config.num_grid_points, 1),
        "global_features": torch.randn(BATCH, config.num_mesh_nodes, config.num_mesh_input_channels - spatial),
        "noise": torch.randn(BATCH, config.noise_channels),
        "attention_mask": torch.rand(config.num_mesh_nodes // size, 1, size, 3 * size) < 0.5,
    }


def _instructblip_video(model, config):
    tokens = TOKENS.masked_fill(2 * config.num_query_tokens > _SLOTS, config.video_token_id)
    return {"input_ids": tokens, "qformer_input_ids": TOKENS, "pixel_values": _pixels(config.vision_config, BATCH, 2)}


def _series(model, config):
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": torch.randn(BATCH, past),
        "past_observed_mask": torch.ones(BATCH, past),
        "past_time_features": torch.empty(BATCH, past, 0),
        "future_values": torch.randn(BATCH, future),
        "future_time_features": torch.empty(BATCH, future, 0),
    }


def _open_detector(model, config):
    inputs = {f"{part}_input_ids": TOKENS for part in ("classes", "tasks")}
    inputs |= {f"{part}_attention_mask": RIGHT for part in ("classes", "tasks")}
    return inputs | {"pixel_values": _pixels(config, BATCH), "classes_structure": torch.ones(BATCH, dtype=torch.long)}


def _patches(model, config):
    """Images of 6 by 6 patches. Half of the first is padding."""
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
    positions[0, 18:] = -1
    return {"pixel_values": torch.rand(BATCH, 36, 3 * config.patch_size**2), "pixel_position_ids": positions}


_BY_CLASS = {
    "(Autoformer|Informer|TimeSeriesTransformer)Model": _series,
    "OmDetTurboForObjectDetection": _open_detector,
    "Gemma4VisionModel": _patches,
    "Qwen.*Omni.*AudioEncoder": lambda model, config: {
        "input_features": torch.randn(config.num_mel_bins, 400),
        "feature_lens": torch.tensor([260, 140]),
    },
    "Dots3NoteAudioModel": lambda model, config: {
        "input_features": torch.randn(2, config.feature_size, 96),
        "chunk_sample_lengths": torch.tensor([96, 48]) * config.hop_length,
    },
    "Phi4MultimodalAudioModel": lambda model, config: {
        "hidden_states": torch.randn(BATCH, 8 * LENGTH, config.input_size),
        "mask": RIGHT.repeat_interleave(8, dim=1),
    },
    "DeepseekOcr2VisionEncoder": lambda model, config: {
        "inputs_embeds": torch.randn(BATCH, LENGTH, config.hidden_size),
        "num_patches": 7,
    },
    "Molmo[23]VisionModel": lambda model, config: {
        "pixel_values": torch.randn(BATCH, len(model.positional_embedding), model.patch_embedding.in_features)
    },
    "ClapModel": lambda model, config: (
        _TEXT | {"input_features": torch.randn(BATCH, 1, 64, config.audio_config.num_mel_bins)}
    ),
    "OneFormerModel": lambda model, config: {
        "pixel_values": torch.randn(BATCH, 3, 64, 64),
        "task_inputs": torch.randn(BATCH, config.task_seq_len),
    },
    "LxmertModel": lambda model, config: (
        _TEXT
        | {
            "visual_feats": torch.randn(BATCH, 7, config.visual_feat_dim),
            "visual_pos": torch.rand(BATCH, 7, config.visual_pos_dim),
        }
    ),
    "SegGptModel": lambda model, config: {
        name: torch.randn(BATCH, 3, 32, 32) for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "TvpModel": lambda model, config: (
        {"input_ids": TOKENS[:1], "pixel_values": torch.randn(1, config.num_frames, 3, 64, 64)}
    ),
    "VibeVoiceAcousticTokenizerEncoderModel": lambda model, config: {"hidden_states": torch.randn(BATCH, 1, 6400)},
    "GlmImageVQVAE": lambda model, config: {"hidden_states": torch.randn(BATCH, config.latent_channels, 4, 4)},
    "Gemma4.*AssistantForCausalLM": _assistant,
    "PI05?ForConditionalGeneration": _robot,
    "(Sam2|Sam3Tracker|EdgeTam)VideoModel": _tracker,
    ".*VideoMemoryAttention": _memory,
    "WeatherNext2Model": _weather,
    "MuseGlimmerAssistantModel": lambda model, config: {
        "noise_embeds": torch.randn(BATCH, LENGTH, config.hidden_size),
        "context_hidden_states": torch.randn(BATCH, 7, model.encoder.fc.in_features),
        "use_cache": True,
    },
    "LiquidCodec(Encoder)?Model": lambda model, config: {"input_features": torch.randn(BATCH, 1923, 64)},
    "LiquidCodecDecoderModel": lambda model, config: {
        "latents": torch.randn(BATCH, model.quantizer_out_proj.in_features, LENGTH)
    },
    "PeAudioVideo(Encoder|Model)": lambda model, config: (
        {"input_values": torch.randn(BATCH, 1, 8000), "pixel_values_videos": torch.randn(BATCH, 4, 3, 64, 64)}
        | ({"input_ids": TOKENS} if hasattr(model, "text_model") else {})
    ),
    "DecisionTransformerModel": _decisions,
    "InstructBlipVideoForConditionalGeneration": _instructblip_video,
    "DepthProModel": lambda model, config: {"pixel_values": torch.randn(1, 3, *[4 * config.patch_size] * 2)},
    "Kosmos2ForConditionalGeneration": lambda model, config: (
        _TEXT
        | {
            "pixel_values": _pixels(config.vision_config, BATCH),
            "image_embeds_position_mask": (_SLOTS // 2 == 2).long(),
        }
    ),
    "Musicgen.*ForConditionalGeneration": lambda model, config: (
        _TEXT | {"decoder_input_ids": TOKENS[:, :7].repeat(config.decoder.num_codebooks, 1)}
    ),
    "VoxtralRealtimeForConditionalGeneration": lambda model, config: (
        _TEXT
        | {"input_features": torch.randn(BATCH, config.audio_config.num_mel_bins, LENGTH * config.audio_length_per_tok)}
    ),
    "VoxtralRealtimeTextModel": lambda model, config: _TEXT | {"t_cond": torch.randn(1, 1, config.hidden_size)},
    "(NeuCodec|Xcodec2)Model": lambda model, config: {
        "input_values": torch.randn(BATCH, 1, LENGTH * config.hop_length),
        "input_features": torch.randn(BATCH, LENGTH, 160),
    },
    "JevForDecision": lambda model, config: {
        "input_ids": TOKENS[:1],
        "marks": torch.tensor([[5, LENGTH]]),
        "num_options": torch.tensor([[2, 2]]),
        "question_type_ids": torch.tensor([[0, 1]]),
    },
    "Inkling2VisionModel": lambda model, config: {
        "pixel_values": torch.randn(PATCHES, *[config.spatial_merge_size * config.patch_size] * 2, 3),
        "image_grid_thw": GRID,
    },
    "Gemma3nAudioEncoder": lambda model, config: {
        "audio_mel": torch.randn(BATCH, LENGTH, config.input_feat_size),
        "audio_mel_mask": RIGHT == 0,
    },
    "Qwen2_5OmniToken2WavDiTModel": lambda model, config: {
        "hidden_states": torch.randn(1, 64, config.mel_dim),
        "condition_vector": torch.randn(1, 64, config.mel_dim),
        "speaker_embedding": torch.randn(1, 64, config.enc_emb_dim),
        "quantized_code": torch.randint(24, (1, 64 // config.repeats)),
        "time_step": torch.tensor(0.5),
    },
}


def known_inputs(model):
    makers = [make for pattern, make in _BY_CLASS.items() if re.fullmatch(pattern, type(model).__name__)]
    return [given for make in makers if (given := make(model, getattr(model, "config", None)))]
