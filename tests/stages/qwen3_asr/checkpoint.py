"""A tiny random Qwen3-ASR that writes letters and spaces, and transformers' replies on it."""

import functools

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.omni.engine.checkpoints import CONTROLS

AUDIO = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build(folder):
    vocabulary = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), *CONTROLS, *AUDIO.values()])}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], eos_token=CONTROLS[2], extra_special_tokens=AUDIO)
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.add_tokens(["<asr_text>"])
    extractor = transformers.Qwen3ASRFeatureExtractor(feature_size=32)
    transformers.Qwen3ASRProcessor(extractor, tokenizer, TEMPLATE).save_pretrained(folder)
    encoder = {"num_mel_bins": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    encoder |= {"d_model": 16, "output_dim": 64, "downsample_hidden_size": 4}
    decoder = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    decoder |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
    config = transformers.Qwen3ASRConfig(
        audio_config=encoder,
        text_config=decoder,
        audio_token_id=vocabulary[AUDIO["audio_token"]],
        eos_token_id=[vocabulary[CONTROLS[0]], tokenizer.eos_token_id],
        pad_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
    )
    model = transformers.Qwen3ASRForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.3 * noise if "norm" in name and "weight" in name else 0.2 * noise
    gains = torch.zeros(len(tokenizer), 1)
    gains[tokenizer.encode("abcdefghijklmnopqrstuvwxyz")] = 1
    gains[tokenizer.encode(" ")] = 2.5
    gains[tokenizer.eos_token_id] = 0.8
    model.lm_head.weight.data *= gains
    model.save_pretrained(folder)
    return folder


@functools.cache
def _oracle(folder):
    model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(folder).eval()
    return transformers.AutoProcessor.from_pretrained(folder), model


def reference(folder, samples, forced="", **hints):
    """The words after the `forced` ones, as they are written, within the listener's limit on their count."""
    processor, model = _oracle(folder)
    (text,) = processor.apply_transcription_request(samples, tokenize=False, **hints)
    inputs = processor(text + forced, samples)
    most = 8 + 16 * -(-len(samples) // 16_000)
    tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True)


def parsed(folder, words):
    return _oracle(folder)[0].extract_transcription("<asr_text>" + words)
