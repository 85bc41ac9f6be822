"""Text to frames of codes. Each piece of a long text is a sequence of its own, and one follows the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni import InvalidRequest, Payload, StageContext, Task, changed_tasks
from omni.engine import Decoder, Draw, Inputs, Piece, Prediction, SequenceState, Work, choose_kernels
from omni.models import BatchSettings, EngineSettings, hub
from stages.qwen.codec import MAX_FRAMES
from stages.qwen.predictor import CodePredictor, projection
from stages.qwen.talker import CHARS_PER_SECOND, MAX_STEPS, QwenTalker
from stages.qwen.tts.checkpoint import TTSCheckpoint, decoder_config
from stages.qwen.tts.prompt import X_VECTOR, PromptBuilder, VoicePrompt
from stages.qwen.tts.sampling import SpeechSampling, sampling_of
from stages.qwen.tts.text import MAX_UTTERANCE, next_utterance, plain_tokenizer
from stages.text import Prose

_STATED = ("temperature", "top_k", "top_p", "repetition_penalty", "subtalker_temperature", "subtalker_top_p")
_DEFAULTS = {"temperature": 0.9, "top_k": 50, "repetition_penalty": 1.05}  # the reference's
_PIECE_FRAMES = 2048  # without max_tokens; enough for the longest piece of Chinese
_MAX_REFERENCE = 512  # frames
_CPU_CACHE_MB = 4096  # a row takes 224 KiB, and a piece whose text is still coming reserves _PIECE_FRAMES


@dataclass
class _Reply:
    settings: SpeechSampling
    voice: VoicePrompt | None  # None until the encoder, and the listener if it is asked, have answered
    left: int  # frames
    prose: Prose = field(default_factory=Prose)
    text: str = ""  # what has been read of it, from the start of the current piece
    heard: Payload = field(default_factory=dict)
    reason: str = "stop"


@dataclass(eq=False, kw_only=True)
class _Utterance(SequenceState):
    reply: _Reply
    frames: list[list[int]]  # the forced ones are here from the start
    firsts: list[int]
    number: int = 0
    start: int = 0  # in the reply's prose
    end: int | None = None  # from `start`, as `read` is
    seen: tuple[int, bool] | None = None  # how much of that text `tokens` stands for
    read: int = 0  # characters
    tokens: list[int] = field(default_factory=list)
    prompt: NDArray[np.int64] | None = None
    trailing: list[int] = field(default_factory=list)  # the token that goes with each frame; padding follows
    max_frames: int = 0
    sent: int = 0
    over: bool = False
    stopped: bool = False  # by the talker's own choice, and not at a bound


class TTSTalker(QwenTalker):
    frames_per_second = 12.5
    predictor: CodePredictor

    def __init__(self, context: StageContext, checkpoint: TTSCheckpoint, streams: bool) -> None:
        kernels = choose_kernels(context)
        own = checkpoint.talker
        folder = checkpoint.fetch()
        if kernels.device.type == "cpu" and not context.settings(EngineSettings).kv_cache_mb:
            context = replace(context, config=context.config.model_copy(update={"kv_cache_mb": _CPU_CACHE_MB}))
        weights = checkpoint.weights(kernels.device, "talker")
        stated = hub.read_json(folder / "generation_config.json")
        self.groups = own["num_code_groups"]
        self.codes = own["code_predictor_config"]["vocab_size"]
        self.checkpoint = checkpoint
        self.kind = checkpoint.kind
        self.whole = not streams
        self.sampling = sampling_of(self.kind, checkpoint.raw.get("tts_model_size"))
        self.prompter = PromptBuilder(checkpoint, plain_tokenizer(folder))
        self.words = weights.take("model.text_embedding.weight")
        self.table = weights.take("model.codec_embedding.weight", kernels.dtype)
        self.from_text = projection(weights, kernels, "text")
        inner = decoder_config(own["code_predictor_config"] | {"num_code_groups": self.groups})
        top_k = stated.get("subtalker_top_k", 50) or self.codes
        self.predictor = CodePredictor(inner, weights, kernels, context.settings(BatchSettings).max_batch, top_k)
        head = weights.take("codec_head.weight")
        config = decoder_config(own)
        decoder = Decoder(config, weights, kernels, qk_norm=True)
        weights.check_all_used()
        defaults = _DEFAULTS | {name: stated[name] for name in _STATED if name in stated}
        super().__init__(context, decoder, config, head, [own["codec_eos_token_id"]], defaults)
        self.predictor.warm_up(context.settings(BatchSettings).max_batch)

    def open(self, task: Task) -> None:
        settings = self.sampling(**self.defaults | task.sampling)
        if problem := self.checkpoint.language_problem(settings.language):
            raise InvalidRequest(problem, "language")
        if self.kind == "voice_design" and not getattr(settings, "instructions", "").strip():
            problem = 'VoiceDesign needs instructions that describe the voice, such as "A calm old man"'
            raise InvalidRequest(f"{problem}; send them, or set talker.sampling.instructions", "instructions")
        # The reference never completes the frame of its last step.
        left = min((settings.max_tokens or MAX_FRAMES) - 1, MAX_FRAMES - _MAX_REFERENCE)
        reply = _Reply(settings, None if self.kind == "base" else VoicePrompt(task.voice), left)
        task.state = self._utterance(task, reply, 0, 0)
        if len(task.state.frames) > left:
            raise InvalidRequest("the talker's forced_tokens pass its max_tokens", "sampling.talker")

    def _utterance(self, task: Task, reply: _Reply, number: int, start: int) -> _Utterance:
        frames = self.forced_frames([] if number else reply.settings.forced_tokens, task.replay.get(number, []))
        return _Utterance(
            limit=0, reply=reply, frames=frames, firsts=[f[0] for f in frames], number=number, start=start
        )

    def receive(self, task: Task, payload: Payload) -> None:
        reply: _Reply = task.state.reply
        reply.prose.push(payload.get("text", ""))
        reply.heard |= {name: value for name, value in payload.items() if name != "text"}
        if reply.voice or not (voiceprint := reply.heard.get("voiceprint")):
            return
        if voiceprint.get("transcribed") and "reference_text" not in reply.heard:
            return
        words = voiceprint.get("text") or reply.heard.get("reference_text") or ""
        x_vector = np.asarray(voiceprint["x_vector"], np.float32).reshape(self.decoder.width)
        reply.voice = VoicePrompt(x_vector=x_vector)
        if words and "codes" in voiceprint:
            frames = self.forced_frames(np.ravel(voiceprint["codes"]).tolist()[: _MAX_REFERENCE * self.groups])
            reply.voice = VoicePrompt(None, x_vector, self.prompter.tokens(words), frames)
            task.emit(reference_codes=np.array(frames, np.int64))
        elif voiceprint.get("transcribed"):
            task.warn("no words were heard in the voice's clip, so only its timbre was cloned; give ref_text")

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        for task in changed_tasks(tasks):
            while task.outcome is None and self._read(task):
                self._move_on(task)
        return super().schedule(tasks)

    def _read(self, task: Task) -> bool:
        """Bring the utterance up to the text that has come. True once it is over, and its end is known."""
        state: _Utterance = task.state
        reply = state.reply
        voice = state.reply.voice
        settings = state.reply.settings
        if voice is None:
            if task.input_ended:
                raise InvalidRequest("the talker got no voice to clone; send ref_audio with its ref_text", "ref_audio")
            return False
        reply.text += reply.prose.read(task.input_ended, MAX_UTTERANCE + 1 - len(reply.text))
        if state.end is None and state.seen != (seen := (len(reply.text), reply.prose.finished)):
            settled, state.end = next_utterance(reply.text, reply.prose.finished)
            state.seen = seen
            state.tokens = self.prompter.tokens(settled) if any(map(str.isalnum, settled)) else []
            state.read = state.end or len(settled)
            text = [*voice.tokens, *state.tokens, *[self.prompter.end] * (state.end is not None)]
            whole = settings.non_streaming_mode
            whole = self.whole and self.kind != "base" if whole is None else whole
            taken = len(text) if whole else 1 + len(voice.frames)
            state.trailing = text[taken:]
            enough = state.end is not None or (not whole and len(text) >= taken)
            if state.prompt is None and state.tokens and enough:
                instructions = getattr(settings, "instructions", "")
                self._begin(
                    task, self.prompter.rows(voice, text[:taken], whole, settings.language.lower(), instructions)
                )
            if state.end is not None and not settings.max_tokens:  # before the end, the text is always ahead
                usual = self._in_proportion(max(len(state.tokens), len(state.trailing) - 1))
                state.max_frames = min(state.max_frames, max(usual, settings.min_tokens, len(state.frames)))
            if state.prompt is not None and not state.over:
                is_new = not state.limit
                state.limit = len(state.prompt) + state.max_frames
                if is_new:
                    self.scheduler.add(state)
        if state.prompt is not None and not state.over:
            rows = len(state.frames) if state.end is not None else min(len(state.frames), len(state.trailing))
            state.known = min(len(state.prompt) + rows, len(state.prompt) + state.max_frames - 1)
        return state.end is not None and (state.over or not state.tokens)

    def _begin(self, task: Task, prompt: NDArray[np.int64]) -> None:
        state: _Utterance = task.state
        reply = state.reply
        room = self.capacity - len(prompt)
        if room < max(1, len(state.frames)):
            problem = f"the talker's prompt has {len(prompt)} rows, and it holds {self.capacity}"
            raise InvalidRequest(f"{problem}; raise talker.kv_cache_mb", "input", "context_length_exceeded")
        most = MAX_STEPS if reply.settings.max_tokens else _PIECE_FRAMES
        state.prompt, state.max_frames = prompt, min(reply.left, room, max(most, len(state.frames)))
        state.over = not state.max_frames
        reply.reason = "length" if state.over else reply.reason
        x_vector = b"" if reply.voice is None or reply.voice.x_vector is None else reply.voice.x_vector.tobytes()
        state.content = lambda rows: None if rows.stop > len(prompt) else prompt[rows].tobytes() + x_vector

    def _move_on(self, task: Task) -> None:
        state: _Utterance = task.state
        assert state.end is not None
        reply = state.reply
        for warning in reply.prose.warnings:
            task.warn(warning)
        if reply.prose.finished and state.end == len(reply.text):
            task.finish(reason=reply.reason)
        elif not reply.left:
            task.finish(reason="length")
        else:
            if self.kind == "voice_design" and reply.voice and not reply.voice.frames and state.stopped:
                reply.voice = VoicePrompt(None, None, state.tokens, state.frames)  # or each piece would get a new voice
            self.drop(task)
            reply.text = reply.text[state.end :]
            task.state = self._utterance(task, reply, state.number + bool(state.tokens), state.start + state.end)

    def embed(self, work: Sequence[Work]) -> Inputs:
        ids: list[Sequence[int]] = []
        places = []
        x_vectors = []
        for task, rows, _ in work:
            state = task.state
            length = len(task.state.prompt)
            for at in np.flatnonzero(state.prompt[rows.start : rows.stop, 1] == X_VECTOR):
                places.append(len(ids) + at)
                x_vectors.append(state.reply.voice.x_vector)
            ids += state.prompt[rows.start : rows.stop].tolist()
            for k in range(max(rows.start, length) - length, rows.stop - length):
                ids.append([state.trailing[k] if k < len(state.trailing) else self.prompter.pad, *state.frames[k]])

        def build(ids: Tensor, *voices: Tensor) -> Tensor:
            codes = ids[:, 1:].clamp(min=0)
            present = ids[:, 1:3] >= 0
            x = self.table[codes[:, 0]] * present[:, :1] + self.predictor.embed(codes[:, 1:]) * present[:, 1:]
            x += self.from_text(self.words[ids[:, 0]].to(x.dtype))
            return x.index_add_(0, voices[0], voices[1].to(x.dtype)) if voices else x

        voices = (np.array(places, np.int64), np.stack(x_vectors)) if places else ()
        return Inputs(parts=(np.array(ids, np.int64), *voices), build=build)

    def draw(self, work: Work) -> Draw:
        state = work.task.state
        settings = state.reply.settings
        step = work.span.stop - len(state.prompt)
        banned = self.ends * (step < max(2, settings.min_tokens))
        return Draw(settings, work.task.seed_at(state.number, step), (), state.firsts[:step], banned, state.serial)

    def complete(self, pieces: Sequence[Piece], prediction: Prediction) -> Tensor:
        settings = [piece.task.state.reply.settings for piece in pieces]
        limits = [(each.subtalker_temperature, each.subtalker_top_p) for each in settings]
        return self.predictor.complete(prediction, self.table, limits)

    def commit(self, piece: Piece, prediction: list[int] | None) -> None:
        if prediction is None:
            return
        task = piece.task
        state = piece.task.state
        step = piece.span.stop - len(state.prompt)
        # A replay does not ask again whether an utterance ended, if the next one had begun.
        stopped = step == len(state.frames) and (prediction[0] in self.ends or state.number + 1 in task.replay)
        if step == len(state.frames) and not stopped:
            state.frames.append(prediction)
            state.firsts.append(prediction[0])
        for frame in state.frames[state.sent : step + 1]:
            state.sent = state.sent + 1
            state.reply.left = state.reply.left - 1
            task.journal[state.number] += frame
            by_clock = int(state.sent / self.frames_per_second * CHARS_PER_SECOND)
            ends = [state.reply.prose.written(state.start + at) for at in (min(state.read, by_clock), state.read)]
            task.emit(codes=np.array([frame], np.int64), text_ends=[ends])
        if stopped or state.sent >= state.max_frames:
            state.over = True
            state.stopped = stopped
            state.reply.reason = state.reply.reason if stopped else "length"
            self.scheduler.remove(state)
