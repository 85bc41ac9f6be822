"""Both families from quantized checkpoints, against transformers on the unpacked weights."""

import pytest

from examples import tiny_qwen as tiny
from tests import packers
from tests.stages.qwen.oracle import CASES, Oracle, assert_equal, request, start

DECODERS = r"^(thinker|talker)\.model\." + packers.PROJECTIONS
# As some writers do, fp8 also takes one of an encoder's layers.
NAMES = {"compressed-4": DECODERS, "gptq-4-rows": DECODERS, "awq": DECODERS}
NAMES["fp8"] = rf"{DECODERS}|^thinker\.audio_tower\.layers\.0\.fc1$"


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_tokens_codes_and_samples_equal_transformers(family, name, tmp_path):
    tiny.build(family, tmp_path / "plain", resize=lambda config: widened(config, kv_heads=2))
    packers.pack(tmp_path / "plain", tmp_path, [name], NAMES[name])
    oracle = Oracle(tmp_path / f"{name}-unpacked")
    with start(tmp_path / name) as pipeline:
        assert_equal(pipeline.generate(request(CASES["all"], codec=oracle.exact_codec)), oracle.answer(CASES["all"]))


def widened(config, kv_heads):
    """GPTQ's packer takes only multiples of 32."""
    config["thinker_config"]["text_config"]["num_key_value_heads"] = kv_heads
    talker = config["talker_config"]
    for each in (talker, talker.get("text_config", {}), talker.get("code_predictor_config", {})):
        each |= {key: 64 for key in each if key.endswith("intermediate_size") or key == "hidden_size"}
    return config
