"""Qwen3-TTS's talker, which tokenizes its text as it comes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni import InvalidRequest, Payload, StageContext, Task, changed_tasks
from omni.engine import Decoder, Inputs, Piece, Prediction, Work, choose_kernels
from omni.models import EngineSettings, hub
from stages.qwen.codec import MAX_FRAMES
from stages.qwen.predictor import CodePredictor, projection
from stages.qwen.talker import MAX_STEPS, QWEN3_DEFAULTS, QwenTalker, Utterance
from stages.qwen.tts.checkpoint import TTSCheckpoint, decoder_config
from stages.qwen.tts.prompt import X_VECTOR, PromptBuilder, VoicePrompt
from stages.qwen.tts.settings import TTSSampling, sampling_of
from stages.qwen.tts.text import MAX_UTTERANCE, next_utterance, plain_tokenizer
from stages.text import Prose

_GENERATION_KEYS = (*QWEN3_DEFAULTS, "subtalker_temperature", "subtalker_top_p")
_UTTERANCE_FRAMES = 2048  # without max_tokens; enough for the longest utterance of Chinese
_MAX_REFERENCE = 512  # frames
_CPU_CACHE_MB = 4096  # a token takes 224 KiB, and an utterance whose text is still coming reserves _UTTERANCE_FRAMES


@dataclass
class _TTSReply:
    voice: VoicePrompt | None  # None until the encoder, and the listener if it is asked, have answered
    frames_left: int  # at the start of the current utterance
    prose: Prose = field(default_factory=Prose)
    text: str = ""  # what has been read of the prose, from the start of the current utterance
    received: Payload = field(default_factory=dict)  # the last value of each input
    finish_reason: str = "stop"


@dataclass(eq=False, kw_only=True)
class TTSUtterance(Utterance):
    settings: TTSSampling
    reply: _TTSReply
    end: int | None = None  # in `reply.text`, once it is known
    read: int = 0  # the characters of `reply.text` that `tokens` stands for
    tokens: list[int] = field(default_factory=list)
    tokenized_at: tuple[int, bool] | None = None  # the length of `reply.text` then, and whether it was all there
    prompt: NDArray[np.int64] = field(init=False, repr=False)  # set with `prompt_length`
    trailing: list[int] = field(default_factory=list)  # the token that goes with each frame; padding follows


class TTSTalker(QwenTalker[TTSUtterance]):
    frames_per_second = 12.5
    predictor: CodePredictor
    min_frames = 2

    def __init__(self, context: StageContext, checkpoint: TTSCheckpoint, streams: bool) -> None:
        kernels = choose_kernels(context)
        config = checkpoint.talker
        folder = checkpoint.fetch()
        if kernels.device.type == "cpu" and not context.settings(EngineSettings).kv_cache_mb:
            context = replace(context, config=context.config.model_copy(update={"kv_cache_mb": _CPU_CACHE_MB}))
        weights = checkpoint.weights(kernels.device, "talker")
        generation = hub.read_json(folder / "generation_config.json")
        self.groups = config["num_code_groups"]
        self.codes = config["code_predictor_config"]["vocab_size"]
        self.checkpoint = checkpoint
        self.streams = streams or checkpoint.kind == "base"  # unless a request sets non_streaming_mode
        self.builder = PromptBuilder(checkpoint, plain_tokenizer(folder))
        self.text_table = weights.take("model.text_embedding.weight")
        self.text_projection = projection(weights, kernels, "text")
        predictor_config = decoder_config(config["code_predictor_config"] | {"num_code_groups": self.groups})
        top_k = generation.get("subtalker_top_k", 50) or self.codes
        self.predictor = CodePredictor(context, predictor_config, weights, kernels, top_k)
        decoder = Decoder(decoder_config(config), weights, kernels, qk_norm=True)
        defaults = QWEN3_DEFAULTS | {name: generation[name] for name in _GENERATION_KEYS if name in generation}
        super().__init__(context, decoder, weights, [config["codec_eos_token_id"]], defaults)

    def open(self, task: Task[TTSUtterance]) -> None:
        settings = sampling_of(self.checkpoint)(**self.defaults | task.sampling)
        if problem := self.checkpoint.language_problem(settings.language):
            raise InvalidRequest(problem, "language")
        if self.checkpoint.kind == "voice_design" and not getattr(settings, "instructions", "").strip():
            problem = 'VoiceDesign needs instructions that describe the voice, such as "A calm old man"'
            raise InvalidRequest(f"{problem}; send them, or set talker.sampling.instructions", "instructions")
        # The reference never completes the frame of its last step.
        max_frames = min((settings.max_tokens or MAX_FRAMES) - 1, MAX_FRAMES - _MAX_REFERENCE)
        frames = self.forced_frames(settings.forced_tokens, task.replay.get(0, []))
        if len(frames) > max_frames:
            raise InvalidRequest("the talker's forced_tokens pass its max_tokens", "sampling.talker")
        voice = None if self.checkpoint.kind == "base" else VoicePrompt(task.voice)
        task.state = TTSUtterance(settings=settings, frames=frames, reply=_TTSReply(voice, max_frames))

    def receive(self, task: Task[TTSUtterance], payload: Payload) -> None:
        reply = task.state.reply
        reply.prose.push(payload.get("text", ""))
        reply.received |= payload
        voiceprint = reply.received.get("voiceprint")
        if reply.voice or not voiceprint:
            return
        if voiceprint.get("transcribed") and "reference_text" not in reply.received:
            return
        transcript = voiceprint.get("text") or reply.received.get("reference_text")
        x_vector = np.asarray(voiceprint["x_vector"], np.float32).reshape(self.decoder.width)
        reply.voice = VoicePrompt(x_vector=x_vector)
        if transcript and "codes" in voiceprint:
            frames = self.forced_frames(np.ravel(voiceprint["codes"]).tolist()[: _MAX_REFERENCE * self.groups])
            reply.voice = VoicePrompt(x_vector=x_vector, tokens=self.builder.encode(transcript), frames=frames)
            task.emit(reference_codes=np.array(frames, np.int64))
        elif voiceprint.get("transcribed"):
            task.warn("no words were heard in the voice's clip, so only its timbre was cloned; give ref_text")

    def ready(self, task: Task[TTSUtterance]) -> bool:
        """For a sender of open text alone, since the scheduler chooses the steps."""
        return task.state.end is not None or (task.state.known > task.state.computed and not task.state.finished)

    def schedule(self, tasks: Sequence[Task[TTSUtterance]]) -> list[Task[TTSUtterance]]:
        for task in changed_tasks(tasks):
            while task.outcome is None and self._catch_up(task):
                self._next_utterance(task)
        return super().schedule(tasks)

    def _catch_up(self, task: Task[TTSUtterance]) -> bool:
        """Bring the utterance up to the text that has come. True once it has finished, and its end is known."""
        state = task.state
        reply = state.reply
        if reply.voice is None:
            if task.input_ended:
                raise InvalidRequest("the talker got no voice to clone; send ref_audio with its ref_text", "ref_audio")
            return False
        reply.text += reply.prose.read(task.input_ended, MAX_UTTERANCE + 1 - len(reply.text))
        progress = (len(reply.text), reply.prose.finished)
        if state.end is None and state.tokenized_at != progress:
            state.tokenized_at = progress
            self._tokenize(task, reply.voice)
        if not state.finished:
            ready = len(state.frames) if state.end is not None else min(len(state.frames), len(state.trailing))
            state.known = state.prompt_length + min(ready, state.max_frames - 1)
        return state.end is not None and state.finished

    def _tokenize(self, task: Task[TTSUtterance], voice: VoicePrompt) -> None:
        """Also starts the utterance, once there is text enough for its prompt."""
        state = task.state
        settings = state.settings
        settled, state.end = next_utterance(state.reply.text, state.reply.prose.finished)
        complete = state.end is not None
        state.tokens = self.builder.encode(settled) if any(map(str.isalnum, settled)) else []
        state.read = state.end or len(settled)
        text = voice.tokens + state.tokens
        if complete:
            text.append(self.builder.end)
        streams = self.streams if settings.non_streaming_mode is None else not settings.non_streaming_mode
        in_prompt = 1 + len(voice.frames) if streams else len(text)
        state.trailing = text[in_prompt:]
        starts = not state.prompt_length and state.tokens and (complete or (streams and len(text) >= in_prompt))
        if starts:
            self._set_prompt(task, self.builder.prompt(voice, text[:in_prompt], streams, settings))
        if complete:
            self.cap_frames(state, max(len(state.tokens), len(state.trailing) - 1))
        state.limit = state.prompt_length + state.max_frames
        if starts and not state.finished:
            self.enqueue(task)

    def _set_prompt(self, task: Task[TTSUtterance], prompt: NDArray[np.int64]) -> None:
        state = task.state
        room = self.capacity - len(prompt)
        if room < max(1, len(state.frames)):
            problem = f"the talker's prompt has {len(prompt)} tokens, and it holds {self.capacity}"
            raise InvalidRequest(f"{problem}; raise talker.kv_cache_mb", "input", "context_length_exceeded")
        most = MAX_STEPS if state.settings.max_tokens else _UTTERANCE_FRAMES
        state.prompt = prompt
        state.prompt_length = len(prompt)
        state.max_frames = min(state.reply.frames_left, room, max(most, len(state.frames)))
        voice = state.reply.voice
        x_vector = b"" if voice is None or voice.x_vector is None else voice.x_vector.tobytes()
        state.content = lambda span: None if span.stop > len(prompt) else prompt[span].tobytes() + x_vector

    def _next_utterance(self, task: Task[TTSUtterance]) -> None:
        done = task.state
        assert done.end is not None
        reply = done.reply
        reply.frames_left -= done.sent
        if done.tokens and not done.stopped:
            reply.finish_reason = "length"
        for warning in reply.prose.warnings:
            task.warn(warning)
        if reply.prose.finished and done.end == len(reply.text):
            task.finish(reason=reply.finish_reason)
        elif not reply.frames_left:
            task.finish(reason="length")
        else:
            if self.checkpoint.kind == "voice_design" and reply.voice and not reply.voice.frames and done.stopped:
                reply.voice = VoicePrompt(tokens=done.tokens, frames=done.frames)  # or each would get a new voice
            self.drop(task)
            reply.text = reply.text[done.end :]
            # A text with no words was not spoken, so its index and forced frames pass to the next.
            index = done.index + 1 if done.tokens else done.index
            frames = self.forced_frames(task.replay.get(index, [])) if done.tokens else done.frames
            start = done.start + done.end
            task.state = TTSUtterance(settings=done.settings, frames=frames, reply=reply, index=index, start=start)

    def embed(self, work: Sequence[Work[TTSUtterance]]) -> Inputs:
        ids: list[Sequence[int]] = []
        indices = []  # of the tokens that take an x-vector
        x_vectors = []
        for task, span, _ in work:
            state = task.state
            prompt = state.prompt[span.start : span.stop]
            for at in np.flatnonzero(prompt[:, 1] == X_VECTOR):
                assert state.reply.voice and state.reply.voice.x_vector is not None
                indices.append(len(ids) + at)
                x_vectors.append(state.reply.voice.x_vector)
            ids += prompt.tolist()
            for step in state.steps(span):
                token = state.trailing[step] if step < len(state.trailing) else self.builder.pad
                ids.append([token, *state.frames[step]])

        def build(ids: Tensor, *voices: Tensor) -> Tensor:
            first, rest = self.predictor.embed(ids[:, 1:].clamp(min=0))
            present = ids[:, 1:3] >= 0
            x = first * present[:, :1] + rest * present[:, 1:]
            x += self.text_projection(self.text_table[ids[:, 0]].to(x.dtype))
            return x.index_add_(0, voices[0], voices[1].to(x.dtype)) if voices else x

        voices = (np.array(indices, np.int64), np.stack(x_vectors)) if indices else ()
        return Inputs(parts=(np.array(ids, np.int64), *voices), build=build)

    def predict(self, pieces: Sequence[Piece[TTSUtterance]], prediction: Prediction) -> list[list[int]]:
        settings = [piece.task.state.settings for piece in pieces]
        sampling = [(each.subtalker_temperature, each.subtalker_top_p) for each in settings]
        return self.predictor.complete(prediction, sampling).tolist()

    def text_ends(self, state: TTSUtterance, spoken: int) -> list[int]:
        read = state.start + state.read
        return [state.reply.prose.written(min(spoken, read)), state.reply.prose.written(read)]

    def end_utterance(self, task: Task[TTSUtterance]) -> None:
        """`schedule` starts the next, once it is known where this one's text ends."""
        self.scheduler.remove(task.state)
