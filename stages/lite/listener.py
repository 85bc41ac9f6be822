"""Speech to text with Whisper, one window of up to 30 s a step."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer

from omni import InvalidRequest, Payload, Stage, StageContext, Task, quote
from omni.engine import Weights, choose_kernels
from omni.media import decode_audio, while_wanted
from omni.models import hub
from stages.lite.sampling import ListenerSampling
from stages.lite.whisper import Whisper

RATE = 16_000
WINDOW = 30 * RATE
_CONTEXT = 200  # tokens of a prompt; Whisper has 448 places for it and the transcript
_FRAME = RATE // 50
_PAUSE = 15  # frames; a long recording is cut at the quietest stretch of this length
_QUIET = 1e-4  # RMS, -80 dB: a few steps of 16-bit audio
# Whisper rates noise above 0.7 for "no speech" and speech below 0.3. Only a sure sentence overrules
# that rating: its usual test, a mean log-probability over -1, lets the lone "you" of room noise through.
_NO_SPEECH, _UNSURE, _FEW = 0.6, -0.5, 4
SHORT = 10 * RATE  # up to this length, thinning out the padding halves the work
_CLEAR = 0.5  # the lead in logits that a token needs for a thinned hearing to be trusted
# Of WhisperConfig, whose import takes a second.
_DEFAULTS = {"activation_function": "gelu", "max_target_positions": 448}
_DEFAULTS |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6}


class _Doubt(Exception):
    pass


@dataclass
class _State:
    clips: deque[deque[NDArray[np.float32]]]  # the windows still to hear
    words: list[str]  # of the clip in progress
    language: int | None = None
    context: Sequence[int] = ()
    exact: bool = False


class Listener(Stage):
    """Emits each clip's text as `transcript`, and as a one-item list, `transcripts`, which joins into one per clip."""

    def __init__(self, context: StageContext, folder: Path, max_seconds: float) -> None:
        super().__init__(context)
        self.max_seconds = max_seconds
        self.kernels = choose_kernels(context)
        self.device = self.kernels.device
        self.config = SimpleNamespace(**_DEFAULTS | hub.read_json(folder / "config.json"))
        self.model = Whisper(self.config, Weights(folder, self.device), self.kernels)
        self.features = transformers.WhisperFeatureExtractor.from_pretrained(folder)
        self.tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
        self._literal = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._literal.encode_special_tokens = True
        self.rules: Any = transformers.GenerationConfig.from_pretrained(folder)
        with torch.inference_mode():
            self.model.hear(self._mel(np.zeros(RATE, np.float32)), 0)([self.rules.decoder_start_token_id])

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        settings, language = ListenerSampling(**task.sampling), None
        if settings.language:
            known = getattr(self.rules, "lang_to_id", None) or {"<|en|>": None}
            if (tag := f"<|{settings.language.split('-')[0].lower()}|>") not in known:
                message = f"the listener knows no language {quote(settings.language)}; give a code such as en or de"
                raise InvalidRequest(message, "language")
            language = known[tag]
        typed = self._literal.encode(" " + settings.prompt.strip(), add_special_tokens=False).ids
        context = [token for token in typed if token < self.rules.eos_token_id][-_CONTEXT:]  # no timestamps either
        context = [self.tokenizer.convert_tokens_to_ids("<|startofprev|>"), *context] if settings.prompt else []
        clips, allowed = deque[deque[NDArray[np.float32]]](), self.max_seconds
        for number, source in enumerate(while_wanted(inputs["clips"]), 1):
            samples = decode_audio(source, RATE, allowed, f"audio part {number}")
            allowed -= len(samples) / RATE
            clips.append(deque(windows(samples)))
        task.state = _State(clips, [], language, context, settings.exact)
        return {}

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        state: _State = task.state
        if state.clips and state.clips[0]:
            state.words.append(self._transcribe(state.clips[0].popleft(), state))
        if state.clips and not state.clips[0]:
            text = " ".join(filter(None, state.words))
            task.emit(transcript=text, transcripts=[text])
            state.clips.popleft()
            state.words = []
        if not state.clips:
            task.finish()

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device), "kernels": self.kernels.name}

    def _mel(self, samples: NDArray[np.float32]) -> torch.Tensor:
        return self.features(samples, sampling_rate=RATE, return_tensors="pt").input_features[0]

    @torch.inference_mode()
    def _transcribe(self, samples: NDArray[np.float32], state: _State) -> str:
        mel = self._mel(samples)
        if len(samples) <= SHORT and self.device.type == "cpu" and not (state.exact or state.context):
            with contextlib.suppress(_Doubt):
                return self._read(self.model.hear(mel, len(samples) // _FRAME), len(samples), state, _CLEAR)
        return self._read(self.model.hear(mel), len(samples), state, 0)

    def _read(self, logits_after: Callable[[list[int]], torch.Tensor], length: int, state: _State, lead: float) -> str:
        """Greedy decoding. It is our own loop because `generate` does not tell how likely silence was.

        With a `lead`, raises _Doubt at any choice that is closer than that.
        """

        def best(logits: torch.Tensor) -> int:
            values, indices = logits.topk(2)
            if values[0] - values[1] < lead:
                raise _Doubt
            return int(indices[0])

        rules, context = self.rules, state.context
        first = logits_after([*context, rules.decoder_start_token_id])
        no_speech = float(first.softmax(0)[rules.no_timestamps_token_id - 1])  # the token just before it
        if lead and no_speech > _NO_SPEECH / 2:
            raise _Doubt
        feed = [rules.no_timestamps_token_id]
        if getattr(rules, "is_multilingual", False):
            languages = list(rules.lang_to_id.values())
            feed = [state.language or languages[best(first[languages])], rules.task_to_id["transcribe"], *feed]
        tokens: list[int] = []
        scores: list[float] = []
        # Whisper can loop; no language needs this many tokens a second.
        for _ in range(min(16 + 20 * length // RATE, self.config.max_target_positions - 5 - len(context))):
            logits = logits_after(feed)
            logits[rules.eos_token_id + 1 :] = -torch.inf  # control tokens and timestamps
            logits[
                [*(rules.suppress_tokens or ()), *(() if tokens else rules.begin_suppress_tokens or ())]
            ] = -torch.inf
            feed = [best(logits)]
            scores.append(float(logits.log_softmax(0)[feed[0]]))
            if feed[0] == rules.eos_token_id:
                break
            tokens += feed
        if no_speech > _NO_SPEECH and (np.mean(scores) < _UNSURE or len(tokens) < _FEW):
            return ""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)).strip()


def windows(samples: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    """Cut a recording at pauses into windows that Whisper can take, leaving out those with no sound of speech."""
    start = 0
    while start < len(samples):
        stop = min(start + WINDOW, len(samples))
        if stop < len(samples):
            earliest = stop - WINDOW // 3
            quiet = np.convolve(_levels(samples[earliest:stop]), np.ones(_PAUSE), "valid")
            stop = earliest + (int(quiet.argmin()) + _PAUSE // 2) * _FRAME
        if _may_be_speech(_levels(samples[start:stop])):
            yield samples[start:stop]
        start = stop


def _levels(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each frame's RMS, without any DC offset."""
    return samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME).std(1)


def _may_be_speech(levels: NDArray[np.float32]) -> bool:
    """Whisper makes words of silence, hum and hiss. Those are steady, while speech rises and falls."""
    if len(levels) < 5:
        return False
    loud = np.sort(levels)[-5]  # a tenth of a second, so a click does not count
    return bool(loud > _QUIET and loud > 1.5 * np.quantile(levels, 0.1))
