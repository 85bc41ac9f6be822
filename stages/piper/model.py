"""Split a Piper voice's ONNX model where its vocoder begins: phonemes to latents, and latents to samples."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper
from piper import PiperConfig, PiperVoice

from omni import ConfigError, StageContext, engine
from omni.engine import load_compiled
from stages.piper.conv2d import convert_to_conv2d
from stages.piper.voices import downloads, language_of
from stages.speaking.onnx_files import extract, has_cuda, read_model, session_of
from stages.speaking.phonemes import Phonemizer

_NOISE_POOL = 131_071  # a prime, so that a draw longer than this does not repeat in step with its channels
_NOISE = np.random.default_rng(0).standard_normal(_NOISE_POOL, np.float32)  # a seed chooses where to begin
_FIRST_VOCODER_WEIGHT = "dec.conv_pre.weight"


class TextEncoderFlow:
    def __init__(self, path: Path, settings: dict[str, Any], context: StageContext) -> None:
        model, latents_name = _load(path)
        self._threads = context.threads
        self._flow = None
        if compiled := _compile_flow(model.graph, context):
            self._flow, latents_name = compiled
        submodel = extract(model, [value.name for value in model.graph.input], latents_name)
        self._noises = _feed_noise_in(submodel.graph)
        fewer = max(1, context.threads // 2)  # its operators are too small to gain from more
        self._session = session_of(submodel, replace(context, threads=fewer))
        self._speaker = _speaker(model, settings)
        self._voice = PiperVoice(self._session, PiperConfig.from_dict(settings), download_dir=downloads())
        self.phonemes = Phonemizer(self._voice)
        self.language = language_of(settings)

    def latents(self, phonemes: list[str], seed: int, temperature: float, speed: float) -> NDArray[np.float32]:
        """[frames, channels]"""
        voice = self._voice.config
        random = np.random.default_rng(seed)
        ids = self._voice.phonemes_to_ids(phonemes)
        scales = [voice.noise_scale * temperature, voice.length_scale / speed, voice.noise_w_scale * temperature]
        feed = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
            **{name: np.roll(_NOISE, random.integers(_NOISE_POOL)) for name in self._noises},
        }
        latents = np.ascontiguousarray(self._session.run(None, feed | self._speaker)[0][0].T)
        return self._flow(latents, range(len(latents)), self._threads) if self._flow else latents


class Vocoder:
    """A sample depends on `receptive_field` frames to either side, so with that much context a window is exact."""

    def __init__(self, path: Path, settings: dict[str, Any], context: StageContext) -> None:
        model, self._latents_name = _load(path)
        self._speaker = _speaker(model, settings)
        self.receptive_field, self.hop = _geometry(model.graph, self._latents_name)
        self.channels = next(w.dims[1] for w in model.graph.initializer if w.name == _FIRST_VOCODER_WEIGHT)
        self.sample_rate: int = settings["audio"]["sample_rate"]
        self._threads = context.threads
        self._compiled = _compile(model.graph, self._latents_name, context)
        self.kernels = "numba" if self._compiled else "onnxruntime"
        if not self._compiled:
            inputs = [self._latents_name, *self._speaker]
            submodel = extract(model, inputs, model.graph.output[0].name)
            if submodel.opset_import[0].version >= 13:  # from which Squeeze takes its axes as an input
                convert_to_conv2d(submodel.graph)
            self._session = session_of(submodel, context)

    def samples(self, latents: NDArray[np.float32], start: int, stop: int) -> NDArray[np.float32]:
        """The sound of frames start to stop of `latents` [frames, channels]."""
        if self._compiled:
            steps = range(start * self.hop, stop * self.hop)
            return np.tanh(self._compiled(latents, steps, self._threads)[:, 0])
        first = max(0, start - self.receptive_field)
        window = np.ascontiguousarray(latents[first : stop + self.receptive_field].T)[None]
        sound = self._session.run(None, {self._latents_name: window} | self._speaker)[0].reshape(-1)
        return sound[(start - first) * self.hop : (stop - first) * self.hop]


def _compile_flow(graph: onnx.GraphProto, context: StageContext) -> "tuple[engine.Convolutions, str] | None":
    """With the name of its input, where onnxruntime's part then ends."""
    if has_cuda(context) or isinstance(compiled := load_compiled(), str):
        return None
    from stages.piper.convolutions import read_flow  # it needs numba

    found = read_flow(graph)
    return found and (engine.Convolutions(compiled, found[1], context.threads), found[0])


def _compile(graph: onnx.GraphProto, latents_name: str, context: StageContext) -> "engine.Convolutions | None":
    wanted = context.config.kernels
    if wanted == "triton":
        raise ConfigError(f"the vocoder has no Triton kernels; set {context.name}.kernels to auto")
    if wanted == "torch" or (wanted == "auto" and has_cuda(context)) or isinstance(compiled := load_compiled(), str):
        return None
    from stages.piper.convolutions import read_vocoder  # it needs numba

    if layers := read_vocoder(graph, latents_name):
        return engine.Convolutions(compiled, layers, context.threads)
    if wanted == "numba":
        raise ConfigError(f"a voice has layers that the numba kernels lack; set {context.name}.kernels to auto")
    return None


def _load(path: Path) -> tuple[onnx.ModelProto, str]:
    """The model, and the name of the tensor that enters the vocoder."""
    model = read_model(path, "a Piper voice")
    latents_name = next((node.input[0] for node in model.graph.node if _FIRST_VOCODER_WEIGHT in node.input), None)
    if latents_name is None:
        raise ConfigError(f"{path} is not a Piper (VITS) voice: it has no weight {_FIRST_VOCODER_WEIGHT}")
    return model, latents_name


def _speaker(model: onnx.ModelProto, settings: dict[str, Any]) -> dict[str, NDArray[Any]]:
    many = any(value.name == "sid" for value in model.graph.input)
    return {"sid": np.array([settings.get("default_speaker_id", 0)], np.int64)} if many else {}


def _feed_noise_in(graph: onnx.GraphProto) -> list[str]:
    """Replace each random node by a read from a new input, so that a seed decides it. Returns those inputs.

    The noise's shape is known only inside the graph, so the input is a flat pool that is read round and round.
    """
    pools: list[str] = []
    for node in [node for node in graph.node if node.op_type == "RandomNormalLike"]:
        pool = f"noise{len(pools)}"
        like = node.input[0]
        pools.append(pool)
        graph.input.append(helper.make_tensor_value_info(pool, TensorProto.FLOAT, [_NOISE_POOL]))
        for name, value in {"zero": 0, "one": 1, "length": _NOISE_POOL}.items():
            graph.initializer.append(helper.make_tensor(f"{pool}/{name}", TensorProto.INT64, [], [value]))
        lookup = [
            helper.make_node("Size", [like], [f"{pool}/size"]),
            helper.make_node("Shape", [like], [f"{pool}/shape"]),
            helper.make_node("Range", [f"{pool}/zero", f"{pool}/size", f"{pool}/one"], [f"{pool}/count"]),
            helper.make_node("Mod", [f"{pool}/count", f"{pool}/length"], [f"{pool}/index"]),
            helper.make_node("Gather", [pool, f"{pool}/index"], [f"{pool}/flat"]),
            helper.make_node("Reshape", [f"{pool}/flat", f"{pool}/shape"], node.output),
        ]
        graph.node.remove(node)
        graph.node.extend(lookup)  # onnxruntime sorts the nodes itself
    return pools


def _geometry(graph: onnx.GraphProto, start: str) -> tuple[int, int]:
    """(frames of context, samples per frame), from the convolutions on the longest path."""
    tensors = {start: (0.0, 1)}  # tensor -> (receptive field in frames, its steps per frame)
    for node in graph.node:
        if not (known := [tensors[name] for name in node.input if name in tensors]):
            continue
        receptive_field, rate = max(known)
        if node.op_type in ("Conv", "ConvTranspose"):
            first = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
            rate *= first.get("strides", 1)
            receptive_field += (first["kernel_shape"] - 1) * first.get("dilations", 1) / 2 / rate
        tensors |= dict.fromkeys(node.output, (receptive_field, rate))
    receptive_field, rate = tensors[graph.output[0].name]
    return math.ceil(receptive_field), rate
