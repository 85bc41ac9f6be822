"""Tiny random checkpoints of the true architectures, and transformers' answers on them."""

import copy

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import omni
from omni.config import StageConfig
from omni.engine.kernels.choice import choose_kernels
from omni.engine.text.chat import ChatThinker
from omni.models import THINKER_OUTPUTS, ThinkerSettings
from omni.types.sampling import TextSampling

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Qwen's form of tools, in few words.
TOOLS_OPENING = "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
TOOL_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
TOOLS_TEMPLATE = TOOLS_OPENING + TEMPLATE.replace(
    "{{ m.content }}",
    "{{ '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content }}" + TOOL_CALLS,
)
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 64}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
SLIDING, FULL, LINEAR = (f"{kind}_attention" for kind in ("sliding", "full", "linear"))
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0]}  # fmt: skip
GEMMA_ROPE = {SLIDING: {"rope_type": "default", "rope_theta": 50.0},
              FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0}}  # fmt: skip
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 40, "layer_types": [SLIDING, FULL, SLIDING]}
GEMMA |= {"rope_parameters": GEMMA_ROPE, "tie_word_embeddings": False}
GRANITE = {"embedding_multiplier": 3, "logits_scaling": 4, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
DENSE_GRANITE = {"layer_types": ["attention"] * 3, "num_local_experts": 0, "num_experts_per_tok": 0}
DENSE_GRANITE |= {"shared_intermediate_size": 96, "position_embedding_type": "rope"}
QWEN3_5 = {"head_dim": 32, "layer_types": [LINEAR, FULL, LINEAR], "linear_key_head_dim": 16, "linear_value_head_dim": 8}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25,
                              "mrope_section": [2, 1, 1], "mrope_interleaved": True}  # fmt: skip
# Windows and original lengths end within the tests' prompts and replies.
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 50}),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3": ("gemma3", GEMMA),
    "phi3": ("phi3", {"sliding_window": 70, "pad_token_id": 0}),
    "phi4": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 100, "pad_token_id": 0}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1], "pad_token_id": 0, "tie_word_embeddings": False}),
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE | DENSE_GRANITE),
    "qwen2_sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5": ("qwen3_5", QWEN3_5),
}
VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64},
}


def build(variant, folder, dtype=torch.float32, tools=False):
    vocabulary = {token: i for i, token in enumerate(sorted(ByteLevel.alphabet()) + CONTROLS)}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], eos_token=CONTROLS[2], extra_special_tokens=CONTROLS)
    tokenizer.chat_template = TOOLS_TEMPLATE if tools else TEMPLATE
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"] * tools)
    tokenizer.save_pretrained(folder)
    model_type, extra = (VARIANTS | FAMILIES)[variant]
    sizes = dict(
        vocab_size=len(tokenizer), hidden_size=64, intermediate_size=96, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512,
        eos_token_id=tokenizer.eos_token_id, **copy.deepcopy(extra),
    )  # fmt: skip
    if model_type in VISION:
        sizes = {"text_config": sizes, "vision_config": VISION[model_type], "tie_word_embeddings": False}
    model = _auto(model_type).from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():  # large enough that every part changes the tokens
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.3 * noise if "norm" in name else 0.2 * noise
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    return folder


def _auto(model_type):
    return transformers.AutoModelForImageTextToText if model_type in VISION else transformers.AutoModelForCausalLM


def oracle(folder):
    return (
        _auto(transformers.AutoConfig.from_pretrained(folder).model_type)
        .from_pretrained(folder, dtype=torch.float32)
        .eval()
    )


def reference(folder, prompt, max_tokens, **options):
    """transformers' greedy reply, without its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = oracle(folder).generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)
    return [token for token in tokens[0, inputs["input_ids"].shape[1] :].tolist() if token != tokenizer.eos_token_id]


def kernels_named(name, dtype=None, threads=None):
    config = StageConfig(kernels=name, dtype=dtype)
    kernels = choose_kernels(omni.StageContext("thinker", config, threads or torch.get_num_threads(), 0))
    assert name in ("auto", kernels.name)
    return kernels


def spec(folder):
    return omni.StageSpec(
        name="thinker",
        load=lambda context: ChatThinker(context, folder),
        inputs={"messages": omni.Port("list"), "tools": omni.Port("list", optional=True)},
        outputs=THINKER_OUTPUTS,
        sampling=TextSampling,
        settings=ThinkerSettings,
        size=10**6,  # so that it takes a GPU if there is one
    )


def thinker(folder, **settings):
    return omni.Pipeline(omni.Graph([spec(folder)]), runtime="local", overrides={"thinker": settings})
