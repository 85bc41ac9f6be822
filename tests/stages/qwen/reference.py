"""transformers' `generate` for the Qwen omni models, repaired, as the oracle."""

import torch
import transformers as tf

from examples.tiny_qwen import MODEL_CLASS, Q3, Q25, family_of


def keep_talker_mask(_, args, kwargs):
    if kwargs.get("attention_mask") is None:
        fed = kwargs["inputs_embeds"] if kwargs.get("inputs_embeds") is not None else kwargs["input_ids"]
        past = kwargs["cache"].get_seq_length() if kwargs.get("cache") is not None else 0
        kwargs["attention_mask"] = fed.new_ones((fed.shape[0], past + fed.shape[1]), dtype=torch.long)
    return args, kwargs


def load_model(path, repair=True, **kwargs):
    """Load the reference. `repair` works around two transformers 5.27.1 bugs that also hit the real weights."""
    family = family_of(path)
    model = getattr(tf, MODEL_CLASS[family]).from_pretrained(path, **kwargs)
    if repair and family == Q3:
        # For audio plus image/video the talker reads config.audio_config, which it lacks, and crashes.
        model.talker.config.audio_config = model.config.thinker_config.audio_config
    if repair and family == Q25:
        # generate() discards an all-ones mask, and without a mask the talker SILENTLY skips both its
        # M-RoPE positions and the codec pad/BOS embeddings. Padded batches keep them; so must we.
        model.talker.register_forward_pre_hook(keep_talker_mask, with_kwargs=True)
    return model.eval()


def reference(model, inputs, eos_id, text_tokens=12, talker_tokens=24, noise_seed=0, **kwargs):
    """Greedy `generate` for one request. Returns (new text ids, codes, 1-D waveform).

    `generate` does not return the codes, so they are read off the codec's input.
    Codes are [frames] for Qwen2.5 and [groups, frames] for Qwen3.
    """
    seen = []
    inputs = dict(inputs)
    if hasattr(model, "token2wav"):
        for key in ("pixel_values", "pixel_values_videos"):
            if key in inputs:  # transformers 5.27.1 bug: unprefixed, these also reach the talker, which rejects them
                inputs["thinker_" + key] = inputs.pop(key)

        def on_codes(_, args):
            seen.append(args[0][0].clone())
            torch.manual_seed(noise_seed)  # Token2Wav draws its start noise from the global generator

        undo = model.token2wav.register_forward_pre_hook(on_codes).remove
    else:
        decode = model.code2wav.chunked_decode
        model.code2wav.chunked_decode = lambda codes, **kw: (seen.append(codes[0].clone()), decode(codes, **kw))[1]
        undo = lambda: delattr(model.code2wav, "chunked_decode")  # noqa: E731
    options = {
        "thinker_do_sample": False,
        "talker_do_sample": False,
        "thinker_eos_token_id": eos_id,
        "thinker_max_new_tokens": text_tokens,
        "talker_max_new_tokens": talker_tokens,
    }
    try:
        ids, wav = model.generate(**inputs, **{**options, **kwargs})
    finally:
        undo()
    return ids[0, inputs["input_ids"].shape[1] :], seen[0], wav.reshape(-1)
