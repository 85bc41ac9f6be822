import numpy as np
import onnx
import pytest

import omni
from omni.config import StageConfig, load_config
from stages.piper import voices
from stages.piper.convolutions import read_vocoder
from stages.piper.model import Vocoder
from tests.stages.piper.test_conv2d import VOCODER


@pytest.mark.parametrize("voice", ["ljspeech", "en_GB-cori-high"])  # their residual blocks differ
def test_compiled_windows_equal_onnxruntimes_whole(voice):
    files = voices.configured(load_config("lite", {"voice": voice}))[voice].fetch()
    ours, theirs = (
        Vocoder(*files, omni.StageContext("codec", StageConfig(kernels=name), 2, 0)) for name in ("auto", "torch")
    )
    latents = np.random.default_rng(0).normal(size=(40, 192)).astype(np.float32)
    windows = [ours.samples(latents, start, stop) for start, stop in [(0, 1), (1, 20), (20, 39), (39, 40)]]
    assert (ours.kernels, theirs.kernels) == ("numba", "onnxruntime")
    np.testing.assert_allclose(np.concatenate(windows), theirs.samples(latents, 0, 40), atol=1e-4, rtol=0)


def test_a_vocoder_with_other_layers_is_left_to_onnxruntime():
    graph = onnx.parser.parse_model(VOCODER).graph
    for name, kernel in [("wide", 3), ("narrow", 1)]:
        graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 8, kernel), np.float32), name))
    assert read_vocoder(graph, "z") is None
