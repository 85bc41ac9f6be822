"""What users would run without ray-omni: transformers `generate` and Piper, as they come."""

import os
import re
import threading
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch
import transformers
from piper import PiperVoice

from omni import Config, hub
from stages.lite import graph, voices


class Baselines:
    def __init__(self, max_tokens: int) -> None:
        transformers.logging.disable_progress_bar()
        folder = hub.fetch_checkpoint(graph.THINKER)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.voice = PiperVoice.load(voices.configured(Config())["ljspeech"].fetch()[0])
        self.max_tokens = max_tokens

    def _generate(self, question: str, **options: object) -> list[int]:
        messages = [{"role": "user", "content": question}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = self.model.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False, **options)
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()

    def text(self, question: str) -> tuple[str, float]:
        """The reply, and its tokens per second."""
        start = time.perf_counter()
        tokens = self._generate(question)
        rate = len(tokens) / (time.perf_counter() - start)
        return self.tokenizer.decode(tokens, skip_special_tokens=True), rate

    def first_audio(self, question: str) -> float:
        """The threaded baseline: generate on one thread, and speak the first sentence as soon as it ends."""
        start, text = time.perf_counter(), ""
        streamer = transformers.TextIteratorStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        thread = threading.Thread(target=self._generate, args=(question,), kwargs={"streamer": streamer})
        thread.start()
        for piece in streamer:
            text += piece
            if end := re.search(r"[.!?]\s", text):
                text = text[: end.end()]
                break
        next(iter(self.voice.synthesize(text)))
        seconds = time.perf_counter() - start
        thread.join()
        return seconds
