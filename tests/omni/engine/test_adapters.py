"""LoRA adapters that peft writes, against peft's own tokens."""

import gc
import json
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import omni
from omni.models import hub
from tests.deployments.servers import client_of, served
from tests.omni.engine import checkpoints
from tests.support import at_step, doom, eventually

PROMPT = "A prompt that is long enough to fill more than one block of the cache."
KINDS = {
    "all": {"target_modules": "all-linear", "r": 4, "lora_alpha": 8},
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 3},
             "alpha_pattern": {"layers.1.self_attn.q_proj": 1}},
    "dora": {"target_modules": ["k_proj", "down_proj"], "use_dora": True},
    "whole": {"target_modules": ["o_proj", "lm_head"], "modules_to_save": ["input_layernorm"]},
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


def train(model, folder, reached="", **settings):
    """Random weights stand for training, in the modules that it has `reached`."""
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(1)
    for weight in (each for name, each in model.named_parameters() if each.requires_grad and re.search(reached, name)):
        weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """By name: the folder, and peft's reply."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    found = {}
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for name, settings in KINDS.items():
        model = train(checkpoints.oracle(tiny), folder := tmp_path_factory.mktemp(name), **settings)
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        found[name] = folder, [token for token in tokens.tolist() if token != tokenizer.eos_token_id]
    found[None] = tiny, checkpoints.reference(tiny, PROMPT, 12)
    assert len({tuple(tokens) for _, tokens in found.values()}) == len(found)
    return found


def ask(pipeline, adapter=None):
    return pipeline.generate(PROMPT, max_tokens=12, adapter=adapter)


@pytest.mark.parametrize("name", KINDS)
def test_an_adapters_folder_finds_its_base_and_one_beside_the_weights_is_applied(
    made, tiny, name, tmp_path, monkeypatch
):
    folder, expected = made[name]
    both = shutil.copytree(folder, shutil.copytree(tiny, tmp_path / "both"), dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        found = [hub.fetch_checkpoint(str(each)) for each in (folder, both)]
    assert hub.read_config(str(folder))["model_type"] == "qwen3"
    for each in found:
        with checkpoints.thinker(each) as pipeline:
            assert list(ask(pipeline).tokens) == expected


@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_adapters_share_a_batch_but_not_the_prefix_cache_and_outlive_the_stage(made, tiny, kernels):
    with checkpoints.thinker(tiny, kernels=kernels, adapters={"all": made["all"][0]}) as pipeline:
        pipeline.add_adapter("some", made["some"][0])
        names = [None, "all", "some"] * 2
        sizes = []
        due = at_step(6)
        first = [ask(pipeline, name) for name in names]
        assert [list(reply.tokens) for reply in first] == [made[name][1] for name in names]
        assert [reply.usage.cached_tokens for reply in first] == [0, 0, 0, 64, 64, 64]
        doom(pipeline, "thinker", lambda batch: sizes.append(len({t.state.adapter for t in batch})) or due(batch))
        with ThreadPoolExecutor(6) as pool:
            assert [r.tokens for r in pool.map(lambda name: ask(pipeline, name), names)] == [r.tokens for r in first]
        assert pipeline.stats()["resumes"]
        assert max(sizes) > 1
        pipeline.remove_adapter("all")
        with pytest.raises(omni.InvalidRequest, match="unknown adapter 'all'; there are: some"):
            ask(pipeline, "all")


def test_one_that_is_trained_further_is_read_again_and_http_names_it_as_the_model(made, tiny, tmp_path):
    with checkpoints.thinker(tiny) as pipeline, served(pipeline) as url:
        for name in ("all", "some"):
            shutil.copytree(made[name][0], tmp_path, dirs_exist_ok=True)
            pipeline.add_adapter("mine", tmp_path)
            assert list((reply := ask(pipeline, "mine")).tokens) == made[name][1]
        client = client_of(url)
        messages = [{"role": "user", "content": PROMPT}]
        assert [each.id for each in client.models.list()] == ["graph", "mine"]
        answer = client.chat.completions.create(model="mine", messages=messages, max_tokens=12)
        assert (answer.model, answer.choices[0].message.content) == ("mine", reply.text)
        with pytest.raises(omni.InvalidRequest, match="unknown adapter"):
            ask(pipeline, str(tmp_path))


def test_a_removed_adapter_is_freed(made, tiny):
    with checkpoints.thinker(tiny, adapters={name: made[name][0] for name in ("all", "some")}) as pipeline:
        (host,) = pipeline._runtime._hosts.values()
        removed, kept = (weakref.ref(host._stage._adapters.get(str(made[name][0]))) for name in ("all", "some"))
        ask(pipeline, "all")
        pipeline.remove_adapter("all")
        eventually(lambda: gc.collect() >= 0 and removed() is None)
        assert kept() is not None


def test_refusals(made, tiny, tmp_path):
    def changed(**settings):
        folder = shutil.copytree(made["all"][0], tmp_path / next(iter(settings)))
        config = json.loads((folder / hub.ADAPTER_CONFIG).read_text())
        (folder / hub.ADAPTER_CONFIG).write_text(json.dumps(config | settings))
        return folder

    train(checkpoints.oracle(checkpoints.build("llama", tmp_path / "llama")), tmp_path / "other", **KINDS["all"])
    train(checkpoints.oracle(tiny), tmp_path / "embeds", target_modules=["embed_tokens"])
    with checkpoints.thinker(tiny) as pipeline:
        for folder, message in [
            (tmp_path / "other", "another base"),
            (made["dora"][0], "has DoRA"),
            (made["whole"][0], "cannot be chosen by request"),
            (changed(peft_type="IA3"), "'IA3'"),
            (changed(init_lora_weights="pissa_niter_4"), "uses pissa"),
            (changed(r=4, init_lora_weights="astra"), "uses astra"),
            (changed(lora_alpha=8, init_lora_weights="OLoRA"), "uses OLoRA"),
            (tmp_path, "has no adapter_config.json"),
        ]:
            with pytest.raises(omni.ConfigError, match=message):
                pipeline.add_adapter("bad", folder)
        assert pipeline.config.stage("thinker").adapters == {}
        assert list(ask(pipeline).tokens) == made[None][1]
    for name, message in [("other", "another base"), ("embeds", "lora_embedding_A")]:
        with pytest.raises(omni.ConfigError, match=message):
            checkpoints.thinker(shutil.copytree(tiny, tmp_path / name, dirs_exist_ok=True))


@pytest.mark.parametrize("changed", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["lm_head"]}])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_change_to_one_of_two_tied_weights_leaves_the_other(changed, tmp_path):
    base = checkpoints.build("qwen2", tmp_path / "base")
    model = train(checkpoints.oracle(base), tmp_path / "adapter", **{"target_modules": ["q_proj"]} | changed)
    with checkpoints.thinker(shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)) as pipeline:
        reply = pipeline.generate(PROMPT, max_tokens=1, logprobs=True)
    chat = [{"role": "user", "content": PROMPT}]
    ids = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(chat, return_tensors="pt")["input_ids"]
    expected = model(ids).logits[0, -1].log_softmax(0).max()
    assert reply.cumulative_logprob == pytest.approx(expected.item(), abs=1e-4)


def test_an_adapter_with_nan_is_refused_since_it_would_spoil_its_batch(made, tiny, tmp_path):
    path = shutil.copytree(made["all"][0], tmp_path / "diverged") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(path).items()}, path)
    with pytest.raises(omni.ConfigError, match="NaN or infinite weights"):
        checkpoints.thinker(tiny, adapters={"diverged": path.parent})
