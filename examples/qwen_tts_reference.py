"""Runs the makers' `qwen-tts`, as the oracle of the tests and the peer of the benchmark.

It needs an older transformers, so `make .venv/qwen-tts/.built` puts it in a folder apart, for a process of its own.
"""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from unittest import mock

PACKAGES = Path(sys.prefix, "qwen-tts")
METHODS = {
    "base": "generate_voice_clone",
    "custom_voice": "generate_custom_voice",
    "voice_design": "generate_voice_design",
}


def speak(calls):
    """Each call is a folder and the arguments of its `generate_*` method, which is greedy unless they say otherwise.

    Gives for each the seconds that it took, and for its first text the `codes` and one decode of them, `samples`.
    """
    assert PACKAGES.is_dir(), f"run `make {PACKAGES}/.built`"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(calls))
        own = os.environ | {"PYTHONPATH": str(PACKAGES), "HF_HUB_OFFLINE": "1"}
        subprocess.run([sys.executable, __file__, file.name], check=True, timeout=1800, env=own)
        return pickle.loads(Path(file.name).read_bytes())


def answers(calls):
    import torch
    import transformers

    # Only its 25Hz codec uses these. transformers must look for them first, or it takes the blanks for real.
    _ = transformers.MimiModel, transformers.AutoProcessor, transformers.AutoFeatureExtractor
    blanks = [name for name in ("sox", "torchaudio") if not importlib.util.find_spec(name)]
    blanks += ["torchaudio.compliance", "torchaudio.compliance.kaldi"] * ("torchaudio" in blanks)
    sys.modules |= {name: types.ModuleType(name) for name in [*blanks, "onnxruntime"]}
    from qwen_tts import Qwen3TTSModel

    for name in blanks:
        del sys.modules[name]
    loaded = {}
    for folder, arguments in calls:
        if folder not in loaded:
            loaded[folder] = Qwen3TTSModel.from_pretrained(str(folder), dtype=torch.float32)
        tts = loaded[folder]
        codec = tts.model.speech_tokenizer
        greedy = {"do_sample": False, "subtalker_dosample": False}
        with torch.inference_mode(), mock.patch.object(codec, "decode", wraps=codec.decode) as decode:
            started = time.perf_counter()
            waves, _ = getattr(tts, METHODS[tts.model.tts_model_type])(**greedy | arguments)
            seconds = time.perf_counter() - started
            frames = decode.call_args.args[0][0]["audio_codes"]
            # Its own sound restarts every 300 frames. A clip's frames come first, and are not heard.
            count = round(len(waves[0]) / 1920)
            samples = codec.model.decoder(frames.T[None])[0, 0, -count * 1920 :].numpy()
        total = sum(map(len, waves)) / 24_000
        yield {"codes": frames[-count:].numpy(), "samples": samples, "seconds": seconds, "audio_seconds": total}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(list(answers(pickle.loads(path.read_bytes())))))
