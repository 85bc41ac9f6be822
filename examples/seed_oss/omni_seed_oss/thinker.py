"""The engine brings batching, the caches, sampling and recovery. A family reads its weights and makes its prompt."""

from pathlib import Path

import torch
from transformers import AutoConfig

import omni
from omni.engine import Thinker, Weights


class SeedOssThinker(Thinker):
    def __init__(self, context: omni.StageContext, folder: Path) -> None:
        weights = Weights(folder, torch.device(context.device))
        super().__init__(context, folder, AutoConfig.from_pretrained(folder), weights)

    def prepare(self, task: omni.Task, inputs: omni.Payload) -> omni.Payload:
        messages = omni.transcribed(inputs["messages"], inputs.get("transcripts", ()))
        self.begin(task, self.encode(task, messages, tools=None), inputs)
        return {}
