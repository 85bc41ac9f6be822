"""What users would run without ray-omni: transformers `generate` and Piper, as they come."""

import os
import re
import threading
import time
from collections.abc import Sequence

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import soxr
import torch
import transformers
from piper import PiperVoice

from omni import Config
from omni.models import hub
from stages import cascade
from stages.piper import voices


class Baselines:
    def __init__(self, max_tokens: int) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        folder = hub.fetch_checkpoint(cascade.THINKER)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.voice = PiperVoice.load(voices.configured(Config())["ljspeech"].fetch()[0])
        self.max_tokens = max_tokens
        folder = hub.fetch_checkpoint(cascade.LISTENER)
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.processor = transformers.WhisperProcessor.from_pretrained(folder)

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
        start = time.perf_counter()
        text = ""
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

    def speak(self, text: str) -> np.ndarray:
        """Sentence by sentence, at 16 kHz."""
        samples = np.concatenate([chunk.audio_float_array for chunk in self.voice.synthesize(text)])
        return soxr.resample(samples, self.voice.config.sample_rate, 16_000)

    def hear(self, samples: np.ndarray) -> str:
        mel = self.processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        # Told the language, which saves it a second pass of the encoder.
        return self.processor.decode(self.whisper.generate(mel, language="en")[0], skip_special_tokens=True).strip()

    def answer_aloud(self, samples: np.ndarray) -> tuple[str, float]:
        """The transcript, and the seconds to the first audio."""
        start = time.perf_counter()
        question = self.hear(samples)
        return question, time.perf_counter() - start + self.first_audio(question)

    def sequential(self, questions: Sequence[str]) -> float:
        """Seconds of audio per second, when each reply is written whole and then spoken."""
        start = time.perf_counter()
        samples = sum(len(self.speak(self.text(question)[0])) for question in questions)
        return samples / 16_000 / (time.perf_counter() - start)
