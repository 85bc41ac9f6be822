"""Speech to text with Whisper, one window of up to 30 s a step."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from omni import InvalidRequest, Payload, Segment, Stage, StageContext, Task, Transcription, quote
from omni.engine import Weights, choose_kernels
from omni.media import VideoSource, decode_audio, while_wanted
from omni.models import hub
from stages.whisper import checkpoint, parts, timing
from stages.whisper.activity import FPS, FRAME, RATE, Activity, Samples, windows
from stages.whisper.decoding import Doubt, Hints, Reading, read
from stages.whisper.model import Hearing, Whisper
from stages.whisper.settings import ListenerSampling

_CONTEXT = 200  # tokens of a prompt; Whisper has 448 places for it and the transcript
SHORT = 10 * RATE  # up to this length, thinning out the padding halves the work
_CLEAR = 0.5  # the lead in logits that a token needs for a thinned hearing to be trusted
_FOREIGN = 1.0  # the lead that another language needs over the window's, for a phrase to be heard alone
_MAX_HEADS = 32  # of a checkpoint that does not name its alignment heads
_TURBO = (32, 4)  # its layers in the encoder and the decoder
# Of WhisperConfig, whose import takes a second.
_DEFAULTS = {"activation_function": "gelu", "max_target_positions": 448}
_DEFAULTS |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6}


@dataclass
class _Clip:
    kind: str  # of its part: audio or video
    number: int
    duration: float
    windows: deque[tuple[int, Samples]]  # those still to hear
    texts: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


@dataclass
class _State:
    clips: deque[_Clip]
    hints: Hints


class Listener(Stage):
    """Emits each clip's text as `transcript`, and as a one-item list, `transcripts`, which joins into one per clip.

    `passages` gets each window's text as soon as that is heard.
    The words in `videos` go to `soundtracks` alone, which likewise joins into one per video.
    """

    def __init__(self, context: StageContext, folder: Path) -> None:
        super().__init__(context)
        self.kernels = choose_kernels(context)
        self.device = self.kernels.device
        self.config = SimpleNamespace(**_DEFAULTS | hub.read_json(folder / "config.json"))
        self.rules = checkpoint.read_rules(folder)
        self.model = Whisper(self.config, Weights(folder, self.device), self.kernels, self._alignment_heads())
        self.features = transformers.WhisperFeatureExtractor.from_pretrained(folder)
        self.tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
        self._literal = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._literal.encode_special_tokens = True
        tags = getattr(self.rules, "lang_to_id", None) or {"<|en|>": None}
        self._languages: dict[str, int | None] = {tag.strip("<|>"): token for tag, token in tags.items()}
        self._codes = {token: code for code, token in self._languages.items()}
        self._usual_languages = checkpoint.usual_languages(self.rules, self._languages)
        Activity.of(silence := np.zeros(RATE, np.float32))
        with torch.inference_mode():
            self.model.hear(self._mel(silence), 0)([self.rules.decoder_start_token_id])

    def _alignment_heads(self) -> list[tuple[int, int]]:
        """A distilled checkpoint may name none, or its teacher's. Then the later layers' heads stand in."""
        layers = self.config.decoder_layers
        heads = self.config.decoder_attention_heads
        named = [(a, b) for a, b in getattr(self.rules, "alignment_heads", None) or () if a < layers and b < heads]
        return named or list(product(range(layers // 2, layers), range(heads)))[:_MAX_HEADS]

    def _tokens_of(self, codes: Iterable[str]) -> list[int]:
        multilingual = getattr(self.rules, "is_multilingual", False)
        return [token for code in codes if multilingual and (token := self._languages[code]) is not None]

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        settings = ListenerSampling(**task.sampling)
        asked = [settings.language] if settings.language else settings.languages
        codes = {name.split("-")[0].lower(): name for name in asked or self._usual_languages}
        for code in codes.keys() - self._languages.keys():
            message = f"the listener knows no language {quote(codes[code])}; give a code such as en or de"
            raise InvalidRequest(message, "language")
        languages = self._tokens_of(codes)
        if settings.translate and not getattr(self.rules, "is_multilingual", False):
            message = "this listener knows only English and cannot translate; set listener.model to a multilingual one"
            raise InvalidRequest(message, "translate", "unsupported_parameter")
        if settings.translate and (self.config.encoder_layers, self.config.decoder_layers) == _TURBO:
            task.warn("Whisper turbo was not trained to translate, and may keep the spoken language; use another")
        typed = self._literal.encode(" " + settings.prompt.strip(), add_special_tokens=False).ids
        if len(typed) > _CONTEXT:
            task.warn(f"the listener read only the last {_CONTEXT} tokens of its prompt and keywords")
        context = [token for token in typed if token < self.rules.eos_token_id][-_CONTEXT:]  # no timestamps either
        context = [self.tokenizer.convert_tokens_to_ids("<|startofprev|>"), *context] if settings.prompt else []
        task.state = _State(self._clips(task, inputs), Hints(languages, context, settings.exact, settings.translate))
        return {}

    def _clips(self, task: Task, inputs: Payload) -> deque[_Clip]:
        if "videos" in inputs and "soundtracks" not in task.wanted:
            raise InvalidRequest("a transcript is made of audio parts; send the video as one", "messages")
        clips = deque[_Clip]()
        allowed = self.context.limits.max_audio_seconds
        for kind, port in [("audio", "clips"), ("video", "videos")]:
            decode = decode_audio if kind == "audio" else self._soundtrack
            for number, source in enumerate(while_wanted(inputs.get(port, ()))):
                samples = decode(source, RATE, allowed, f"{kind} part {number + 1}", warn=task.warn)
                allowed -= len(samples) / RATE
                clips.append(_Clip(kind, number, len(samples) / RATE, deque(windows(samples))))
        return clips

    def _soundtrack(self, video: Any, rate: int, allowed: float, what: str, warn: Callable[[str], object]) -> Samples:
        """If it cannot be heard, the pictures can still be asked about."""
        if (sound := VideoSource(video, self.context.limits, what).sound) is not None:
            try:
                return decode_audio(sound, rate, allowed, f"the sound of {what}", warn=warn)
            except InvalidRequest as error:
                warn(f"a video was seen but not heard: {error}")
        return np.zeros(0, np.float32)

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        state: _State = task.state
        if state.clips:
            clip = state.clips[0]
            self._next_window(task, clip, state.hints)
            if not clip.windows:
                text = " ".join(filter(None, clip.texts))
                if clip.kind == "audio":
                    timed = Transcription(text, tuple(clip.segments), clip.duration)
                    task.emit(transcript=timed if task.sampling.get("timestamps") else text, transcripts=[text])
                else:
                    task.emit(soundtracks=[text])
                state.clips.popleft()
        if not state.clips:
            task.finish()

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device), "kernels": self.kernels.name}

    def _next_window(self, task: Task, clip: _Clip, hints: Hints) -> None:
        first, samples = clip.windows[0] if clip.windows else (0, None)
        readings = [] if samples is None else self._transcribe(samples, hints)
        text = " ".join(filter(None, map(self._text, readings)))
        for reading in readings:
            offset = first / RATE + reading.start / FPS
            language = self._codes.get(reading.language, "en")
            for start, stop in (parts.skipped(reading) or parts.unread(reading))[:1]:
                where = f"{offset + start / FPS:.1f} s to {offset + stop / FPS:.1f} s"
                task.warn(f"speech in {clip.kind} part {clip.number + 1}, from {where}, gave no words")
            if task.sampling.get("timestamps") and clip.kind == "audio" and self._text(reading):
                clip.segments += timing.segments(reading, self._literal.decode, language, hints.translate, offset)
        if clip.windows:
            clip.windows.popleft()
        clip.texts.append(text)
        if "passages" in task.wanted and clip.kind == "audio":
            heard = clip.windows[0][0] / RATE if clip.windows else clip.duration
            task.emit(passages=[{"part": clip.number, "text": text, "heard": heard, "duration": clip.duration}])

    def _mel(self, samples: Samples) -> torch.Tensor:
        return self.features(samples, sampling_rate=RATE, return_tensors="pt").input_features[0]

    def _text(self, reading: Reading) -> str:
        return self._literal.decode(reading.tokens).strip()

    @torch.inference_mode()
    def _transcribe(self, samples: Samples, hints: Hints) -> list[Reading]:
        """A window is encoded at most twice whole, then in up to MAX_PARTS parts, then in runs of those."""
        activity = Activity.of(samples)
        hearing, whole = self._hear(samples, activity, hints, _CLEAR)
        spans = parts.cut(whole, self._languages_in(hearing, whole, hints))
        if len(spans) == 1:
            return [whole]

        def part(start: int, stop: int) -> Reading:
            heard = self._hear(samples[start * FRAME : stop * FRAME], activity[start:stop], hints, 0)
            return replace(heard[1], start=start)

        readings = [part(a, b) for a, b in spans if activity[a:b].varies]
        if all(each.language == whole.language for each in readings if each.tokens):
            more = sum(len(each.tokens) for each in readings) > len(whole.tokens) + len(readings)  # than full stops
            return readings if more or parts.skipped(whole) or parts.misheard(whole) else [whole]
        joined = []  # a sentence reads better whole, so neighbours of one language are heard together
        for language, group in groupby(readings, lambda each: each.language if each.tokens else None):
            run = list(group)
            if language and 1 < len(run) < len(readings):
                both = part(run[0].start, run[-1].start + len(run[-1].activity))
                run = [both] if both.language == language and both.tokens and not parts.skipped(both) else run
            joined += run
        return joined

    def _hear(self, samples: Samples, activity: Activity, hints: Hints, lead: float) -> tuple[Hearing, Reading]:
        def attempt(hearing: Hearing, lead: float) -> tuple[Hearing, Reading]:
            reading = read(hearing, self.rules, self.config.max_target_positions, activity, hints, lead)
            return hearing, reading if reading.believable(self._text(reading)) else replace(reading, tokens=[])

        mel = self._mel(samples)
        if len(samples) <= SHORT and self.device.type == "cpu" and not (hints.exact or hints.context):
            with contextlib.suppress(Doubt):
                return attempt(self.model.hear(mel, len(activity)), lead)
        return attempt(self.model.hear(mel), 0)

    def _languages_in(self, hearing: Hearing, whole: Reading, hints: Hints) -> list[int | None]:
        """For each phrase. One more step of the decoder tells them all, with no new encoding."""
        phrases = parts.phrases(whole.activity)
        if len(phrases) < 2 or len(hints.languages) < 2 or whole.language is None:
            return [whole.language] * len(phrases)
        tokens = list(hints.languages)
        logits = hearing.openings(self.rules.decoder_start_token_id, phrases)
        logits[:, whole.language] += _FOREIGN
        return [tokens[best] for best in logits[:, tokens].argmax(1).tolist()]
