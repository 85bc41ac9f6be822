"""Chat messages to token ids, such that what a user typed is never read as a control token."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from tokenizers import Tokenizer, decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from omni.engine.text import reasoning
from omni.engine.text.tool_calls import HERMES, format_of
from omni.engine.text.turns import alternating, for_trained, under_system, with_names, with_tools
from omni.errors import ConfigError, InvalidRequest
from omni.models import hub

_TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")  # the first wins
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class ChatTokenizer:
    """Wraps a transformers tokenizer. Safe to share between threads, since nothing in it is changed."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(f"{tokenizer.name_or_path} has no chat template; choose an instruction-tuned model")
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template = template = str(tokenizer.chat_template)
        if "[THINK]" in template:
            raise ConfigError(
                f"{tokenizer.name_or_path} thinks between [THINK] marks, which would be spoken; use another"
            )
        trained_format = format_of(template)
        self.has_tools = trained_format is not None
        self.call_format = trained_format or HERMES
        marks = self.call_format.marks
        added = self._backend.get_added_tokens_decoder()
        self._controls = {t.content: index for index, t in added.items() if t.special or t.content in marks}
        self._literal = _with_marks(self._backend, marks, special=True)
        self._literal.encode_special_tokens = True
        hidden_marks = any(token.special and token.content in marks for token in added.values())
        self._reader = _with_marks(self._backend, marks, special=False) if hidden_marks else self._backend
        self._byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        self.can_think = any(sign in template for sign in ("enable_thinking", reasoning.CLOSE))
        self.marks_response = reasoning.RESPONSE[0] in template
        self.call_tokens = [self._controls[marks[0]]] if marks[0] in self._controls else []
        self.silent_marks = {
            i: t.content for i, t in added.items() if t.special and t.content in (reasoning.OPEN, reasoning.CLOSE)
        }
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        vocabulary = self._backend.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.size = max(vocabulary.values()) + 1

    def decode(self, tokens: list[int]) -> str:
        return str(self._reader.decode(tokens, skip_special_tokens=True))

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be a part of a character."""
        name = self._backend.id_to_token(token) or ""
        if self._byte_level and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Some templates write the <think> themselves."""
        return b"".join(map(self.token_bytes, prompt[-12:])).rstrip().endswith(reasoning.OPEN.encode())

    def turn_end(self, end_tokens: Sequence[int]) -> list[int]:
        """The token with which the template ends a user's message, or else the first of `end_tokens`."""
        chat = [{"role": "user", "content": "Hello"}]
        whole = self.encode_chat(chat, add_generation_prompt=False)
        after_text = next((stop for stop in range(len(whole)) if "Hello" in self.decode(whole[:stop])), len(whole))
        controls = {*self._controls.values(), *end_tokens}
        return [*(token for token in whole[after_text:] if token in controls), *end_tokens][:1]

    def reply_end(self) -> list[int]:
        """The control token that the template puts right after a reply, if it has one."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
        whole = self.encode_chat(chat, add_generation_prompt=False)
        after_text = next((stop for stop in range(len(whole)) if self.decode(whole[:stop]).endswith("Yes")), len(whole))
        return [token for token in whole[after_text:][:1] if token in self._controls.values()]

    def leaves_space_to_reply(self) -> bool:
        """Whether a prompt ends just before the space that the template puts ahead of an earlier reply."""
        chat = [{"role": "user", "content": "Hello"}]
        prompt = self.decode(self.encode_chat(chat))
        whole = self.encode_chat([*chat, {"role": "assistant", "content": "Yes"}], add_generation_prompt=False)
        return self.decode(whole).startswith(f"{prompt} Yes")

    def encode_text(self, text: str) -> list[int]:
        return _encode(self._literal, text)

    def encode_markup(self, text: str) -> list[int]:
        """With its control tokens, so never for what a user typed."""
        return _encode(self._backend, text)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Any] | None = None,
        system_prompt: str | None = None,
        **options: Any,
    ) -> list[int]:
        """Each message's content is a string, or a list of parts for a template that takes them.

        A `system_prompt` takes the place of the messages' own. `options` go to the template.
        """
        mark = secrets.token_hex(8)  # stands in for a typed control token while the template runs

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(lambda found: f"{mark}{found[0].encode().hex()}x", value)
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        turns = with_names(hide(messages))
        tools = hide(tools or None)
        if self.has_tools:
            turns = for_trained(turns, tools, self.call_format, self._template)
        else:
            turns = with_tools(turns, tools)
            tools = None
        if system_prompt:
            turns = under_system(turns, system_prompt)
        try:
            text = self._render(turns, tools, {"add_generation_prompt": True} | options)
        except TemplateSyntaxError as error:
            folder = Path(self._tokenizer.name_or_path)
            holder = next((name for name in _TEMPLATE_FILES if (folder / name).is_file()), "tokenizer_config.json")
            raise hub.damaged(folder / holder, f"its chat template does not parse: {error}") from None
        except (TemplateError, ValueError) as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}", "messages") from None
        if mark not in text:
            return _encode(self._backend, text)
        tokens = []
        for piece in self._control.split(text):
            if piece in self._controls:
                tokens.append(self._controls[piece])
            else:
                typed = re.sub(f"{mark}([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), piece)
                tokens += _encode(self._literal, typed)
        return tokens

    def _render(self, turns: Sequence[Mapping[str, Any]], tools: list[Any] | None, options: dict[str, Any]) -> str:
        render = partial(self._tokenizer.apply_chat_template, tools=tools, tokenize=False, **options)
        try:
            return str(render(turns))
        except TemplateError:
            if not all(isinstance(turn["content"], str) for turn in turns):
                raise
        return str(render(alternating(turns)))


def _with_marks(tokenizer: Tokenizer, marks: Sequence[str], special: bool) -> Tokenizer:
    """Checkpoints differ in whether the marks of tool calls count as special tokens."""
    data = json.loads(tokenizer.to_str())
    for token in data["added_tokens"]:
        if token["content"] in marks:
            token["special"] = special
    return Tokenizer.from_str(json.dumps(data))


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Only the batch form lets go of the GIL, which the step loop needs meanwhile.
    return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)
