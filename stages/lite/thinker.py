"""A text-only language model, which reads the listener's transcripts in place of the audio."""

from pathlib import Path

import torch
from transformers import AutoConfig

from omni import InvalidRequest, StageContext, Task
from omni.engine.thinker import Thinker
from omni.engine.weights import Weights
from omni.payload import Payload


class ChatThinker(Thinker):
    def __init__(self, context: StageContext, folder: Path) -> None:
        config, weights = AutoConfig.from_pretrained(folder), Weights(folder, torch.device(context.device))
        super().__init__(context, folder, config, weights, qk_norm=config.model_type == "qwen3")

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        heard = iter(inputs.get("transcripts", ()))
        messages = []
        try:
            for turn in inputs["messages"]:
                parts = [part["text"] if part["type"] == "text" else next(heard) for part in turn["content"]]
                messages.append(turn | {"content": "\n".join(filter(None, parts))})
        except (KeyError, TypeError, StopIteration):
            raise InvalidRequest("give messages as the request's `messages`, not among its inputs", "inputs") from None
        self.begin(task, self.encode(task, messages, inputs.get("tools")), inputs)
        return {}
