"""What a Whisper checkpoint's generation config must say, and which languages it expects."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omni import ConfigError


def read_generation_config(folder: Path) -> Any:
    generation = transformers.GenerationConfig.from_pretrained(folder)
    needed = ["decoder_start_token_id", "eos_token_id", "no_timestamps_token_id"]
    needed += ["lang_to_id", "task_to_id"] if getattr(generation, "is_multilingual", False) else []
    if missing := [name for name in needed if getattr(generation, name, None) is None]:
        problem = f"{folder / 'generation_config.json'} lacks {', '.join(missing)}"
        raise ConfigError(f"{problem}; copy that from the Whisper checkpoint that it was made from")
    return generation


def usual_languages(generation: Any, known: dict[str, int | None]) -> list[str]:
    """The codes to choose among if a request names none. A fine-tune may name its own, as transformers reads it."""
    if isinstance(named := getattr(generation, "language", None), str):
        code = TO_LANGUAGE_CODE.get(named.lower(), named.lower().strip("<|>"))
        if code not in known:
            raise ConfigError(f"the listener's generation_config.json names an unknown language, {named}; correct it")
        return [code]
    forced = {token for _, token in getattr(generation, "forced_decoder_ids", None) or ()}
    return [code for code, token in known.items() if token in forced] or list(known)
