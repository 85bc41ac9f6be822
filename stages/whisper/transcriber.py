"""One window of sound to hypotheses: what to encode, and what to decode, so that no speech is lost."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omni import ConfigError, InvalidRequest, Task, quote
from omni.engine import Kernels, Weights
from omni.models import hub
from stages.listening.activity import FRAME, RATE, Activity, Samples
from stages.whisper import coverage
from stages.whisper.decoding import Decoding, Hypothesis, Options, Work
from stages.whisper.model import Whisper
from stages.whisper.settings import ListenerSampling

_PROMPT_TOKENS = 200  # Whisper has 448 positions for the prompt and the transcript
# A phrase has the language of the one before, unless another has this log-probability, and this lead over that one.
_TELLING = -3.5
_FOREIGN = 1.0
_SHORT = 3 * RATE
_LEAD_IN = 15  # frames of silence before a short sound; Whisper often mishears a word that starts at once
_THINNED = 20 * RATE  # up to this length, thinning the padding saves much
_CLEAR = -0.3  # below this mean log-probability, a sentence is worth encoding again with all of its padding
_SENTENCE = 6  # tokens
_MAX_HEADS = 32  # of a checkpoint that does not name its alignment heads
_TURBO = (32, 4)  # its layers in the encoder and the decoder
# Of WhisperConfig, whose import takes a second.
_DEFAULTS = {"activation_function": "gelu", "max_source_positions": 1500, "max_target_positions": 448}
_DEFAULTS |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536}


class Transcriber:
    def __init__(self, folder: Path, kernels: Kernels, slots: int) -> None:
        self._thins = kernels.device.type == "cpu"
        self.config = SimpleNamespace(**_DEFAULTS | hub.read_json(folder / "config.json"))
        self.generation = _read_generation_config(folder)
        filters = transformers.WhisperFeatureExtractor.from_pretrained(folder).mel_filters
        weights = Weights(folder, kernels.device)
        self.model = Whisper(self.config, self.generation, filters, weights, kernels, slots, self._alignment_heads())
        tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
        self._start_of_prompt: int = tokenizer.convert_tokens_to_ids("<|startofprev|>")
        self.tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer.encode_special_tokens = True  # so that a prompt's text stays text
        self._multilingual = getattr(self.generation, "is_multilingual", False)
        tags = getattr(self.generation, "lang_to_id", None) or {"<|en|>": None}
        self._languages: dict[str, int | None] = {tag.strip("<|>"): token for tag, token in tags.items()}
        self.codes = {token: code for code, token in self._languages.items()}
        self.defaults = Options(self._tokens_of(_usual_languages(self.generation, self._languages)))

    def _alignment_heads(self) -> list[tuple[int, int]]:
        """A distilled checkpoint may name none, or its teacher's. Then the later layers' heads stand in."""
        layers = self.config.decoder_layers
        heads = self.config.decoder_attention_heads
        named = getattr(self.generation, "alignment_heads", None) or ()
        present = [(layer, head) for layer, head in named if layer < layers and head < heads]
        return present or list(product(range(layers // 2, layers), range(heads)))[:_MAX_HEADS]

    def _tokens_of(self, codes: Iterable[str]) -> list[int]:
        return [token for code in codes if self._multilingual and (token := self._languages[code]) is not None]

    def options(self, task: Task) -> Options:
        settings = ListenerSampling(**task.sampling)
        asked = [settings.language] if settings.language else settings.languages
        codes = {name.split("-")[0].lower(): name for name in asked}
        if unknown := codes.keys() - self._languages.keys():
            message = f"the listener knows no language {quote(codes[min(unknown)])}; give a code such as en or de"
            raise InvalidRequest(message, "language")
        if settings.translate and not self._multilingual:
            message = "this listener knows only English and cannot translate; set listener.model to a multilingual one"
            raise InvalidRequest(message, "translate", "unsupported_parameter")
        if settings.translate and (self.config.encoder_layers, self.config.decoder_layers) == _TURBO:
            task.warn("Whisper turbo was not trained to translate, and may keep the spoken language; use another")
        words = self._encode(settings.prompt) if settings.prompt else []
        if len(words) > _PROMPT_TOKENS:
            task.warn(f"the listener read only the last {_PROMPT_TOKENS} tokens of its prompt and keywords")
        languages = self._tokens_of(codes) if codes else self.defaults.languages
        prefix = self._encode(settings.prefix) if settings.prefix else []
        if len(prefix) > _PROMPT_TOKENS:
            raise InvalidRequest(f"the listener's prefix has over {_PROMPT_TOKENS} tokens; shorten it", "prefix")
        return Options(languages, self.prompt(words), settings.exact, settings.translate, prefix)

    def prompt(self, tokens: list[int]) -> list[int]:
        return [self._start_of_prompt, *tokens[-_PROMPT_TOKENS:]] if tokens else []

    def _encode(self, text: str) -> list[int]:
        typed = self.tokenizer.encode(" " + text.strip(), add_special_tokens=False).ids
        return [token for token in typed if token < self.generation.eos_token_id]  # no timestamps either

    def text(self, hypotheses: Iterable[Hypothesis]) -> str:
        return " ".join(filter(None, (self.tokenizer.decode(each.tokens).strip() for each in hypotheses)))

    def transcribe(self, samples: Samples, options: Options, slot: int) -> Work[list[Hypothesis]]:
        """A window is decoded whole. Then its languages, or the parts that got no words or wrong ones, go alone."""
        activity = Activity.of(samples)
        yield None
        if options.prefix:  # whose words have no attention to check
            _, rest = yield from self.decode(samples, activity, options, slot)
            return [replace(rest, tokens=[*options.prefix, *rest.tokens], peaks=[], activity=activity[:0])]

        def alone(start: int, stop: int) -> Work[Hypothesis]:
            if not activity[start:stop].varies:
                return Hypothesis(activity[start:stop], no_speech=1, start=start)
            part = samples[start * FRAME : stop * FRAME]
            _, hypothesis = yield from self.decode(part, activity[start:stop], options, slot)
            return replace(hypothesis, start=start)

        def with_gaps_filled(hypothesis: Hypothesis) -> Work[list[Hypothesis]]:
            gaps = coverage.gaps(hypothesis)
            if gaps in ([], [(0, len(hypothesis.activity))]):
                return [hypothesis]
            parts = coverage.around(hypothesis, gaps, [self.tokenizer.decode([token]) for token in hypothesis.tokens])
            for start, stop in gaps:
                parts.append((yield from alone(hypothesis.start + start, hypothesis.start + stop)))
            return sorted(parts, key=lambda part: part.start)

        decoding, whole = yield from self.decode(samples, activity, options, slot)
        runs = coverage.language_runs(activity, (yield from _languages_in(decoding, whole)))
        by_language = []
        if len(runs) > 1:
            for start, stop in runs:
                by_language.append((yield from alone(start, stop)))
        changes = any(part.tokens and part.language != whole.language for part in by_language)
        hypotheses = []
        for hypothesis in by_language if changes else [whole]:
            hypotheses += yield from with_gaps_filled(hypothesis)
        return hypotheses

    def decode(
        self, samples: Samples, activity: Activity, options: Options, slot: int
    ) -> Work[tuple[Decoding, Hypothesis]]:
        """The hypothesis has no tokens if they are not to be believed.

        A short sound first goes a quicker way, and a sentence that comes out unsure then goes as in transformers.
        """
        may_shorten = (len(samples) < _THINNED or options.horizon is not None) and not options.exact
        for quick in [True, False] if may_shorten else [False]:
            lead_in = _LEAD_IN if quick and len(samples) <= _SHORT else 0
            thinned = quick and self._thins
            frames = range((yield from self.model.encode(np.pad(samples, (lead_in * FRAME, 0)), slot, thinned)))
            positions = self.config.max_target_positions
            decoding = Decoding(self.generation, positions, options, slot, frames, activity, lead_in)
            hypothesis = yield from decoding.run()
            unsure = len(hypothesis.tokens) >= _SENTENCE and hypothesis.mean_logprob < _CLEAR
            if options.horizon is not None or not (unsure and activity.voiced() and (thinned or lead_in)):
                break
        if not hypothesis.believable(self.text([hypothesis])):
            hypothesis.tokens = []
        return decoding, hypothesis


def _languages_in(decoding: Decoding, whole: Hypothesis) -> Work[list[int | None]]:
    """For each phrase. A step of the decoder tells it, with no new encoding."""
    phrases = coverage.phrases(whole.activity)
    candidates = decoding.options.languages
    if len(phrases) < 2 or len(candidates) < 2 or whole.language is None:
        return [whole.language] * len(phrases)
    languages: list[int | None] = []
    language = whole.language
    for start, stop in phrases:
        logprobs = yield from decoding.language_logprobs(start, stop)
        if logprobs.max() > max(_TELLING, logprobs[candidates.index(language)] + _FOREIGN):
            language = candidates[int(logprobs.argmax())]
        languages.append(language)
    return languages


def _read_generation_config(folder: Path) -> Any:
    generation = transformers.GenerationConfig.from_pretrained(folder)
    needed = ["decoder_start_token_id", "eos_token_id", "no_timestamps_token_id"]
    needed += ["lang_to_id", "task_to_id"] if getattr(generation, "is_multilingual", False) else []
    if missing := [name for name in needed if getattr(generation, name, None) is None]:
        problem = f"{folder / 'generation_config.json'} lacks {', '.join(missing)}"
        raise ConfigError(f"{problem}; copy that from the Whisper checkpoint that it was made from")
    return generation


def _usual_languages(generation: Any, known: dict[str, int | None]) -> list[str]:
    """The codes to choose among if a request names none. A fine-tune may name its own, as transformers reads it."""
    if isinstance(named := getattr(generation, "language", None), str):
        code = TO_LANGUAGE_CODE.get(named.lower(), named.lower().strip("<|>"))
        if code not in known:
            raise ConfigError(f"the listener's generation_config.json names an unknown language, {named}; correct it")
        return [code]
    forced = {token for _, token in getattr(generation, "forced_decoder_ids", None) or ()}
    return [code for code, token in known.items() if token in forced] or list(known)
