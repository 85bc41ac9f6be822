"""A language model as a stage: prompt tokens in, text out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoTokenizer

from omni.config import StageConfig
from omni.engine.autoregressive import AutoregressiveStage, Piece, Work
from omni.engine.kernels.choice import choose_kernels
from omni.engine.model.language_model import load_models
from omni.engine.model.rank_runner import States
from omni.engine.model.weights import Weights
from omni.engine.runner import ModelRunner, Prediction
from omni.engine.sampler import Score, score
from omni.engine.scheduling.plan import BLOCK_SIZE, Draw, Inputs, StepPlan, common_prefix_length
from omni.engine.structured_output.constraints import Constraint, Grammars
from omni.engine.structured_output.grammar import check_settings, shape_of
from omni.engine.text.adapters import Adapters
from omni.engine.text.beams import BeamSearch, Candidate
from omni.engine.text.detokenizer import Detokenizer, Release
from omni.engine.text.drafts import Drafter, DraftModel, draft_rows
from omni.engine.text.generation import CompletionOutput, FamilyState, Generation
from omni.engine.text.prompt import ChatTokenizer
from omni.engine.text.reasoning import Reasoning, ReasoningSplitter
from omni.engine.text.tool_calls import CallSplitter, ParsedCall
from omni.engine.text.turns import called_since_user
from omni.errors import ConfigError, InvalidRequest
from omni.graph.protocol import StageContext, Task
from omni.models import hub
from omni.models.settings import ThinkerSettings
from omni.types.payload import Payload
from omni.types.sampling import MAX_STOP_LENGTH, TextSampling
from omni.types.values import Completion, FunctionCall, Logprob


class Thinker(AutoregressiveStage[Generation[FamilyState]]):
    """Emits `omni.models.THINKER_OUTPUTS`. A family's `prepare` makes the prompt and passes it to `begin`."""

    default_max_tokens = 2048
    output_layers: tuple[int, ...] = ()
    keeps_states = False  # whether `keep` fills `cache.states`

    def __init__(
        self, context: StageContext, folder: Path, config: Any, weights: Weights, **decoder_flags: bool
    ) -> None:
        """Takes all that is left of `weights`."""
        self.settings = context.settings(ThinkerSettings)
        kernels = choose_kernels(context)
        model, draft = load_models(context, folder, config, weights, kernels, decoder_flags)
        self.table, decoder, head = model
        self.context_length = decoder.context_length
        draft_width = draft.decoder.cache_width if draft and draft.table is not self.table else 0
        runner = ModelRunner(
            context, decoder, head, self.table, self.output_layers, self.keeps_states, self.profile_run, draft_width
        )
        super().__init__(context, runner)
        self.drafter = Drafter(draft and DraftModel(draft, runner, self.settings), self.embed, self.draw)
        self._draft_rows = draft_rows(self.settings, decoder)
        self._drafted = self._accepted = 0

        tokenizer = AutoTokenizer.from_pretrained(folder)
        # Multimodal checkpoints keep their template with the processor's files.
        processor = hub.read_json(folder / "chat_template.json")
        tokenizer.chat_template = processor.get("chat_template", tokenizer.chat_template)
        self.tokenizer = ChatTokenizer(tokenizer)
        self.capacity = min(self.context_length, self.scheduler.capacity)
        generation = hub.read_json(folder / "generation_config.json")
        self.defaults = _sampling_defaults(generation)
        self.default_max_tokens = generation.get("max_new_tokens") or self.default_max_tokens
        self.end_tokens = _end_tokens(generation, config, [tokenizer.eos_token_id, *self.tokenizer.reply_end()])
        self._turn_end = self.tokenizer.turn_end(self.end_tokens)  # also compiles the template
        self._adapters = Adapters(decoder, hub.name_of(folder))
        for name, source in self.settings.adapters.items():
            try:
                self._adapters.get(source)
            except ConfigError as error:
                raise ConfigError(f"{context.name}.adapters.{name}: {error}") from None
        vocabulary = max(len(self.table), self.tokenizer.size)
        self.grammars = Grammars(self.tokenizer.to_json, vocabulary, self.end_tokens, self.tokenizer.call_format)

    def profile_run(self) -> None:
        """On a GPU, before the cache is sized: do the most that `embed` may, so that memory is left for it."""

    def encode(
        self,
        task: Task[Generation],
        messages: Sequence[dict[str, Any]],
        tools: list[Any] | None,
        system_prompt: str | None = None,
    ) -> list[int]:
        parts = [part for turn in messages for part in _as_parts(turn["content"])]
        self.check_characters(sum(len(part.get("text", "")) for part in parts) + len(str(tools)))
        offered = None if task.sampling.get("tool_choice") == "none" else tools
        constraining = {key: task.sampling[key] for key in task.sampling.keys() & {"tool_choice", "response_format"}}
        constrained = bool(shape_of(TextSampling(**constraining), tools or (), self.tokenizer.has_tools))
        return self.tokenizer.encode_chat(messages, offered, system_prompt, **self.template_options(task, constrained))

    def template_options(self, task: Task[Generation], constrained: bool) -> dict[str, Any]:
        """A reply that is spoken, or `constrained` by a grammar, has room for thinking only if that is asked."""
        if task.sampling.get("score_turn_end"):
            return {"add_generation_prompt": False, "continue_final_message": True}
        thinks = task.sampling.get("reasoning")
        if thinks is None and not (constrained or task.sampling.get("spoken")):
            return {}
        return {"enable_thinking": bool(thinks), "thinking": bool(thinks)}  # the second is Granite's

    def check_characters(self, count: int) -> None:
        if count > self.context_length * self.tokenizer.longest_token:  # too long to be worth tokenizing
            raise self.too_long(f"the prompt has about {count} characters", "shorten it")

    def begin(
        self, task: Task[Generation], prompt: list[int], inputs: Payload, settings: type[TextSampling] = TextSampling
    ) -> Generation[FamilyState]:
        """Check that prompt and replies fit, and set the task's state."""
        sampling = self._sampling(task, settings)
        width = max(sampling.n, sampling.beam_width)
        fork = (len(prompt) - 1) // BLOCK_SIZE * BLOCK_SIZE  # each branch has the prompt's last block to itself
        branch_tokens = (self.scheduler.capacity - fork) // BLOCK_SIZE // width * BLOCK_SIZE
        room = min(self.capacity, fork + branch_tokens) - len(prompt)
        max_tokens = self._max_tokens(task, sampling, len(prompt), room)
        end_tokens = [*(() if sampling.ignore_eos else self.end_tokens), *sampling.stop_token_ids]
        search = None
        if sampling.beam_width > 1:
            sampling = sampling.model_copy(update={"temperature": 0})  # whatever the defaults say
            ends = partial(self._ends_beam, sampling.stop, end_tokens, max_tokens)
            search = BeamSearch(width, sampling.length_penalty, len(end_tokens), ends)

        outputs = []
        for parsers in self._parsers(task, sampling, prompt, inputs):
            detokenizer = Detokenizer(self.tokenizer.decode, sampling.stop)
            outputs.append(CompletionOutput(sampling, max_tokens, end_tokens, detokenizer, *parsers))
        task.state = state = Generation(
            limit=len(prompt) + max_tokens,
            known=len(prompt) + len(sampling.forced_tokens),
            fork=fork,
            branches={branch: [] for branch in range(width)} if width > 1 else {},
            prompt=prompt,
            settings=sampling,
            max_tokens=max_tokens,
            outputs=outputs,
            search=search,
        )
        if not self.scheduler.can_hold(state):
            raise self.too_long(f"{width} replies share the cache", "ask for fewer")
        if self.decoder.is_recurrent and self.settings.prefix_cache:
            # A follow-up begins as this prompt does, up to the generation prompt, which templates rewrite.
            state.checkpoints.add((len(prompt) // BLOCK_SIZE - 1) * BLOCK_SIZE)
        try:
            state.adapter = self._adapters.get(sampling.adapter) if sampling.adapter else None
        except ConfigError as error:
            raise InvalidRequest(str(error), "adapter") from None
        if sampling.logprobs and sampling.forced_tokens:
            state.reusable = len(prompt) - 1
        return state

    def _parsers(
        self, task: Task[Generation], sampling: TextSampling, prompt: list[int], inputs: Payload
    ) -> Iterator[tuple[CallSplitter | None, ReasoningSplitter | None, Constraint | None]]:
        """For each reply: its tool call parser, its reasoning parser, and its grammar."""
        tokenizer = self.tokenizer
        tools = inputs.get("tools") or ()
        messages = inputs.get("messages", ())
        shape = None  # what a grammar holds the reply to: a format, tool calls, or both
        if not sampling.score_turn_end:
            shape = shape_of(sampling, tools, tokenizer.has_tools, called_since_user(messages))

        # A model that has seen tool calls may write one, even if it is offered none.
        has_tool_turns = any(turn["role"] == "tool" or "tool_calls" in turn for turn in messages)
        bans_calls = tokenizer.has_tools and sampling.tool_choice == "none"
        parses_calls = bool(shape.tools) if shape else bool(tools or has_tool_turns or bans_calls)

        in_reasoning = tokenizer.opens_reasoning(prompt)  # the template has opened a <think> block
        parses_reasoning = sampling.spoken or sampling.reasoning is not None or bool(shape and in_reasoning)
        if sampling.reasoning and not tokenizer.can_think:
            task.warn("reasoning was not followed: the model's chat template knows no thinking")

        constraints: Sequence[Constraint | None] = [None] * sampling.n
        if shape:
            check_settings(shape, sampling)
            may_think = "may" if sampling.reasoning and tokenizer.can_think else None
            thinking = "open" if in_reasoning else may_think
            constraints = self.grammars.constraints(shape, thinking, sampling.n, task.warn)
            if not (thinking or shape.free_text):  # a <think> within the format is then just text
                parses_reasoning = False
        for constraint in constraints:
            if constraint and sampling.forced_tokens:
                constraint.start_from(sampling.forced_tokens)  # a resumed reply catches up here, off the step loop
            yield (
                CallSplitter(bool(shape), bool(shape and shape.format), tokenizer.call_format, tools)
                if parses_calls
                else None,
                ReasoningSplitter(in_reasoning, tokenizer.silent_marks, bool(shape), tokenizer.marks_response)
                if parses_reasoning
                else None,
                constraint,
            )

    def _sampling(self, task: Task[Generation], settings: type[TextSampling]) -> TextSampling:
        """The request's settings over the checkpoint's, checked. A resumed reply is forced to repeat itself."""
        sampling = settings(**self.defaults | task.sampling)
        if sampling.score_turn_end:
            forced = {"forced_tokens": self._turn_end, "logprobs": True, "max_tokens": 1}
            sampling = settings(**forced, score_turn_end=True, adapter=sampling.adapter)
        replay = task.replay.get(0, [])
        if sampling.n == 1 and len(replay) > len(sampling.forced_tokens):
            winner = {"beam_width": 1, "max_tokens": len(replay), "min_tokens": 0} if sampling.beam_width > 1 else {}
            sampling = sampling.model_copy(update={"forced_tokens": replay} | winner)
        for name in ("stop_token_ids", "logit_bias"):
            if any(int(token) >= len(self.table) for token in getattr(sampling, name)):
                raise InvalidRequest(f"the tokens of {name} must be below {len(self.table)}", name)
        most = self.settings.max_beam_width
        for name in ("n", "beam_width"):
            if getattr(sampling, name) > most:
                message = f"{name} must be at most {most}; lower it or raise {task.stage}.max_beam_width"
                raise InvalidRequest(message, name)
        if 1 < sampling.beam_width < sampling.n:
            raise InvalidRequest("n is how many of the beams to return, so it must be at most beam_width", "n")
        if sampling.beam_width > 1 and sampling.forced_tokens:
            raise InvalidRequest("beam search takes no forced reply; leave out one of them", "beam_width")
        return sampling

    def _max_tokens(self, task: Task[Generation], sampling: TextSampling, prompt: int, room: int) -> int:
        forced = sampling.forced_tokens
        width = max(sampling.n, sampling.beam_width)
        asked = f"the prompt has {prompt} tokens" + (f", and {width} replies share the cache" if width > 1 else "")
        keeps_room = sampling.keep_room and not sampling.max_tokens
        wanted = min(self.default_max_tokens, self.capacity // 4) if keeps_room else 1
        if room < wanted:
            raise self.too_long(asked, "shorten it")
        max_tokens = sampling.max_tokens or min(room, max(self.default_max_tokens, len(forced), sampling.min_tokens))
        if max_tokens > room:
            raise self.too_long(f"{asked} and max_tokens is {max_tokens}", f"lower max_tokens to {room}")
        if sampling.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens must be at most {max_tokens}", f"sampling.{task.stage}.min_tokens")
        if len(forced) > max_tokens or any(token >= len(self.table) for token in forced):
            message = f"forced_tokens must be at most {max_tokens} ids below {len(self.table)}"
            raise InvalidRequest(message, f"sampling.{task.stage}.forced_tokens")
        return max_tokens

    def _ends_beam(self, stops: Sequence[str], ends: list[int], max_tokens: int, tokens: Sequence[int]) -> bool:
        tail = self.tokenizer.decode(list(tokens[-4 * MAX_STOP_LENGTH :])) if stops else ""
        return tokens[-1] in ends or len(tokens) == max_tokens or any(stop in tail for stop in stops)

    def too_long(self, problem: str, fix: str) -> InvalidRequest:
        limit = f"the model's context is {self.context_length} tokens; {fix}"
        if self.capacity < self.context_length:
            limit = f"the KV cache holds {self.capacity} tokens; {fix} or raise {self.context.name}.kv_cache_mb"
        return InvalidRequest(f"{problem}, but {limit}", "messages", "context_length_exceeded")

    def open(self, task: Task[Generation]) -> None:
        state = task.state
        key = state.adapter.key if state.adapter else b""
        state.content = lambda span: key + b"long" * self._is_long(state) + self.content(state, span)
        self.enqueue(task)

    def _is_long(self, state: Generation[FamilyState]) -> bool:
        """For LongRoPE. As in transformers, a sequence that becomes so is computed again."""
        short_length = self.decoder.rope.short_length
        return short_length is not None and state.known > short_length

    def drop(self, task: Task[Generation]) -> None:
        super().drop(task)
        del task.state.content  # a cycle, which would keep the request's media until the collector runs

    def reconfigure(self, config: StageConfig) -> None:
        self._adapters.keep_only(config.read(ThinkerSettings, self.context.name).adapters.values())
        self.runner.forget_adapters()

    def content(self, state: Generation[FamilyState], span: range) -> bytes:
        """What the prefix cache knows these tokens by."""
        return state.token_bytes(span)

    def lookup(self, tokens: Sequence[int]) -> Tensor:
        return self.runner.lookup(np.array(tokens, np.int64))

    def embed(self, work: Sequence[Work[Generation]]) -> Inputs:
        tokens = [token for task, span, branch in work for token in task.state.tokens(span, branch)]
        adapters = [task.state.adapter for task, span, _ in work for _ in span]
        inputs = Inputs(np.array(tokens, np.int64), adapters=adapters if any(adapters) else ())
        if not self.decoder.rope.short_length:
            return inputs
        positions = [-at if self._is_long(task.state) else at for task, span, _ in work for at in span]
        return replace(inputs, positions=np.array(positions, np.float32))

    def spans(self, batch: Sequence[Task[Generation]]) -> dict[Task[Generation], range]:
        """Drafts take the rows that the batch leaves."""
        spans = super().spans(batch)
        rows = sum(len(span) * max(1, len(task.state.branches)) for task, span in spans.items())
        for task, span in spans.items():
            state = task.state
            state.draft = []
            most = min((self._draft_rows - rows) // len(batch), state.limit - state.known - 1)
            if (short_length := self.decoder.rope.short_length) and not self._is_long(state):
                most = min(most, short_length - state.known)
            decodes = span == range(state.known - 1, state.known) and state.outputs[0].tokens and not state.branches
            if most > 0 and decodes and self.may_draft(task) and self.scheduler.make_room(state, most):
                self.drafter.propose(task, most, alone=len(batch) == 1)
                spans[task] = range(span.start, span.stop + len(state.draft))
        if len(batch) == 1:  # others would pay for the pause
            batch[0].make_way_for_audio()
        return spans

    def may_draft(self, task: Task[Generation]) -> bool:
        return not task.state.ended

    def run(self, plan: StepPlan) -> tuple[States, Prediction | None]:
        if self.drafter.model:
            self.drafter.model.follow(plan)
        return super().run(plan)

    def stats(self) -> dict[str, Any]:
        stats = super().stats() | {"draft_tokens": self._drafted, "accepted_tokens": self._accepted}
        if self.drafter.model:
            stats["cuda_graphs"] &= self.drafter.model.cuda_graphs
        return stats

    def draw(self, work: Work[Generation]) -> Draw:
        task, span, branch = work
        state = task.state
        draft = state.draft[: span.stop - state.known]
        reply = [*state.reply(branch), *draft]
        banned = state.outputs[0].end_tokens if len(reply) < state.settings.min_tokens else []
        if state.settings.tool_choice == "none":
            banned = banned + self.tokenizer.call_tokens
        seed = task.seed_at(len(reply), branch)
        # A beam's past may change, and a draft's too, so their counts are not kept.
        key = None if state.search or draft else (state.serial, branch)
        constraint = None if state.search else state.outputs[branch].constraint
        allowed = constraint.allowed(reply) if constraint else None
        return Draw(state.settings, seed, state.prompt, reply, banned, key, allowed, state.settings.logit_bias)

    def predict(self, pieces: Sequence[Piece[Generation]], prediction: Prediction) -> list[list[Candidate]]:
        tokens = self.download(pieces, prediction)
        start = 0
        predicted = []
        for piece in pieces:
            state = piece.task.state
            rows = slice(start, start + len(piece.branches) + len(state.draft))
            start = rows.stop
            if state.search:
                draws = [self.draw(Work(piece.task, piece.span, branch)) for branch in piece.branches]
                logprobs = prediction.logits[rows].float().log_softmax(1)
                candidates = state.search.candidates(self.runner.sampling_batch(draws).adjust(logprobs))
            elif state.draft:
                accepted = common_prefix_length(state.draft, tokens[rows])
                candidates = [Candidate(0, token) for token in tokens[rows][: accepted + 1]]
            else:
                candidates = [
                    self._candidate(piece.task, *each) for each in zip(piece.branches, tokens[rows], strict=True)
                ]
            if state.settings.logprobs:
                logits = prediction.logits[rows]
                for at, candidate in enumerate(candidates):
                    row = logits[at if state.draft else piece.branches.index(candidate.branch)]
                    candidates[at] = candidate._replace(score=score(row, candidate.token, state.settings.top_logprobs))
            predicted.append(candidates)
        return predicted

    def download(self, pieces: Sequence[Piece[Generation]], prediction: Prediction) -> list[int]:
        """The step's one wait for the device."""
        return prediction.tokens.tolist()

    def _candidate(self, task: Task[Generation], branch: int, drawn: int) -> Candidate:
        """Branches advance together, so a replay of several is followed token by token."""
        replay = task.replay.get(branch, ())
        done = len(task.state.reply(branch))
        return Candidate(branch, replay[done] if done < len(replay) else drawn)

    def commit(self, piece: Piece[Generation], prediction: list[Candidate] | None) -> None:
        task = piece.task
        state = task.state
        if state.draft:
            self._drafted += len(state.draft)
            self._accepted += len(piece.span) - 1
            state.draft = []
        if state.settings.logprobs:
            self._score_forced(piece)
        if prediction is not None and not state.ended:
            if state.search:
                self._extend_beams(task, state.search, prediction)
            else:
                self._extend_outputs(task, prediction)
            was_long = self._is_long(state)
            state.known = len(state.prompt) + len(state.reply(next(iter(state.branches), 0)))
            if self._is_long(state) and not was_long:
                self.scheduler.restart(state)
        if self.send_to_talker(piece) and state.ended:
            endings = [(str(output.ending), output.cumulative_logprob) for output in state.outputs]
            task.finish(
                reason=endings[0][0],
                prompt_tokens=len(state.prompt),
                completion_tokens=sum(len(output.tokens) for output in state.outputs),
                cached_tokens=state.cached_tokens,
                choices=endings,
            )

    def _score_forced(self, piece: Piece[Generation]) -> None:
        state = piece.task.state
        for token in state.settings.forced_tokens[len(state.forced_scores) :]:
            position = len(state.prompt) - 1 + len(state.forced_scores)  # the one that predicts it
            if position not in piece.span:
                return
            logits = self.runner.logits(piece.hidden[position - piece.span.start][None])[0]
            state.forced_scores.append(score(logits, token, state.settings.top_logprobs))

    def _extend_outputs(self, task: Task[Generation], candidates: list[Candidate]) -> None:
        state = task.state
        for candidate in candidates:
            output = state.outputs[candidate.branch]
            forced = [] if output.tokens else state.settings.forced_tokens
            scores = state.forced_scores if forced and state.settings.logprobs else [None] * len(forced)
            self._append(task, candidate.branch, [*forced, candidate.token], [*scores, candidate.score])
            if output.ending and state.branches:
                self.scheduler.close_branch(state, candidate.branch)

    def _extend_beams(self, task: Task[Generation], search: BeamSearch, candidates: list[Candidate]) -> None:
        state = task.state
        before = search.live
        parents = search.advance(candidates)
        if parents is None:
            # A talker that needs the winner's hidden states has them computed again, as for a forced reply.
            state.search = None
            for branch in list(state.branches):
                self.scheduler.close_branch(state, branch)
            for choice, beam in enumerate(search.finished[: len(state.outputs)]):
                self._append(task, choice, beam.tokens, beam.scores)
            for output in state.outputs:  # one that the search did not fill
                output.ending = output.ending or "stop"
            return
        copies: list[tuple[int, int]] = []  # from a block, and to one
        local_copies: list[tuple[int, int]] = []
        for branch, parent in enumerate(parents):
            if parent != branch:  # the two branches are alike up to where their tokens part
                alike = len(state.prompt) + common_prefix_length(before[branch].tokens, before[parent].tokens)
                first = (alike - state.fork) // BLOCK_SIZE
                copies += zip(state.branches[parent][first:], state.branches[branch][first:], strict=True)
                own = state.local.get(branch, {})
                local_copies += [(state.local[parent][end], block) for end, block in own.items() if end > alike]
        for pairs, local in ((copies, False), (local_copies, True)):
            if pairs:
                self.runner.copy_blocks([source for source, _ in pairs], [target for _, target in pairs], local)

    def _append(
        self, task: Task[Generation], choice: int, tokens: Sequence[int], scores: Sequence[Score | None]
    ) -> None:
        state = task.state
        output = state.outputs[choice]
        for token, scored in zip(tokens, scores, strict=True):
            if output.ending:
                break
            for at, delta in enumerate(output.append(token, scored)):
                if isinstance(delta, ParsedCall):
                    call_id = f"call_{task.seed_at(len(state.prompt), choice, len(output.tokens), at):016x}"
                    call = FunctionCall(call_id, delta.name, delta.arguments)
                    task.emit(text=Completion(call=call, choice=choice, usage=state.prompt_usage))
                elif isinstance(delta, Reasoning):
                    task.emit(text=Completion(reasoning=delta.text, choice=choice, usage=state.prompt_usage))
                else:
                    self.release(task, delta, choice)
        task.journal[choice] += output.tokens[len(task.journal[choice]) :]

    def release(self, task: Task[Generation], release: Release, choice: int) -> None:
        scores = task.state.outputs[choice].scores[release.start : release.start + len(release.tokens)]
        logprobs = tuple(map(self._logprob, scores))
        text = Completion(release.text, tuple(release.tokens), logprobs, choice=choice, usage=task.state.prompt_usage)
        if release.tokens and not choice:
            task.emit(text=text, tokens=release.tokens)
        else:
            task.emit(text=text)

    def _logprob(self, score: Score) -> Logprob:
        chosen, *top = (Logprob(token, self.tokenizer.token_bytes(token), value) for token, value in score)
        return replace(chosen, top=tuple(top))

    def send_to_talker(self, piece: Piece[Generation]) -> bool:
        """Send a talker what this piece gives it. False asks for more steps, up to the reply's last token."""
        return True


def _as_parts(content: Any) -> Sequence[dict[str, Any]]:
    return [{"text": content}] if isinstance(content, str) else content


def _end_tokens(generation: dict[str, Any], config: Any, others: list[int | None]) -> list[int]:
    """With the tokenizer's and the template's, since a fine-tune often keeps the files of a base that knew no turns."""
    stated = generation.get("eos_token_id")
    if stated is None:
        stated = getattr(config, "eos_token_id", None)
    ends = [*(stated if isinstance(stated, list) else [stated]), *others]
    return [token for token in dict.fromkeys(ends) if token is not None]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """As in transformers' `generate`, but a stated temperature means sampling unless `do_sample` says otherwise."""
    samples = generation.get("do_sample")
    if samples is None:
        samples = generation.get("temperature") is not None
    defaults = {"temperature": 1.0, "top_k": 50} if samples else {}
    names = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if defaults else [])]
    return defaults | {name: generation[name] for name in names if generation.get(name) is not None}
