"""Tiny random-weight Qwen2.5-Omni and Qwen3-Omni checkpoints, to try the pipelines with and to test them.

The architecture is transformers' own; widths, depths and the text vocabulary shrink.
Patch sizes, mel bins, sample rates, upsampling factors and the file layout stay real.
"""

import json
import math
import zlib
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

Q25 = "qwen2_5_omni"
Q3 = "qwen3_omni_moe"
MODEL_CLASS = {Q25: "Qwen2_5OmniForConditionalGeneration", Q3: "Qwen3OmniMoeForConditionalGeneration"}
PROCESSOR_CLASS = {Q25: "Qwen2_5OmniProcessor", Q3: "Qwen3OmniMoeProcessor"}
PATCH = {Q25: 14, Q3: 16}
MARKER_NAMES = (
    "audio_token",
    "image_token",
    "video_token",
    "audio_bos_token",
    "audio_eos_token",
    "vision_bos_token",
    "vision_eos_token",
)
MARKERS = {
    Q25: dict(
        zip(
            MARKER_NAMES,
            (
                "<|AUDIO|>",
                "<|IMAGE|>",
                "<|VIDEO|>",
                "<|audio_bos|>",
                "<|audio_eos|>",
                "<|vision_bos|>",
                "<|vision_eos|>",
            ),
            strict=True,
        )
    ),
    Q3: dict(
        zip(
            MARKER_NAMES,
            (
                "<|audio_pad|>",
                "<|image_pad|>",
                "<|video_pad|>",
                "<|audio_start|>",
                "<|audio_end|>",
                "<|vision_start|>",
                "<|vision_end|>",
            ),
            strict=True,
        )
    ),
}
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
NO_THINKING = (
    "{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
THINKER_WIDTH = 64
TALKER_WIDTH = 48  # unequal on purpose: a skipped projection must fail
Q3_CODEBOOK = 128
Q3_GROUPS = 4  # real: 2048 and 16


# ---------------------------------------------------------------- tokenizer and processor


def chat_template(family):
    m = MARKERS[family]
    slots = {
        kind: m[f"{edge}_bos_token"] + m[f"{kind}_token"] + m[f"{edge}_eos_token"]
        for kind, edge in (("audio", "audio"), ("image", "vision"), ("video", "vision"))
    }
    fallback = ""
    if family == Q25:  # this family adds a system turn when there is none
        fallback = "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}{% endif %}"
    return (
        "{% set slots = "
        + json.dumps(slots)
        + " %}"
        + fallback
        + "{% if tools %}{{ '<|im_start|>system\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}"
        + "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role.replace('tool', 'user') ~ '\\n' }}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{{ part.text if part.type == 'text' else slots[part.type] }}"
        "{% endfor %}{% endif %}"
        "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}" + (NO_THINKING if family == Q3 else "")
    )


def make_tokenizer(family):
    """Byte-level BPE in which each role name is ONE token (Qwen3's talker relies on that)."""
    vocab = {ch: i for i, ch in enumerate(sorted(ByteLevel.alphabet()))}
    merges = []
    for role in ("assistant", "system", "user"):
        for n in range(1, len(role)):
            merges.append((role[:n], role[n]))
            vocab[role[: n + 1]] = len(vocab)
    specials = CONTROL + list(MARKERS[family].values())
    for token in specials:
        vocab[token] = len(vocab)
    tok = tf.Qwen2Tokenizer(
        vocab=vocab,
        merges=merges,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token=None,
        extra_special_tokens=specials,
        **MARKERS[family],
    )
    tok.chat_template = chat_template(family)
    assert len(tok.encode("<|im_start|>assistant\n")) == 3
    return tok


def preprocessor_config(family):
    """One flat file for audio, image and video, as the released checkpoints have it."""
    cell = (2 * PATCH[family]) ** 2
    return {
        "processor_class": PROCESSOR_CLASS[family],
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "n_fft": 400,
        "hop_length": 160,
        "sampling_rate": 16000,
        "n_samples": 4_800_000,  # with no chunk_length, so transformers takes 30 s
        **({"chunk_length": 30} if family == Q25 else {}),  # real: 300 s
        "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": PATCH[family],
        "merge_size": 2,
        "temporal_patch_size": 2,
        "min_pixels": 4 * cell,
        "max_pixels": 64 * cell,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }


class FrameVideoProcessor:
    """Video patches without torchvision: run frames through the PIL image processor and pair them.

    Takes already sampled frames. The pixel budget is the image processor's, not the (larger)
    video default that the Omni processor passes in, which keeps test prompts short.
    """

    model_input_names = ["pixel_values_videos", "video_grid_thw"]

    def __init__(self, images):
        self.images = images
        self.merge_size = images.merge_size
        self.temporal_patch_size = images.temporal_patch_size

    def __call__(self, videos, **_):
        span = self.temporal_patch_size
        area = self.images.patch_size**2
        rows = []
        grids = []
        for video in videos:
            frames = list(video)
            frames += frames[-1:] * (-len(frames) % span)
            out = self.images(images=frames, return_tensors="pt")
            _, h, w = out["image_grid_thw"][0].tolist()
            # a still image is stored `span` times; keep one copy and put neighbouring frames there
            stills = out["pixel_values"].view(-1, span, h * w, 3, span, area)[..., 0, :]
            rows.append(stills.permute(0, 2, 3, 1, 4).reshape(-1, 3 * span * area))
            grids.append([len(frames) // span, h, w])
        return {"pixel_values_videos": torch.cat(rows), "video_grid_thw": torch.tensor(grids)}


def family_of(path):
    return json.loads((Path(path) / "config.json").read_text())["model_type"]


def load_processor(path):
    """transformers' Omni processor with the torchvision-only video part swapped out."""
    base = getattr(tf, PROCESSOR_CLASS[family_of(path)])

    class Processor(base):
        def check_argument_for_proper_class(self, name, value):
            if name != "video_processor":
                return super().check_argument_for_proper_class(name, value)
            return None

    images = tf.Qwen2VLImageProcessorPil.from_pretrained(path)
    tok = tf.AutoTokenizer.from_pretrained(path)
    tok.chat_template = json.loads(Path(path, "chat_template.json").read_text())["chat_template"]
    return Processor(
        image_processor=images,
        video_processor=FrameVideoProcessor(images),
        tokenizer=tok,
        feature_extractor=tf.WhisperFeatureExtractor.from_pretrained(path),
        chat_template=tok.chat_template,
    )


# ---------------------------------------------------------------- configs


def decoder(width, layers, mrope=None, **extra):
    rope = {"rope_type": "default", "rope_theta": 100.0}  # low theta: all three M-RoPE axes matter
    if mrope:
        rope["mrope_section"] = mrope  # must sum to head_dim / 2
    return dict(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_parameters=rope,
        **extra,
    )


def token_ids(tok):
    return {
        "audio_start_token_id": tok.audio_bos_token_id,
        "audio_end_token_id": tok.audio_eos_token_id,
        "vision_start_token_id": tok.vision_bos_token_id,
        "vision_end_token_id": tok.vision_eos_token_id,
    }


AUDIO_TOWER = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "output_dim": THINKER_WIDTH,
}
VISION_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": THINKER_WIDTH}


def config_q25(tok):
    idx = tok.convert_tokens_to_ids
    ids = dict(
        token_ids(tok),
        audio_token_index=tok.audio_token_id,
        image_token_index=tok.image_token_id,
        video_token_index=tok.video_token_id,
    )
    return tf.Qwen2_5OmniConfig(
        thinker_config=dict(
            ids,
            user_token_id=idx("user"),
            eos_token_id=tok.eos_token_id,
            pad_token_id=tok.pad_token_id,
            text_config=decoder(THINKER_WIDTH, 3, [2, 3, 3], vocab_size=len(tok), tie_word_embeddings=False),
            audio_config=dict(AUDIO_TOWER),
            vision_config=dict(VISION_TOWER, depth=2, fullatt_block_indexes=[1], window_size=56),
        ),
        # The codec vocabulary keeps its real size and ids: generate() has 8292 and 8294 as defaults.
        talker_config=decoder(
            TALKER_WIDTH,
            2,
            [2, 3, 3],
            embedding_size=THINKER_WIDTH,
            **ids,
            tts_text_start_token_id=idx("<tts_text_bos>"),
            tts_text_end_token_id=idx("<tts_text_eod>"),
            tts_text_pad_token_id=idx("<tts_pad>"),
        ),
        token2wav_config={
            # like the real one: two layers look one block back, one looks one block ahead
            "dit_config": {
                "hidden_size": 32,
                "num_hidden_layers": 3,
                "num_attention_heads": 2,
                "head_dim": 16,
                "emb_dim": 16,
                "look_backward_layers": [0, 2],
                "look_ahead_layers": [1],
                "enc_dim": 8,
                "enc_channels": [8, 8, 8, 8, 24],
                "enc_attention_channels": 4,
                "enc_se_channels": 4,
            },
            "bigvgan_config": {
                "upsample_initial_channel": 128,
                "resblock_kernel_sizes": [3],
                "resblock_dilation_sizes": [[1, 3, 5]],
            },
        },
    )


def config_q3(tok):
    idx = tok.convert_tokens_to_ids
    ids = dict(
        token_ids(tok),
        audio_token_id=tok.audio_token_id,
        image_token_id=tok.image_token_id,
        video_token_id=tok.video_token_id,
        position_id_per_seconds=13,
    )
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    base = Q3_CODEBOOK  # the reference treats the last 1024 talker ids as control ids
    return tf.Qwen3OmniMoeConfig(
        im_start_token_id=idx("<|im_start|>"),
        im_end_token_id=idx("<|im_end|>"),
        tts_pad_token_id=idx("<tts_pad>"),
        tts_bos_token_id=idx("<tts_text_bos>"),
        tts_eos_token_id=idx("<tts_text_eod>"),
        system_token_id=idx("system"),
        user_token_id=idx("user"),
        assistant_token_id=idx("assistant"),
        thinker_config=dict(
            ids,
            user_token_id=idx("user"),
            text_config=decoder(THINKER_WIDTH, 4, [4, 2, 2], vocab_size=len(tok), **moe),
            audio_config=dict(AUDIO_TOWER, downsample_hidden_size=8),
            vision_config=dict(VISION_TOWER, depth=3, deepstack_visual_indexes=[0, 1], num_position_embeddings=64),
        ),
        talker_config=dict(
            ids,
            thinker_hidden_size=THINKER_WIDTH,
            num_code_groups=Q3_GROUPS,
            spatial_merge_size=2,
            accept_hidden_layer=3,  # like the real 24 of 48: after deepstack, before the last layer
            codec_pad_id=base + 100,
            codec_bos_id=base + 101,
            codec_eos_token_id=base + 102,
            codec_nothink_id=base + 107,
            codec_think_bos_id=base + 108,
            codec_think_eos_id=base + 109,
            speaker_id={"chelsie": base + 253, "ethan": base + 254, "aiden": base + 255},
            text_config=decoder(
                TALKER_WIDTH, 2, [4, 2, 2], vocab_size=base + 1024, shared_expert_intermediate_size=32, **moe
            ),
            code_predictor_config=decoder(TALKER_WIDTH, 2, vocab_size=base, num_code_groups=Q3_GROUPS),
        ),
        # 2 layers of window 16 reach past the reference's 25 frames of context, as the real 8 of 72 do
        code2wav_config={
            "codebook_size": base,
            "num_quantizers": Q3_GROUPS,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "sliding_window": 16,
            "decoder_dim": 64,
        },
    )


# ---------------------------------------------------------------- weights


GAINS = {  # first match wins
    "audio_tower.conv": 2.5,  # or the position table drowns the sound and every clip gets the same reply
    "q_proj": 2.5,  # sharp attention: replies depend on the prompt and on positions, and rarely loop
    "conv_pre": 12.0,  # BigVGAN squeezes its mel input into a narrow range first
    "bigvgan_model.ups": 0.8,
    "bigvgan_model": 0.3,  # residual branches and output, damped or the audio clips at +-1
    "block.1.conv": 0.7,  # Code2Wav's upsampling convolutions
    "code2wav.decoder": 0.4,
}


def noise(seed, name, *shape):
    gen = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    return torch.randn(shape, generator=gen)


@torch.no_grad()
def randomise(model, seed):
    """Give every parameter a unit-gain value, so that no part of the model can be dropped unnoticed."""
    for name, p in model.named_parameters():
        owner_name, _, leaf = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        z = noise(seed, name, *p.shape)
        if isinstance(owner, nn.Embedding):
            p.copy_(z)
        elif p.ndim == 1:  # norm weights near 1, layer scales near 0.5, biases and snake terms near 0
            centre = {"weight": 1.0, "scale": 0.5, "gamma": 0.5}.get(leaf, 0.0)
            p.copy_((GAINS["q_proj"] if "q_norm" in name else centre) + 0.1 * z)
        else:
            if isinstance(owner, nn.ConvTranspose1d):
                fan_in = p.shape[0] * p.shape[2] / owner.stride[0]
            elif isinstance(owner, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
                fan_in = p[0].numel()
            else:  # linear layers, routers, fused experts
                fan_in = p.shape[-1]
            gain = next((g for part, g in GAINS.items() if part in name), 1.0)
            if isinstance(owner, nn.Conv1d) and (p.shape[0] == 1 or "conv_pre" in name):  # pass no DC offset
                z -= z.mean(-1, keepdim=True)
            p.copy_(z * gain / math.sqrt(fan_in))


@torch.no_grad()
def shape_head(head, ordinary, eos, eos_gain):
    """Spread the logits, keep control ids out of the top-k, and make EOS likely enough to occur."""
    w = head.weight
    w *= 3.0
    eos_row = w[eos] * eos_gain
    w[ordinary:] = 0.0
    w[eos] = eos_row


def build(family, path, seed=0, shard_size="1MB", resize=None, dtype=torch.float32):
    """`resize` may change the config, as a dict, before the model is made."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    tok = make_tokenizer(family)
    config = config_q25(tok) if family == Q25 else config_q3(tok)
    if resize:
        config = type(config)(**resize(config.to_dict()))
    model = getattr(tf, MODEL_CLASS[family])(config).eval()
    randomise(model, seed)
    shape_head(model.thinker.lm_head, tok.convert_tokens_to_ids(CONTROL[0]), tok.eos_token_id, 2.0)
    talker = config.talker_config
    if family == Q25:
        shape_head(model.talker.codec_head, 8192, talker.tts_codec_end_token_id, 1.8)
        speakers = {
            name: {
                "bos_token": tok.convert_tokens_to_ids(name[0]),
                "cond": noise(seed, name + "/cond", 1, 192),
                "ref_mel": noise(seed, name + "/mel", 1, 40, 80),
            }
            for name in ("Chelsie", "Ethan")
        }
        torch.save(speakers, path / "spk_dict.pt")
        with torch.no_grad():  # the vocoder clamps log-mels above about 2.3; centre them well below
            model.token2wav.code2wav_dit_model.proj_out.bias -= 4.0
    else:
        shape_head(model.talker.codec_head, config.code2wav_config.codebook_size, talker.codec_eos_token_id, 1.4)
    model.to(dtype).save_pretrained(path, max_shard_size=shard_size)
    tok.save_pretrained(path)
    (path / "preprocessor_config.json").write_text(json.dumps(preprocessor_config(family), indent=1))
    respell(family, path)
    return model


# ---------------------------------------------------------------- the released files' quirks


def respell(family, path):
    """The released files were written by transformers 4, and differ from what it writes today."""
    config = json.loads((path / "config.json").read_text(), object_hook=with_rope_scaling)
    (path / "config.json").write_text(json.dumps(config, indent=1))
    (path / "generation_config.json").write_text("{}")  # names no end token
    template = path / "chat_template.jinja"
    (path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    if family == Q3:
        split_tokenizer(path)
    else:
        add_surplus_tensor(path)


def with_rope_scaling(section):
    if "mrope_section" not in (section.get("rope_parameters") or {}):
        return section
    rope = section.pop("rope_parameters")
    return section | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "default"}}


def split_tokenizer(path):
    """Into vocab.json and merges.txt, with no tokenizer.json."""
    whole = json.loads((path / "tokenizer.json").read_text())
    (path / "tokenizer.json").unlink()
    added = {token.pop("id"): token for token in whole["added_tokens"]}
    vocab = {token: index for token, index in whole["model"]["vocab"].items() if index not in added}
    merges = ["#version: 0.2", *map(" ".join, whole["model"]["merges"])]
    (path / "vocab.json").write_text(json.dumps(vocab))
    (path / "merges.txt").write_text("\n".join(merges) + "\n", "utf-8")
    settings = json.loads((path / "tokenizer_config.json").read_text())
    (path / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))


def add_surplus_tensor(path):
    """A rotary table, which follows from the config."""
    name = "token2wav.code2wav_dit_model.rotary_embed.inv_freq"
    index = path / "model.safetensors.index.json"
    shard = max(path.glob("*.safetensors"))
    save_file(load_file(shard) | {name: torch.ones(8)}, shard, {"format": "pt"})
    if index.exists():
        listed = json.loads(index.read_text())
        listed["weight_map"][name] = shard.name
        index.write_text(json.dumps(listed))
