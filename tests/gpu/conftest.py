import pytest

from tests.omni.engine.conftest import tiny
from tests.stages.qwen.conftest import family, folders
from tests.stages.qwen3_asr.conftest import asr_folder
from tests.stages.qwen3_tts.conftest import models

pytest.importorskip("triton")
__all__ = ["asr_folder", "family", "folders", "models", "tiny"]
