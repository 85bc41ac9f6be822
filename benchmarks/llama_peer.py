"""llama.cpp on a Llama checkpoint's weights: PYTHON benchmarks/llama_peer.py FOLDER THREADS BF16|Q8_0|Q4_0

It runs in an environment of its own, with llama-cpp-python, gguf and safetensors. It prints the build, and then answers
each line of JSON {"prompt": ids, "tokens": count} with the greedy tokens and the seconds of each decode step.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import safetensors


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # it is given ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        assert stored["dtype"] == "BF16", name
        bits = np.frombuffer(stored["data"], np.uint16).reshape(stored["shape"])
        own = names.get_name(name, [".weight"])
        if count := heads.get(name.split(".")[-2]):  # its RoPE turns neighbours, and transformers' turns halves
            bits = bits.reshape(count, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        if bits.ndim == 1:
            writer.add_tensor(own, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(own, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: str, threads: str, kind: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(Path(folder), path := Path(scratch, "model.gguf"))
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = 512
        parameters.n_threads = int(threads)
        parameters.n_threads_batch = int(threads)
        llama_cpp.llama_backend_init()
        if kind != "BF16":  # as llama-quantize does, which keeps the head in 8 bits
            options = llama_cpp.llama_model_quantize_default_params()
            wide = path.rename(path.with_stem("wide"))
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            assert not llama_cpp.llama_model_quantize(bytes(wide), bytes(path), options)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        context = llama_cpp.llama_init_from_model(model, parameters)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        def step(ids: list[int]) -> int:
            held = (llama_cpp.llama_token * len(ids))(*ids)
            batch = llama_cpp.llama_batch_get_one(held, len(ids))
            assert not llama_cpp.llama_decode(context, batch)
            return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (size,)).argmax())

        build = llama_cpp.llama_print_system_info().decode()
        print(json.dumps(f"llama-cpp-python {llama_cpp.__version__}, {build}"), flush=True)
        for request in map(json.loads, sys.stdin):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            tokens = [step(request["prompt"])]
            seconds = []
            while len(tokens) < request["tokens"]:
                start = time.perf_counter()
                tokens.append(step(tokens[-1:]))
                seconds.append(time.perf_counter() - start)
            print(json.dumps([tokens, seconds]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
