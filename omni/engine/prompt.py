"""Chat messages to token ids, such that what a user typed is never read as a control token."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from omni.errors import ConfigError, InvalidRequest


class ChatTokenizer:
    """Wraps a transformers tokenizer. Safe to share between threads, since nothing in it is changed."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(f"{tokenizer.name_or_path} has no chat template; choose an instruction-tuned model")
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._literal = Tokenizer.from_str(self._backend.to_str())
        self._literal.encode_special_tokens = True
        added = self._backend.get_added_tokens_decoder()
        self._controls = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.longest_token = max(map(len, self._backend.get_vocab()))

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Each message's content is a string, or a list of parts for a template that takes them."""
        mark = secrets.token_hex(8)  # stands in for a typed control token while the template runs

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(lambda found: f"{mark}{found[0].encode().hex()}x", value)
            if isinstance(value, Mapping):
                return {key: hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        try:
            text = self._tokenizer.apply_chat_template(hide(messages), add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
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


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Only the batch form lets go of the GIL, which the step loop needs meanwhile.
    return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)
