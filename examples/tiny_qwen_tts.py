"""Random-weight Qwen3-TTS checkpoints, to try the pipeline with, to test it and to time it. They make noise.

    python -m examples.tiny_qwen_tts FOLDER [base|custom_voice|voice_design] [tiny|narrow|mid|full]

`full` has the shapes of the released 1.7B models. Rates, upsampling, file layout and names are real at every size.
"""

import json
import math
import sys
import zlib
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet, Qwen2_5OmniDiTConfig
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni_modeling

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
# Each role is one token, as in the real vocabulary. The others make a text's tokens depend on where it is cut.
WORDS = ["assistant", "user", "Ġthe", "Ġand", "ing", "'s", "ĠĠ", "ĊĊ", ".Ċ", "..", "Hello"]
# Decoders are (layers, width, MLP, heads, KV heads, head_dim). `narrow` has the 0.6B's lack of a projection.
TINY = {"talker": (2, 48, 96, 4, 2, 16), "predictor": (2, 32, 64, 4, 2, 16), "codec": (2, 24, 48, 2, 2, 16)}
TINY |= {"codes": 128, "groups": 4, "words": 64, "latent": 40, "codebook": 16, "channels": 64, "window": 8}
FULL = {
    "talker": (28, 2048, 6144, 16, 8, 128),
    "predictor": (5, 1024, 3072, 16, 8, 128),
    "codec": (8, 512, 1024, 16, 16, 64),
}
FULL |= {"codes": 2048, "groups": 16, "words": 2048, "latent": 1024, "codebook": 512, "channels": 1536, "window": 72}
MID = FULL | {
    "talker": (12, 512, 1536, 8, 4, 64),
    "predictor": (5, 256, 768, 4, 2, 64),
    "codec": (8, 256, 512, 4, 4, 64),
}
MID |= {"words": 512, "latent": 512, "codebook": 256, "channels": 384}
SIZES = {"tiny": TINY, "narrow": TINY | {"predictor": TINY["talker"]}, "mid": MID, "full": FULL}


def write(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_tokenizer(folder):
    vocab = {char: at for at, char in enumerate(sorted(ByteLevel.alphabet()))}
    merges = ["#version: 0.2"]
    for start in (word[:n] for word in WORDS for n in range(2, len(word) + 1)):
        if start not in vocab:
            vocab[start] = len(vocab)
            merges.append(f"{start[:-1]} {start[-1]}")
    added = {token: at for at, token in enumerate(SPECIALS, len(vocab))}
    write(folder / "vocab.json", vocab)
    (folder / "merges.txt").write_text("\n".join(merges) + "\n", "utf-8")
    listed = {at: {"content": token, "special": True, "normalized": False} for token, at in added.items()}
    roles = {"bos_token": None, "unk_token": None, "eos_token": SPECIALS[2], "pad_token": SPECIALS[0]}
    write(
        folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed} | roles
    )
    write(folder / "preprocessor_config.json", {"processor_class": "Qwen3TTSProcessor"})
    return vocab | added


def decoder(shape, **more):
    names = ["num_hidden_layers", "hidden_size", "intermediate_size"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    usual = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 32768, "attention_bias": False}
    return dict(zip(names, shape, strict=True)) | usual | more


def configs(ids, kind, size):
    s = SIZES[size]
    small = size in ("tiny", "narrow")
    shift = s["codes"] - 2048  # the control ids follow the codes

    def shifted(**real):
        return {name: value + shift for name, value in real.items()}

    speakers = shifted(vivian=3065, ryan=3061, eric=2875) if kind == "custom_voice" else {}
    talker = decoder(s["talker"], vocab_size=s["codes"] + 1024, num_code_groups=s["groups"], spk_id=speakers)
    talker |= shifted(codec_pad_id=2148, codec_bos_id=2149, codec_eos_token_id=2150, codec_think_id=2154)
    talker |= shifted(codec_nothink_id=2155, codec_think_bos_id=2156, codec_think_eos_id=2157)
    pairs = talker["head_dim"] // 2
    talker |= {
        "text_vocab_size": 151_936 if size == "full" else len(ids),
        "text_hidden_size": s["words"],
        "rope_scaling": {"interleaved": True, "mrope_section": [pairs // 2, pairs // 4, pairs // 4], "type": "default"},
        "code_predictor_config": decoder(s["predictor"], vocab_size=s["codes"], num_code_groups=s["groups"]),
        "codec_language_id": shifted(english=2050, german=2053, chinese=2055, sichuan_dialect=2062),
        "spk_is_dialect": {name: name == "eric" and "sichuan_dialect" for name in speakers},
    }
    top = {"model_type": "qwen3_tts", "tokenizer_type": "qwen3_tts_tokenizer_12hz", "tts_model_type": kind}
    top |= {"tts_model_size": "0b6" if size == "narrow" else "1b7", "talker_config": talker}
    names = ["im_start", "im_end", "tts_pad", "tts_bos", "tts_eos"]
    top |= {f"{name}_token_id": ids[token] for name, token in zip(names, SPECIALS[1:], strict=True)}
    if kind == "base":
        narrow = {"enc_channels": [16] * 4 + [48], "enc_attention_channels": 8, "enc_se_channels": 8} if small else {}
        top["speaker_encoder_config"] = {"enc_dim": talker["hidden_size"], "sample_rate": 24_000} | narrow

    mimi = {"codebook_size": s["codes"], "num_quantizers": 2 * s["groups"], "sliding_window": 250}
    if small:
        mimi |= {
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_filters": 4,
            "upsample_groups": 32,
        }
        mimi |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        mimi |= {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
    back = decoder(s["codec"], rope_theta=1e4, rms_norm_eps=1e-5, codebook_size=s["codes"], num_quantizers=s["groups"])
    back |= {"latent_dim": s["latent"], "codebook_dim": s["codebook"], "decoder_dim": s["channels"]}
    back |= {"sliding_window": s["window"], "upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2]}
    codec = {"model_type": "qwen3_tts_tokenizer_12hz", "encoder_config": mimi, "decoder_config": back}
    return top, codec | {"encoder_valid_num_quantizers": s["groups"]}


def layers(section, scaled=False):
    """transformers' Qwen3 has the same layers, but for the codec's scales in place of norms on queries and keys."""
    model = tf.Qwen3Model(tf.Qwen3Config(**{key: value for key, value in section.items() if "rope" not in key}))
    del model.embed_tokens
    for layer in model.layers if scaled else ():
        del layer.self_attn.q_norm, layer.self_attn.k_norm
        for name in ("self_attn_layer_scale", "mlp_layer_scale"):
            setattr(layer, name, nn.ParameterDict({"scale": torch.empty(section["hidden_size"])}))
    return model


def talker_modules(top):
    own = top["talker_config"]
    inner = own["code_predictor_config"]
    width = own["hidden_size"]
    words = own["text_hidden_size"]
    modules = {
        "model": layers(own),
        "model.text_embedding": nn.Embedding(own["text_vocab_size"], words),
        "model.codec_embedding": nn.Embedding(own["vocab_size"], width),
        "text_projection.linear_fc1": nn.Linear(words, words),
        "text_projection.linear_fc2": nn.Linear(words, width),
        "codec_head": nn.Linear(width, own["vocab_size"], bias=False),
        "code_predictor.model": layers(inner),
    }
    for i in range(own["num_code_groups"] - 1):
        modules[f"code_predictor.model.codec_embedding.{i}"] = nn.Embedding(inner["vocab_size"], width)
        modules[f"code_predictor.lm_head.{i}"] = nn.Linear(inner["hidden_size"], inner["vocab_size"], bias=False)
    if inner["hidden_size"] != width:
        modules["code_predictor.small_to_mtp_projection"] = nn.Linear(width, inner["hidden_size"])
    modules = {f"talker.{name}": module for name, module in modules.items()}
    if stated := top.get("speaker_encoder_config"):
        usual = {"mel_dim": 128, "enc_channels": [512] * 4 + [1536], "enc_res2net_scale": 8}
        usual |= {"enc_attention_channels": 128, "enc_se_channels": 128}
        modules["speaker_encoder"] = ECAPA_TimeDelayNet(Qwen2_5OmniDiTConfig(**usual | stated))
    return modules


def codec_modules(codec):
    own = codec["decoder_config"]
    mimi = tf.MimiModel(tf.MimiConfig(**codec["encoder_config"]))
    latent = own["latent_dim"]
    width = own["hidden_size"]
    book = own["codebook_dim"]
    shape = {name: own[name] for name in ("decoder_dim", "upsample_rates", "upsampling_ratios")}
    sound = omni_modeling.Qwen3OmniMoeCode2Wav(omni_modeling.Qwen3OmniMoeCode2WavConfig(hidden_size=latent, **shape))
    modules = {
        "encoder.encoder": mimi.encoder.encoder_seanet,
        "encoder.encoder_transformer": mimi.encoder.encoder_transformer,
        "encoder.downsample": mimi.encoder.downsample,
        "encoder.quantizer": mimi.quantizer,
        "decoder.pre_conv.conv": nn.Conv1d(book, latent, 3),
        "decoder.pre_transformer": layers(own, scaled=True),
        "decoder.pre_transformer.input_proj": nn.Linear(latent, width),
        "decoder.pre_transformer.output_proj": nn.Linear(width, latent),
        "decoder.upsample": sound.upsample,
        "decoder.decoder": sound.decoder,
    }
    for half, count in (("first", 1), ("rest", own["num_quantizers"] - 1)):
        modules[f"decoder.quantizer.rvq_{half}.input_proj"] = nn.Conv1d(book, book // 2, 1, bias=False)
        modules[f"decoder.quantizer.rvq_{half}.output_proj"] = nn.Conv1d(book // 2, book, 1, bias=False)
        for i in range(count):
            table = torch.empty(own["codebook_size"], book // 2)
            both = nn.ParameterDict({"embedding_sum": table, "cluster_usage": table[:, 0]})
            modules[f"decoder.quantizer.rvq_{half}.vq.layers.{i}._codebook"] = both
    return modules


def random_tensor(name, shape, owner):
    """None is all 0 or all 1, so that leaving one out shows."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    last = name.rpartition(".")[2]
    if last in ("bias", "alpha", "beta"):
        return noise * (0.02 if last == "bias" else 0.2)
    if len(shape) < 2:
        return noise * 0.1 + (0.5 if last in ("scale", "gamma") else 1)
    if isinstance(owner, nn.Embedding) or last.endswith("_sum"):
        return noise
    fan_in = shape[0] * shape[2] / owner.stride[0] if isinstance(owner, nn.ConvTranspose1d) else math.prod(shape[1:])
    gain = 10 if name == "encoder.encoder.layers.0.conv.weight" else 1  # speech is quiet, and its codes must vary
    if name.startswith("decoder.decoder."):  # the sound must stay inside the clamp, which would hide mistakes
        gain = 0.3 if ".conv2." in name else 0.03 if shape[0] == 1 else 1
    return noise.mul_(gain / math.sqrt(fan_in))


def build(folder, kind="custom_voice", size="tiny"):
    (inner := Path(folder, "speech_tokenizer")).mkdir(parents=True, exist_ok=True)
    top, codec = configs(write_tokenizer(folder := inner.parent), kind, size)
    sampling = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}
    sampling |= {f"subtalker_{name}": value for name, value in sampling.items()}
    write(folder / "generation_config.json", sampling | {"do_sample": True, "repetition_penalty": 1.05})
    write(
        inner / "preprocessor_config.json",
        {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24_000},
    )
    stored = torch.bfloat16 if size in ("mid", "full") else torch.float32
    for place, config, make, dtype in [
        (folder, top, talker_modules, stored),
        (inner, codec, codec_modules, torch.float32),
    ]:
        write(place / "config.json", config)
        with torch.device("meta"):
            modules = make(config)
        tensors = {}
        for prefix, module in modules.items():
            for name, blank in module.state_dict().items():
                owner = module.get_submodule(name.rpartition(".")[0])
                tensors[f"{prefix}.{name}"] = random_tensor(f"{prefix}.{name}", blank.shape, owner).to(dtype)
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return folder


if __name__ == "__main__":
    print(build(*sys.argv[1:]))
