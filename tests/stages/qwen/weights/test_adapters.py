"""Adapters as ms-swift and LLaMA-Factory name them, against the same model under peft."""

import shutil

import pytest

from tests.omni.engine.test_adapters import train
from tests.stages.qwen.oracle import CASES, Oracle, assert_equal, request, start


@pytest.mark.parametrize("wrapped", ["whole", "thinker"])
@pytest.mark.slow
def test_by_request_and_as_the_model(folders, family, pipeline, wrapped, tmp_path):
    oracle = Oracle(folders[family])
    messages = CASES["image"]
    plain = oracle.answer(messages)
    thinkers = r"^base_model\.model\.(thinker\.)?model\.(language_model\.)?layers"
    model = oracle.model if wrapped == "whole" else oracle.model.thinker
    train(model, tmp_path, thinkers, target_modules=["q_proj", "v_proj", "o_proj"], lora_alpha=64)
    expected = oracle.answer(messages)
    assert expected[0] != plain[0]
    pipeline.add_adapter("tuned", tmp_path)
    assert_equal(pipeline.generate(request(messages), adapter="tuned"), expected)
    pipeline.remove_adapter("tuned")
    if wrapped == "whole":
        with start(shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)) as merged:
            assert_equal(merged.generate(request(messages)), expected)
