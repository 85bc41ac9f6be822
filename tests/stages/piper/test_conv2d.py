import numpy as np
import onnx
import onnxruntime

from stages.piper.conv2d import convert_to_conv2d

# What the cached voices lack: a speaker's embedding, output padding, a shared weight and an unknown operator.
VOCODER = """
<ir_version: 8, opset_import: ["": 15]>
vocoder (float[1, 8, N] z, float[1, 8, 1] speaker) => (float[1, 8, M] sound) {
    x = Conv<kernel_shape = [3], pads = [2, 2], dilations = [2]>(z, wide)
    g = Conv<kernel_shape = [1]>(speaker, narrow)
    mixed = Add(x, g)
    up = ConvTranspose<kernel_shape = [3], strides = [2], pads = [1, 0], output_padding = [1]>(mixed, wide)
    bent = Sin(up)
    last = Conv<kernel_shape = [1]>(bent, narrow)
    sound = Tanh(last)
}
"""


def test_the_rewrite_changes_no_result():
    model = onnx.parser.parse_model(VOCODER)
    random = np.random.default_rng(0)
    for name, width in {"wide": 3, "narrow": 1}.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random.normal(0, 0.2, (8, 8, width)).astype("f"), name)
        )
    feed = {"z": random.standard_normal((1, 8, 9), "f"), "speaker": random.standard_normal((1, 8, 1), "f")}
    before = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    convert_to_conv2d(model.graph)
    assert [len(weight.dims) for weight in model.graph.initializer[:2]] == [4, 4]
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed), before, atol=1e-5
    )
