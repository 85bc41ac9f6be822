"""Kokoro against kokoro-onnx, in turns, on replies of two or three sentences. Whisper base reads ours back."""

import tempfile
import time
from pathlib import Path

import numpy as np

import omni
from benchmarks import peers
from omni.types.events import collect
from stages.cascade import LITE
from tests.stages.kokoro import released
from tests.support import spoken, word_error_rate

TEXTS = [
    "The sky is blue because air scatters short waves of light more than long ones. At sunset the light crosses more "
    "air, so the red is what remains.",
    "Sure, I can help with that. Bring a large pot of salted water to the boil, add the pasta, and stir it once.",
    "Paris is the capital of France. It lies on a river in the north of the country, and it is known for its museums.",
    "Most adults need about eight hours of sleep. A regular time for bed matters more than most people think. Try to "
    "keep the room dark and cool.",
    "Your train leaves from the second platform in a few minutes. Please keep your ticket until you have left the "
    "station.",
    "A good way to learn a language is to speak it every day, even badly. Reading children's books helps too, since "
    "their words are common and their sentences short.",
]


def speak(pipeline: omni.Pipeline, text: str) -> tuple[list[float], omni.Audio]:
    """As the peer's figures, and then the silence that a player would have had."""
    began = time.perf_counter()
    timed = [(time.perf_counter() - began, event) for event in pipeline.stream(text)]
    chunks = [(at, len(event.samples) / event.sample_rate) for at, event in timed if isinstance(event, omni.AudioDelta)]
    played = chunks[0][0]
    for at, seconds in chunks:
        played = max(played, at) + seconds
    audio = collect([event for _, event in timed]).audio
    return [chunks[0][0], chunks[-1][0], audio.duration, played - chunks[0][0] - audio.duration], audio


def main(folder: Path) -> None:
    np.savez(folder / "voices.npz", af_heart=np.fromfile(folder / "voices/af_heart.bin", "<f4").reshape(-1, 1, 256))
    with (
        omni.Pipeline(folder, runtime="local") as pipeline,
        omni.Pipeline(LITE.listener, runtime="local") as listener,
        peers.running("kokoro_peer.py", folder / "onnx/model.onnx", folder / "voices.npz") as peer,
    ):
        runs = [(*speak(pipeline, text), peer(text)) for text in [TEXTS[0], *TEXTS]][1:]
        heard = [listener.generate(spoken(audio)).transcript for _, audio, _ in runs]
    ours, theirs = (np.array([run[side] for run in runs]) for side in (0, 2))
    first = np.median(ours[:, 0]), np.median(theirs[:, 0])
    speed = [side[:, 2].sum() / side[:, 1].sum() for side in (ours, theirs)]
    print(f"first audio: {first[0]:.2f} s against {first[1]:.2f} s, {first[1] / first[0]:.2f}x sooner")
    print(f"seconds of speech a second: {speed[0]:.2f} against {speed[1]:.2f}, {speed[0] / speed[1]:.2f}x")
    print(f"seconds of speech: {ours[:, 2].sum():.1f} against {theirs[:, 2].sum():.1f}")
    print(f"a player's gaps in each reply: {ours[:, 3].round(2).tolist()} s")
    print(f"word errors: {word_error_rate(' '.join(TEXTS), ' '.join(heard)):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(released.assemble(Path(temporary)))
