"""Each Qwen3-Omni stage's peak host memory while it loads, against its tensors: python -m benchmarks.qwen_memory

The widths are the released model's, in bfloat16 on the CPU, with few layers. Linux only.
"""

import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe  # noqa: F401  (not to be counted)

import omni
from benchmarks.qwen import apart
from omni.config import load_config
from omni.models.loading import build_graph
from tests.stages.qwen import hollow

PARTS = {"thinker": "thinker", "talker": "talker", "codec": "code2wav"}


def write(folder: Path) -> None:
    config = json.loads((hollow.full_size(folder) / "config.json").read_text())
    config["thinker_config"]["text_config"]["num_hidden_layers"] = 1
    config["talker_config"]["text_config"]["num_hidden_layers"] = 4
    config["talker_config"]["accept_hidden_layer"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    shapes = hollow.shapes(folder)
    shards = {}
    for part in PARTS.values():
        own = {
            name: torch.full(shape, 0.01, dtype=torch.bfloat16)
            for name, shape in shapes.items()
            if name.startswith(part)
        }
        save_file(own, folder / f"{part}.safetensors")
        shards |= dict.fromkeys(own, f"{part}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_while_loading(folder: Path, stage: str) -> int:
    config = load_config(folder, {f"{stage}.dtype": "bfloat16"})
    spec = build_graph(config).stages[stage]
    before = kilobytes("VmRSS")
    spec.load(omni.StageContext(stage, config.stage(stage), 2, 0))
    return 1024 * (kilobytes("VmHWM") - before)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        apart(write, Path(name))
        for stage, part in PARTS.items():
            size = Path(name, f"{part}.safetensors").stat().st_size
            peak = apart(peak_while_loading, Path(name), stage)
            print(f"{stage:8} {peak / 1e9:.2f} GB for {size / 1e9:.2f} GB of tensors: {peak / size:.2f}x")
