"""Checkpoints with a config and no weight files: random values made on the device, or none on the meta device."""

import json
from pathlib import Path

import torch
import transformers

from examples import tiny_qwen as tiny
from omni.engine.weights import Weights
from stages.qwen.checkpoint import Checkpoint

FULL_SIZE = json.loads(Path(__file__).with_name("qwen3-omni-30b.json").read_text())
PIXELS = {"min_pixels": 3136, "max_pixels": 12_845_056}


def full_size(folder):
    """Qwen3-Omni-30B-A3B's dimensions, with the tiny tokenizer and its ids for text."""
    tokenizer = tiny.make_tokenizer(tiny.Q3)
    tokenizer.save_pretrained(folder)
    config, small = json.loads(json.dumps(FULL_SIZE)), tiny.config_q3(tokenizer).to_dict()
    for own, other in [(config, small), (config["thinker_config"], small["thinker_config"])]:
        own |= {key: other[key] for key in own if key.endswith("_token_id")}
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(tiny.preprocessor_config(tiny.Q3) | PIXELS))
    return folder


def shapes(folder):
    """Each tensor's shape under its name in the released files."""
    with torch.device("meta"):
        model = getattr(transformers, tiny.MODEL_CLASS[tiny.family_of(folder)])(
            transformers.AutoConfig.from_pretrained(folder)
        )
    found = {}
    for name, tensor in model.state_dict().items():
        for inside, stored in [
            ("model.language_model", "model"),
            ("model.visual", "visual"),
            ("model.audio_", "audio_"),
        ]:
            name = name.replace(f"thinker.{inside}", f"thinker.{stored}")
        stem, _, kind = name.rpartition(".experts.")
        if not stem:
            found[name] = tensor.shape
            continue
        parts = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        shape = (tensor.shape[1] // len(parts), tensor.shape[2])
        found |= {f"{stem}.experts.{i}.{part}_proj.weight": shape for i in range(len(tensor)) for part in parts}
    return found


class _RandomWeights(Weights):
    def __init__(self, folder, device, prefix):
        self.device, self._folder, self._prefix = device, folder, prefix
        self._changes = {}
        self._unread = {name.removeprefix(prefix): s for name, s in shapes(folder).items() if name.startswith(prefix)}

    def take(self, name, dtype=None):
        tensor = torch.empty(self._unread.pop(name), dtype=dtype or torch.bfloat16, device=self.device)
        if tensor.is_meta:
            return tensor
        if tensor.ndim == 1:
            return tensor.fill_(name.endswith("weight"))
        # A token must outweigh the layers' branches, or all rows would grow alike and choose the same few experts.
        gain = 0.02 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
        is_table = "embed_tokens" in name or "codec_embedding" in name
        return tensor.normal_(0, 1 if is_table else gain * tensor[0].numel() ** -0.5)


class Hollow(Checkpoint):
    def fetch(self):
        return Path(self.model)

    def weights(self, device):
        return _RandomWeights(self.fetch(), device, f"{self.part}.")
