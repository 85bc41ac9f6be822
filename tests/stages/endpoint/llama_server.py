"""llama.cpp's server on a checkpoint in the Llama layout, in float32, so that its greedy text is transformers'."""

import contextlib
import json
import subprocess

import gguf
import httpx

from tests.support import eventually, free_port


def write_gguf(model, tokenizer, path):
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if count := heads.get(name.split(".")[-2]):  # its RoPE turns neighbours, and transformers' turns halves
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    ids = range(len(tokenizer))
    special = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


@contextlib.contextmanager
def running(command, path, context, key):
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--api-key", key, "--threads", "1"]
    options += ["--ctx-size", str(context), "--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    with subprocess.Popen([command, "--model", path, "--flash-attn", "off", "--jinja", *options]) as server:

        def is_ready():
            assert server.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            eventually(is_ready, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
