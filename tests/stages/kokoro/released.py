"""Kokoro's released model, with the voices of the npm package kokoro-js, which `make test-slow` fetches."""

import sys
from pathlib import Path

from omni.models import hub
from stages.cascade import PLUS

VOICES = Path(sys.prefix, "kokoro-js/package/voices")


def assemble(folder):
    (folder / "onnx").mkdir()
    for name in ("config.json", "tokenizer.json", "onnx/model.onnx"):
        (folder / name).symlink_to(hub.fetch_file(PLUS.talker, name))
    (folder / "voices").symlink_to(VOICES)
    return folder
