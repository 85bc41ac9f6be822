"""A request's clips, pictures and videos as the encoders take them, within the released models' budgets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from omni import Limits
from omni.engine import to_device
from omni.media import VideoSource, decode_audio, decode_image, refusal, while_wanted

# As in Qwen's own qwen-omni-utils. A cell is the square of pixels that becomes one token.
FPS = 2.0
MIN_FRAMES = 4
MAX_FRAMES = 768
MIN_VIDEO_CELLS = 128
MAX_VIDEO_CELLS = 768
MAX_ASPECT = 200
_MIN_SAMPLES = 800  # fewer make no token
_TAIL = 800  # samples of padding past which more would change no frame
_FFT_FRAMES = 3000  # at a time


@dataclass(eq=False)
class AudioInput:
    values: NDArray[np.float32]  # its samples, until `MediaReader.to_spectrogram` makes them [mel bins, frames]
    frames: int = 0  # of the spectrogram
    padded: int = 0  # samples, with the zeros that the reference would add
    longest: int = 0  # frames of the request's longest clip


@dataclass(eq=False)
class AudioWindow:
    """The frames of a clip that attend to each other in the encoder."""

    audio: AudioInput
    frames: range

    @property
    def mel(self) -> NDArray[np.float32]:
        return self.audio.values[:, self.frames.start : self.frames.stop]


@dataclass(eq=False)
class VisualInput:
    """A picture is one slice. A video is one for each pair of frames, which the encoder sees apart."""

    slices: list[NDArray[np.uint8]]  # each [1 or 2, height, width, 3]
    cells: tuple[int, int]  # down, across
    seconds_per_slice: float | None = None  # None for a picture
    audio: AudioInput | None = None


class MediaReader:
    def __init__(self, folder: Path, limits: Limits, pads_to_longest: bool) -> None:
        """The reference pads a request's clips to its longest (Qwen3) or to a fixed length (Qwen2.5)."""
        self._limits = limits
        self._pads_to_longest = pads_to_longest
        self._mel = WhisperFeatureExtractor.from_pretrained(folder)
        self._hann = np.hanning(self._mel.n_fft + 1)[:-1].astype(np.float32)
        self._filters = self._mel.mel_filters.astype(np.float32)  # [frequencies, mel bins]
        self._images = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._cell: int = self._images.patch_size * self._images.merge_size
        self._span: int = self._images.temporal_patch_size

    def read_audio(self, samples: NDArray[np.float32], what: str) -> AudioInput:
        if len(samples) < _MIN_SAMPLES:
            raise refusal(f"{what} is too short to hear; send at least {_MIN_SAMPLES / self._mel.sampling_rate:g} s")
        if not self._pads_to_longest and len(samples) > self._mel.n_samples:
            raise refusal(f"{what} is over the {self._mel.chunk_length} s that this model hears; cut it into parts")
        return AudioInput(samples)

    def count_frames(self, clips: list[AudioInput]) -> None:
        """Count each clip's frames, once all are known."""
        hop = self._mel.hop_length
        for clip in clips:
            ceiling = max(len(other.values) for other in clips) if self._pads_to_longest else self._mel.n_samples
            clip.padded = min(ceiling, len(clip.values) + _TAIL)
            clip.frames = min(-(-len(clip.values) // hop), clip.padded // hop)
            clip.longest = ceiling // hop

    def to_spectrogram(self, clip: AudioInput) -> None:
        """Whisper's log-mel spectrogram. In NumPy, since torch would start a pool of threads beside the step's."""
        size = self._mel.n_fft
        hop = self._mel.hop_length
        samples = np.pad(clip.values, (0, clip.padded - len(clip.values)))
        frames = sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop][:-1]
        power = np.empty((len(frames), self._filters.shape[1]), np.float32)
        for start in while_wanted(range(0, len(frames), _FFT_FRAMES)):
            block = slice(start, start + _FFT_FRAMES)
            power[block] = np.abs(np.fft.rfft(frames[block] * self._hann)) ** 2 @ self._filters
        levels = np.log10(np.maximum(power, 1e-10))
        levels = np.maximum(levels, levels.max() - 8)
        clip.values = (levels[: clip.frames].T + 4) / 4

    def largest_picture(self, tokens: int) -> NDArray[np.uint8]:
        """A blank one, as large as the limits and a context of `tokens` allow."""
        budget = self._images.size
        area = self._cell**2
        pixels = max(min(budget.longest_edge, self._limits.max_pixels), budget.shortest_edge)
        video = min(budget.longest_edge, MAX_VIDEO_CELLS * area)  # small frames are scaled up
        side = self._cell * math.ceil(math.sqrt(min(max(pixels, video) / area, tokens)))
        return np.zeros((1, side, side, 3), np.uint8)

    def read_image(self, source: Any, what: str) -> VisualInput:
        pixels = decode_image(source, self._limits, what)
        budget = self._images.size
        height, width = self._fit(pixels, budget.shortest_edge, budget.longest_edge, what)
        return VisualInput([_resize(pixels, height, width)[None]], (height // self._cell, width // self._cell))

    def read_video(
        self, source: Any, tokens: int, clips: list[AudioInput] | None, what: str, warn: Callable[[str], object]
    ) -> VisualInput:
        """Frames shrink to fit about `tokens`. With `clips`, the request's audio so far, its sound track joins them."""
        video = VideoSource(source, self._limits, what)
        count = int(min(max(video.duration * FPS + 1e-6, MIN_FRAMES), MAX_FRAMES, len(video.times)))
        count = max(self._span, count - count % self._span)
        slices = count // self._span
        cell_area = self._cell**2
        budget = self._images.size
        low = MIN_VIDEO_CELLS * cell_area
        high = min(max(min(MAX_VIDEO_CELLS, tokens / slices) * cell_area, 1.05 * low), budget.longest_edge)
        low = low if low <= high else budget.shortest_edge  # a checkpoint whose pictures are smaller still
        if slices * low / cell_area > 2 * tokens:  # certain to be refused, so spare the decoding
            raise refusal(f"{what} needs over {slices * low // cell_area} tokens, more than fit; send a shorter one")

        moments = np.linspace(0, video.times[-1], count)
        nearest = np.rint(np.interp(moments, video.times, np.arange(len(video.times)))).astype(int)
        frames: list[NDArray[np.uint8]] = []
        for pixels in video.frames(nearest.tolist()):
            height, width = frames[0].shape[:2] if frames else self._fit(pixels, low, high, what)
            frames.append(_resize(pixels, height, width))
        pairs = np.split(np.stack(frames), slices)
        visual = VisualInput(pairs, (height // self._cell, width // self._cell), video.duration / slices)
        if clips is not None and video.sound is not None:
            track = f"the sound of {what} (which use_audio_in_video=false leaves out)"
            rate = self._mel.sampling_rate
            seconds_left = self._limits.max_audio_seconds - sum(len(clip.values) for clip in clips) / rate
            visual.audio = self.read_audio(decode_audio(video.sound, rate, seconds_left, track, warn=warn), track)
            clips.append(visual.audio)
        return visual

    def _fit(self, pixels: NDArray[np.uint8], low: float, high: float, what: str) -> tuple[int, int]:
        height, width = pixels.shape[:2]
        if max(height, width) > MAX_ASPECT * min(height, width):
            raise refusal(f"one side of {what} is over {MAX_ASPECT} times the other; crop it")
        return smart_resize(height, width, self._cell, low, high)

    def patches(self, pixels: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """One slice as the encoder's input [patches, 3 * 2 * patch * patch], and the patches down and across."""
        images = self._images
        patch = self._images.patch_size
        merge = self._images.merge_size
        mean, deviation = to_device(torch.tensor([images.image_mean, images.image_std]), pixels.device)
        _, height, width, _ = pixels.shape
        x = ((pixels.float() * images.rescale_factor - mean) / deviation).expand(self._span, -1, -1, -1)
        x = x.reshape(self._span, height // self._cell, merge, patch, width // self._cell, merge, patch, 3)
        # A cell's patches lie together; inside a patch the order is colour, frame, row, column.
        return x.permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4).flatten(0, 3), (height // patch, width // patch)


def _resize(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
