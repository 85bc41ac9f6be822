"""Drawn pictures, and SmolVLM in transformers."""

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from omni.models import hub

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def disc(colour, size=(640, 480), shift=0):
    picture = Image.new("RGB", size, "white")
    (x, y) = (size[0] / 2 + shift, size[1] / 2)
    radius = min(size) / 3
    ImageDraw.Draw(picture).ellipse([x - radius, y - radius, x + radius, y + radius], colour)
    return np.asarray(picture)


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


class Reference:
    def __init__(self):
        folder = hub.fetch_checkpoint(MODEL)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.template = hub.read_json(folder / "chat_template.json")["chat_template"]
        self.processor = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(folder), self.tokenizer, 64
        )

    def generate(self, messages, max_tokens, split=False, **options):
        """The prompt's length, and the reply without its end token."""
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=self.template, add_generation_prompt=True, tokenize=False
        )
        images = [Image.fromarray(p["image"]) for turn in messages for p in turn["content"] if p["type"] == "image"]
        inputs = self.processor(text=text, images=images, do_image_splitting=split, return_tensors="pt")
        tokens = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)[0].tolist()
        length = inputs["input_ids"].shape[1]
        return length, [token for token in tokens[length:] if token != self.model.generation_config.eos_token_id]
