"""llama.cpp on a Llama checkpoint's weights, alone and glued to faster-whisper and Piper. See `benchmarks.peers`.

It runs in an environment of its own: PYTHON benchmarks/llama_peer.py FOLDER THREADS BF16|Q8_0|Q4_0|Q4_K_M
Each line that it reads is the name of a method of `Glued` and its arguments, in JSON, and it answers with the result.
"""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gguf
import llama_cpp
import numpy as np
import onnxruntime
import safetensors
from faster_whisper import WhisperModel
from piper import PiperConfig, PiperVoice
from tokenizers import Tokenizer

CONTEXT = 2304
SEQUENCES = 8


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


class Llama:
    def __init__(self, folder: Path, threads: int, kind: str, scratch: Path) -> None:
        write_gguf(folder, path := scratch / "model.gguf")
        llama_cpp.llama_backend_init()
        if kind != "BF16":  # as llama-quantize does, which keeps the head in 8 bits
            options = llama_cpp.llama_model_quantize_default_params()
            wide = path.rename(path.with_stem("wide"))
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            assert not llama_cpp.llama_model_quantize(bytes(wide), bytes(path), options)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = SEQUENCES * CONTEXT
        parameters.n_seq_max = SEQUENCES
        parameters.n_threads = parameters.n_threads_batch = threads
        self.contexts = []
        for flash_attention in (0, 1):  # which is faster depends on the processor and the length
            parameters.flash_attn_type = flash_attention
            self.contexts.append(llama_cpp.llama_init_from_model(model, parameters))
        self.context = self.contexts[1]
        self.size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self.threads = threads
        self.folder = folder

    def build(self) -> str:
        return f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}"

    def forget(self, start: int = 0) -> None:
        for sequence in range(SEQUENCES):
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), sequence, start, -1)

    def step(self, inputs: list[tuple[int, list[int]]], every_position: bool = False) -> list[int]:
        """Each sequence's first position and new tokens -> the greedy token after each one's last."""
        batch = self.batch
        wanted = []
        batch.n_tokens = 0
        for sequence, (start, tokens) in enumerate(inputs):
            for offset, token in enumerate(tokens):
                row = batch.n_tokens
                batch.token[row] = token
                batch.pos[row] = start + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                batch.logits[row] = every_position or offset == len(tokens) - 1
                wanted += [row] * batch.logits[row]
                batch.n_tokens += 1
        assert not llama_cpp.llama_decode(self.context, batch)
        logits = (llama_cpp.llama_get_logits_ith(self.context, row) for row in wanted)
        return [int(np.ctypeslib.as_array(row, (self.size,)).argmax()) for row in logits]

    def generate(self, prompts: list[list[int]], count: int, flash_attention: bool) -> tuple[list[int], list[float]]:
        """The first prompt's greedy tokens, and the seconds of each step, of which the first reads the prompts."""
        self.context = self.contexts[flash_attention]
        self.forget()
        inputs = [(0, prompt) for prompt in prompts]
        tokens = []
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            chosen = self.step(inputs)
            seconds.append(time.perf_counter() - start)
            inputs = [(at + len(before), [token]) for (at, before), token in zip(inputs, chosen, strict=True)]
            tokens.append(chosen[0])
        return tokens, seconds

    def top_tokens(self, passage: list[int]) -> list[int]:
        self.forget()
        return self.step([(0, passage)], every_position=True)


class Glued(Llama):
    """The fastest parts in one process. The chat template's opening stays in the KV cache."""

    def glue(self, whisper: str, voice: str, opening: str, closing: str, max_tokens: int) -> None:
        self.whisper = WhisperModel(whisper, compute_type="int8", cpu_threads=self.threads)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # which would slow llama.cpp
        config = PiperConfig.from_dict(json.loads(Path(f"{voice}.json").read_bytes()))
        self.voice = PiperVoice(onnxruntime.InferenceSession(voice, options), config)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.opening = self.tokenizer.encode(opening).ids
        self.closing = closing
        self.max_tokens = max_tokens
        seconds = [sum(self.generate([self.opening], 32, flash_attention)[1]) for flash_attention in (0, 1, 0, 1)]
        self.context = self.contexts[seconds.index(min(seconds)) % 2]
        self.forget()
        self.step([(0, self.opening)])

    def reply(self, question: str) -> Iterator[str]:
        """The text so far, after each token."""
        end = self.tokenizer.encode(self.closing).ids[0]
        tokens = []
        for token in takewhile(end.__ne__, islice(self.tokens(question), self.max_tokens)):
            tokens.append(token)
            yield self.tokenizer.decode(tokens)

    def tokens(self, question: str) -> Iterator[int]:
        position = len(self.opening)
        self.forget(position)
        tokens = self.tokenizer.encode(question + self.closing).ids
        while True:
            chosen = self.step([(position, tokens)])
            position += len(tokens)
            tokens = chosen
            yield chosen[0]

    def first_audio(self, question: str, spoken: bool) -> float:
        """Seconds until the first clause is spoken. A spoken question is a file's path."""
        start = time.perf_counter()
        if spoken:
            segments, _ = self.whisper.transcribe(question, language="en", beam_size=1, without_timestamps=True)
            question = "".join(segment.text for segment in segments).strip()
        for text in self.reply(question):
            if re.search(r"[,.:;!?]$", text):
                break
        next(iter(self.voice.synthesize(text)))
        return time.perf_counter() - start

    def in_turn(self, questions: list[str]) -> float:
        """Seconds of audio a second, when each reply is written and then spoken."""
        start = time.perf_counter()
        chunks = [chunk for question in questions for chunk in self.voice.synthesize([*self.reply(question)][-1])]
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in chunks) / (time.perf_counter() - start)


if __name__ == "__main__":
    folder, threads, kind = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        peer = Glued(Path(folder), int(threads), kind, Path(scratch))
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(peer, method)(*arguments)), flush=True)
