"""Compile grammars, and tell which tokens each allows next."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from omni.engine.scheduling.plan import common_prefix_length
from omni.engine.structured_output.grammar import LarkRule, ReplyShape, to_lark
from omni.engine.text.tool_calls import HERMES, CallFormat
from omni.errors import InvalidRequest, Overloaded
from omni.types.formats import MAX_FORMAT_BYTES

COMPILE_SECONDS = 1  # of CPU time, so that a busy machine refuses no more than an idle one
_WAIT_SECONDS = 20
_MOST_PREFIXES = 16  # tokens that begin one fixed text
_KEPT = 32  # verdicts of trials
_TRIALS = threading.Semaphore(2)  # at once
_QUEUE_SECONDS = 1  # for a place among them; a request that waits keeps another from being prepared
_PREAMBLE = re.compile(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?")  # a place in our grammar
_LIMITS = LLParserLimits(verbose_errors=False)
# A compiler that runs away can be neither interrupted nor survived, so it first runs in a process of its own.
_TRIAL = f"""
import json, resource, signal, sys
paths, rules = json.load(sys.stdin)
sys.path[:] = paths
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.setitimer(signal.ITIMER_PROF, {COMPILE_SECONDS})
json.dump([LLMatcher.validate_grammar("start: " + rule) for rule in rules], sys.stdout)
"""


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._matcher = matcher
        self._consumed: list[int] = []

    def start_from(self, forced: Sequence[int]) -> None:
        if self._matcher.validate_tokens(list(forced)) < len(forced):
            raise InvalidRequest("forced_tokens do not fit the reply's format; leave out one of them", "forced_tokens")
        self.allowed(forced)

    def allowed(self, reply: Sequence[int]) -> bytes:
        """A bit for each token, lowest first."""
        self._move_to(reply)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _too_hard(self._matcher.get_error(), "response_format")
        return mask

    def forced(self, reply: Sequence[int]) -> list[int]:
        """Where the grammar fixes the text, the token that has the most of it."""
        mask = np.frombuffer(self.allowed(reply), np.uint8)
        if np.count_nonzero(mask) > _MOST_PREFIXES:
            return []
        tokens = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        texts = {self._tokenizer.decode_bytes([token]): token for token in tokens}
        longest = max(texts, key=len)
        return [texts[longest]] if all(map(longest.startswith, texts)) else []

    def fitting(self, reply: Sequence[int], draft: list[int]) -> list[int]:
        """As much of the draft as may come next."""
        self._move_to(reply)
        return draft[: self._matcher.validate_tokens(draft)]

    def _move_to(self, reply: Sequence[int]) -> None:
        alike = common_prefix_length(self._consumed, reply)
        if alike < len(self._consumed):  # a draft that was rejected, or is yet to be checked
            self._matcher.rollback(len(self._consumed) - alike)
            self._matcher.compute_bitmask()  # or llguidance may answer another branch with the draft's last mask
            del self._consumed[alike:]
        if not self._matcher.is_stopped():
            self._matcher.consume_tokens(list(reply[alike:]))
            self._consumed += reply[alike:]


class Grammars:
    """For one tokenizer. Any thread may use it."""

    def __init__(
        self,
        tokenizer_json: Callable[[], str],
        vocabulary: int,
        end_tokens: Sequence[int],
        call_format: CallFormat = HERMES,
    ) -> None:
        self._call_format = call_format
        # With a condition, threads that ask for the same key wait for one call, so equal grammars share one trial.
        self._problems = cached(LRUCache(_KEPT), condition=threading.Condition())(_problems)
        self._tokenizer = cached({}, condition=threading.Condition())(
            lambda: LLTokenizer(tokenizer_json(), vocabulary, list(end_tokens))
        )

    def constraints(
        self, shape: ReplyShape, thinking: str | None, count: int, warn: Callable[[str], None]
    ) -> list[Constraint]:
        rules = [rule for rule in (shape.format, *shape.tools.values()) if rule]
        param = "tools" if shape.tools else "response_format"
        if sum(len(rule.lark) for rule in shape.tools.values()) > MAX_FORMAT_BYTES:
            raise InvalidRequest(f"the tools' schemas have over {MAX_FORMAT_BYTES} bytes; send fewer", param)
        problems = self._problems(tuple(rule.lark for rule in rules))
        if problems is None:
            raise _too_hard(f"it does not compile in {COMPILE_SECONDS} s", param)
        failed = {rule: problem for rule, problem in zip(rules, problems, strict=True) if problem}
        for rule, problem in failed.items():
            if rule.fallback is None:
                raise InvalidRequest(f"{rule.param} is not supported: {_brief(problem)}", rule.param)
            warn(f"{rule.param} is not supported, so the arguments may be any JSON object: {_brief(problem)}")
        tools = {
            name: LarkRule(str(rule.fallback), "") if rule in failed else rule for name, rule in shape.tools.items()
        }
        grammar = to_lark(replace(shape, tools=tools), thinking, self._control_token, self._call_format)
        # Never one from another request: copies share their lexer, and with it its limits and its errors.
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the dearest, and may show that the grammar allows nothing
        if matcher.is_error():
            raise _too_hard(matcher.get_error(), param)
        return [Constraint(matcher.deep_copy(), self._tokenizer()) for _ in range(count)]

    def _control_token(self, mark: str) -> int | None:
        first, *rest = self._tokenizer().tokenize_str(mark, parse_special=True)
        return first if not rest and self._tokenizer().is_special_token(first) else None


def _problems(rules: Sequence[str]) -> list[str] | None:
    """For each rule, why it does not compile, or "". None if the compiler ran out of time or of stack."""
    command = [sys.executable, "-I", "-S", "-c", _TRIAL]
    busy = Overloaded("the machine is too busy to compile a grammar; try again")
    if not _TRIALS.acquire(timeout=_QUEUE_SECONDS):
        raise busy
    try:
        trial = subprocess.run(
            command, input=json.dumps([sys.path, rules]), capture_output=True, text=True, timeout=_WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise busy from None
    finally:
        _TRIALS.release()
    if trial.returncode > 0:
        raise RuntimeError(f"the grammar compiler failed: {trial.stderr[-500:]}")
    return None if trial.returncode else list(json.loads(trial.stdout))


def _brief(problem: str) -> str:
    """Without the grammar's own text, which llguidance quotes after its message."""
    lines = (line for line in problem.splitlines() if " | " not in line[:10] and line.strip(" ^"))
    return _PREAMBLE.sub("", " ".join(" ".join(lines).split()))[:300]


def _too_hard(problem: str, param: str) -> InvalidRequest:
    return InvalidRequest(f"{param} is too complex, or allows nothing ({_brief(problem)}); simplify it", param)
