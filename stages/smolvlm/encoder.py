"""The vision encoder: images and video frames to embeddings for the thinker, one tile a step."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import AutoConfig
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from omni import InvalidRequest, Payload, Stage, StageContext, Task
from omni.engine import Kernels, Weights, choose_kernels
from omni.media import VideoSource, decode_image, while_wanted
from stages.smolvlm.settings import EncodedImage, VisionSampling

CACHE_MB = 64  # of encoded tiles

Pixels = NDArray[np.uint8]


@dataclass
class _State:
    cache_salt: bytes
    parts: dict[str, list[list[EncodedImage]]]  # by type of message part, the frames of each such part
    pending: deque[tuple[EncodedImage, bytes, Pixels]] = field(default_factory=deque)  # tiles, with their hashes
    has_sound: bool = False  # whether any video has


class SmolVLMEncoder(Stage[_State]):
    """Emits `image_embeds` once, with the state's `parts` and `has_sound`."""

    def __init__(self, context: StageContext, folder: Path) -> None:
        super().__init__(context)
        kernels = choose_kernels(context)
        self._device = kernels.device
        self._dtype = kernels.dtype
        config = AutoConfig.from_pretrained(folder)
        weights = Weights(folder, self._device)
        build = partial(Idefics3VisionTransformer._from_config, config.vision_config)
        self._vision_model = weights.module(build, "model.vision_model.", self._dtype)
        if kernels.name == "numba":
            # Our matmul takes a quarter less time than torch's at this input width, and more at the MLP's inner one.
            for layer in self._vision_model.modules():
                if isinstance(layer, torch.nn.Linear) and layer.in_features == config.vision_config.hidden_size:
                    layer.forward = partial(_matmul, kernels, kernels.linear(layer.weight, layer.bias))  # type: ignore[method-assign]
                    del layer.weight
        self._connector = weights.module(lambda: Idefics3Connector(config), "model.connector.", self._dtype)
        self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(folder)
        tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        self._max_tiles = config.text_config.max_position_embeddings // tokens
        self._cache = LRUCache[bytes, Tensor](CACHE_MB << 20, getsizeof=lambda embeds: embeds.nbytes)
        self._encoded = 0

    def prepare(self, task: Task[_State], inputs: Payload) -> Payload:
        settings = VisionSampling(**task.sampling)
        state = task.state = _State(task.cache_salt, {"image": [], "video": []})
        default_detail = settings.detail
        if default_detail == "auto":
            default_detail = "low" if self._device.type == "cpu" else "high"
        details = {at: detail for at, detail in enumerate(inputs.get("details", ())) if detail != "auto"}
        for at, source in enumerate(while_wanted(inputs.get("images", ()))):
            pixels = decode_image(source, self.context.limits, f"image part {at + 1}")
            state.parts["image"].append([self._add_tiles(state, pixels, details.get(at, default_detail) == "high")])
        for at, source in enumerate(inputs.get("videos", ())):
            video = VideoSource(source, self.context.limits, f"video part {at + 1}")
            state.has_sound |= video.sound is not None
            frames = _sample_frames(video, settings.max_frames)
            state.parts["video"].append([self._add_tiles(state, frame, split=False) for frame in frames])
        return {}

    def _add_tiles(self, state: _State, pixels: Pixels, split: bool) -> EncodedImage:
        """Queue an image's tiles. `step` adds their embeddings to the result."""
        options = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_row_col_info": True}
        processed = self._processor([[Image.fromarray(pixels)]], do_image_splitting=split, **options)
        image = EncodedImage(grid=(int(processed["rows"][0][0]), int(processed["cols"][0][0])), tiles=[])
        for tile in processed["pixel_values"][0]:
            tile = np.ascontiguousarray(tile, np.uint8)  # [3, height, width]
            key = hashlib.sha256(state.cache_salt)
            key.update(tile.data)
            state.pending.append((image, key.digest(), tile))
        if len(state.pending) > self._max_tiles:
            problem = f"the pictures and videos have over {self._max_tiles} tiles, more than the model's context holds"
            raise InvalidRequest(f"{problem}; send fewer, or set detail to low", "messages", "context_length_exceeded")
        return image

    def step(self, batch: Sequence[Task[_State]]) -> None:
        (task,) = batch
        state = task.state
        encoded_before = self._encoded
        while state.pending:
            image, digest, tile = state.pending[0]
            if digest not in self._cache:
                if self._encoded > encoded_before:  # one tile a step, so that requests take turns
                    return
                self._cache[digest] = self._encode(tile)
            image["tiles"].append((digest, self._cache[digest]))
            state.pending.popleft()
        task.emit(image_embeds={"parts": state.parts, "has_sound": state.has_sound})
        task.finish()

    @torch.inference_mode()
    def _encode(self, tile: Pixels) -> Tensor:
        torch.set_num_threads(self.context.threads)
        processor = self._processor
        rescaled = processor.rescale(tile, processor.rescale_factor)
        normalized = processor.normalize(rescaled, processor.image_mean, processor.image_std)
        hidden = self._vision_model(torch.from_numpy(normalized)[None].to(self._device, self._dtype)).last_hidden_state
        self._encoded += 1
        return self._connector(hidden)[0].cpu()

    def stats(self) -> dict[str, Any]:
        return {"device": str(self._device), "tiles_encoded": self._encoded}


def _sample_frames(video: VideoSource, max_frames: int) -> Iterator[Pixels]:
    """One a second or fewer, each from the middle of its interval."""
    count = max(1, min(max_frames, round(video.duration), len(video.times)))
    middles = (np.arange(count) + 0.5) * video.duration / count
    return video.frames((np.searchsorted(video.times, middles, "right") - 1).tolist())


def _matmul(kernels: Kernels, linear: Any, x: Tensor) -> Tensor:
    """x [1, patches, width]"""
    return kernels.matmul(x[0], linear)[None]
