"""Pictures and frames to the thinker's input rows, one tile a step."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import AutoConfig
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from omni import InvalidRequest, Limits, Payload, Stage, StageContext, Task
from omni.engine import Kernels, Weights, choose_kernels
from omni.media import VideoSource, decode_image, while_wanted
from stages.smolvlm.spec import VisionSampling

CACHE_MB = 64  # of encoded tiles

Pixels = NDArray[np.uint8]


@dataclass
class _Sight:
    """A request's pictures and frames."""

    layouts: dict[str, list[list[tuple[int, int]]]]  # by kind, for each part, each picture's rows and columns of tiles
    tiles: list[tuple[bytes, Pixels]]  # with their hashes; the pictures' come before the videos'
    features: list[Tensor] = field(default_factory=list)  # each [tokens, width]
    has_sound: bool = False


class SmolVLMEncoder(Stage):
    """Emits one `image_embeds`: the `layouts`, and for each tile its hash among `digests` and its `features`.

    `has_sound` is true if any video has.
    """

    def __init__(self, context: StageContext, folder: Path, limits: Limits) -> None:
        super().__init__(context)
        kernels = choose_kernels(context)
        self._device = kernels.device
        self._dtype = kernels.dtype
        config = AutoConfig.from_pretrained(folder)
        weights = Weights(folder, self._device)
        eyes: Any = Idefics3VisionTransformer
        self._vision_model = weights.module(
            lambda: eyes._from_config(config.vision_config), "model.vision_model.", self._dtype
        )
        for layer in self._vision_model.modules() if kernels.name == "numba" else ():
            # Ours take a quarter less time than torch's at this depth, and more at that of the MLP's second.
            if isinstance(layer, torch.nn.Linear) and layer.in_features == config.vision_config.hidden_size:
                layer.forward = partial(_matmul, kernels, kernels.linear(layer.weight, layer.bias))  # type: ignore[method-assign]
                del layer.weight
        self._connector = weights.module(lambda: Idefics3Connector(config), "model.connector.", self._dtype)
        self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(folder)
        self._limits = limits
        tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        self._max_tiles = config.text_config.max_position_embeddings // tokens
        self._most_kept = (CACHE_MB << 20) // (tokens * config.text_config.hidden_size * self._dtype.itemsize)
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._encoded = 0

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        settings = VisionSampling(**task.sampling)
        sight = _Sight({"image": [], "video": []}, [])
        usual = settings.detail if settings.detail != "auto" else "low" if self._device.type == "cpu" else "high"
        details = dict(enumerate(inputs.get("details", ())))
        for at, source in enumerate(while_wanted(inputs.get("images", ()))):
            split = (usual if details.get(at, "auto") == "auto" else details[at]) == "high"
            pixels = decode_image(source, self._limits, f"image part {at + 1}")
            sight.layouts["image"].append([self._cut(pixels, split, sight)])
        for at, source in enumerate(inputs.get("videos", ())):
            frames = self._frames(sight, source, settings.max_frames, f"video part {at + 1}")
            sight.layouts["video"].append([self._cut(frame, False, sight) for frame in frames])
        task.state = sight
        return {}

    def _frames(self, sight: _Sight, source: Any, most: int, what: str) -> Iterator[Pixels]:
        """One a second or fewer, each from the middle of its stretch."""
        video = VideoSource(source, self._limits, what)
        sight.has_sound |= video.sound is not None
        count = max(1, min(most, round(video.duration), len(video.times)))
        middles = (np.arange(count) + 0.5) * video.duration / count
        return video.frames((np.searchsorted(video.times, middles, "right") - 1).tolist())

    def _cut(self, pixels: Pixels, split: bool, sight: _Sight) -> tuple[int, int]:
        """Add a picture's tiles, the last of which is the whole. Returns their rows and columns, or zeros."""
        options = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_row_col_info": True}
        cut = self._processor([[Image.fromarray(pixels)]], do_image_splitting=split, **options)
        for tile in cut["pixel_values"][0]:
            tile = np.ascontiguousarray(tile, np.uint8)  # [3, height, width]
            sight.tiles.append((hashlib.sha256(tile.data).digest(), tile))
        if len(sight.tiles) > self._max_tiles:
            problem = f"the pictures and videos have over {self._max_tiles} tiles, more than the model's context holds"
            raise InvalidRequest(f"{problem}; send fewer, or set detail to low", "messages", "context_length_exceeded")
        return int(cut["rows"][0][0]), int(cut["cols"][0][0])

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        sight = task.state
        before = self._encoded
        for digest, tile in sight.tiles[len(sight.features) :]:
            if digest not in self._kept:
                if self._encoded > before:
                    return
                self._kept[digest] = self._encode(tile)
            self._kept.move_to_end(digest)
            sight.features.append(self._kept[digest])
            if len(self._kept) > self._most_kept:
                self._kept.popitem(last=False)
        digests = [digest for digest, _ in sight.tiles]
        seen = {"layouts": sight.layouts, "digests": digests, "features": sight.features}
        task.emit(image_embeds=seen | {"has_sound": sight.has_sound})
        task.finish()

    @torch.inference_mode()
    def _encode(self, tile: Pixels) -> Tensor:
        torch.set_num_threads(self.context.threads)
        processor = self._processor
        plain = processor.normalize(
            processor.rescale(tile, processor.rescale_factor), processor.image_mean, processor.image_std
        )
        seen = self._vision_model(torch.from_numpy(plain)[None].to(self._device, self._dtype)).last_hidden_state
        self._encoded += 1
        return self._connector(seen)[0].cpu()

    def stats(self) -> dict[str, Any]:
        return {"device": str(self._device), "tiles_encoded": self._encoded}


def _matmul(kernels: Kernels, linear: Any, x: Tensor) -> Tensor:
    """x [1, patches, width]"""
    return kernels.matmul(x[0], linear)[None]
