"""Checkpoints with a config and no weight files: random values made on the device, or none on the meta device."""

import json
import re
from pathlib import Path

import torch
import transformers

from examples import tiny_qwen as tiny
from omni.engine.model.weights import Weights
from omni.models.quantization import scheme_of
from stages.qwen.omni.checkpoint import OmniCheckpoint

FULL_SIZE = json.loads(Path(__file__).with_name("qwen3-omni-30b.json").read_text())
PIXELS = {"min_pixels": 3136, "max_pixels": 12_845_056}


def full_size(folder):
    """Qwen3-Omni-30B-A3B's dimensions, with the tiny tokenizer and its ids for text."""
    tokenizer = tiny.make_tokenizer(tiny.Q3)
    tokenizer.save_pretrained(folder)
    config = json.loads(json.dumps(FULL_SIZE))
    small = tiny.config_q3(tokenizer).to_dict()
    for own, other in [(config, small), (config["thinker_config"], small["thinker_config"])]:
        own |= {key: other[key] for key in own if key.endswith("_token_id")}
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(tiny.preprocessor_config(tiny.Q3) | PIXELS))
    return folder


def seven_billion(folder):
    """Qwen2.5-Omni-7B's dimensions, likewise."""

    def resize(config):
        thinker = config["thinker_config"]
        real = transformers.Qwen2_5OmniConfig().to_dict()
        thinker |= {key: real["thinker_config"][key] for key in ("text_config", "audio_config", "vision_config")}
        thinker["vision_config"] |= {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        thinker["text_config"]["rope_parameters"] = rope
        talker = {"hidden_size": 896, "embedding_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 24}
        talker |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 128, "rope_parameters": rope}
        talker |= {"layer_types": None, "max_position_embeddings": 32768}
        del config["talker_config"]["rope_scaling"]
        return config | {
            "talker_config": config["talker_config"] | talker,
            "token2wav_config": real["token2wav_config"],
        }

    tiny.build(tiny.Q25, folder)
    for path in Path(folder).glob("*.safetensors*"):
        path.unlink()
    (path := Path(folder, "config.json")).write_text(json.dumps(resize(json.loads(path.read_text()))))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(tiny.preprocessor_config(tiny.Q25) | PIXELS))
    return folder


def quantized(folder, scheme):
    """Give the config a quantized thinker, and list its tensors as a checkpoint's index does."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": scheme}))
    names = dict.fromkeys(tensors(folder), "absent.safetensors")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def tensors(folder):
    """On the meta device, but for those whose values are read while loading. Quantized ones have 4 bits."""
    found = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes(folder).items()}
    scheme = scheme_of("", json.loads(Path(folder, "config.json").read_text()))
    for name in [name for name in found if scheme and re.match(r"thinker\.model\.layers.*_proj\.weight", name)]:
        outputs, inputs = (weight := found.pop(name)).shape
        words = weight.int()
        scales = weight.new_empty(outputs, inputs // scheme.group)
        if scheme.symmetric:  # compressed-tensors
            own = {"weight_packed": words[:, ::8], "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
        else:  # AWQ
            own = {"qweight": words[::8].T, "scales": scales.T, "qzeros": torch.zeros(scales[::8].T.shape).int()}
        found |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
    return found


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
        self.device = device
        self._folder = folder
        self._prefix = prefix
        self._changes = {}
        self._unread = {name.removeprefix(prefix): t for name, t in tensors(folder).items() if name.startswith(prefix)}
        self.scheme = scheme_of("", json.loads(Path(folder, "config.json").read_text()))

    def _shape(self, name):
        return self._unread[name].shape

    def _take(self, name, dtype, cut):
        if not (stored := cut.of(self._unread.pop(name))).is_meta:
            return stored
        tensor = torch.empty(stored.shape, dtype=dtype or stored.dtype, device=self.device)
        if tensor.is_meta:
            return tensor
        if tensor.ndim == 1:
            return tensor.fill_(name.endswith("weight"))
        # A token must outweigh the layers' branches, or all rows would grow alike and choose the same few experts.
        gain = 0.02 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
        is_table = "embed_tokens" in name or "codec_embedding" in name
        return tensor.normal_(0, 1 if is_table else gain * tensor[0].numel() ** -0.5)


class Hollow(OmniCheckpoint):
    def fetch(self):
        return Path(self.model)

    def weights(self, device):
        return _RandomWeights(self.fetch(), device, f"{self.part}.")
