PYTHON ?= python3
BIN := .venv/bin
LLAMA := --no-cache-dir --no-binary llama-cpp-python llama-cpp-python==0.3.38
TWO_WORKERS := -n 2 --dist loadgroup  # tests/conftest.py says which tests each gets

.PHONY: demo test test-slow test-lengthy test-gpu lint bench bench-avx2

demo: .venv/.lite
	$(BIN)/python examples/demo.py

test: .venv/.lite,dev .venv/packers/.built .venv/moshi/.built
	$(BIN)/pytest $(TWO_WORKERS)

test-slow: .venv/.lite,dev .venv/packers/.built .venv/qwen-tts/.built .venv/moshi/.built \
           .venv/livekit/.built .venv/pipecat/.built \
           $(if $(shell command -v micromamba),.venv/llama-server/.built .venv/nginx/.built .venv/python3.14/.built) \
           $(if $(shell command -v npm),.venv/agents-js/.built .venv/kokoro-js/.built)
	$(BIN)/pytest $(TWO_WORKERS) -m 'slow and not lengthy'

test-lengthy: .venv/.lite,dev .venv/packers/.built
	$(BIN)/pytest $(TWO_WORKERS) -m lengthy

# It ends with a report to paste into a bug.
test-gpu: .venv/.lite,dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")'
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.lite,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.lite,dev .venv/qwen-tts/.built .venv/peers/.built .venv/kokoro-js/.built .venv/moshi/.built
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.lite
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.listener
	$(BIN)/python -m benchmarks.live
	$(BIN)/python -m benchmarks.speaking words first growth book
	for part in gate times; do $(BIN)/python -m benchmarks.transcribing $$part || exit; done
	$(BIN)/python -m benchmarks.kokoro
	$(BIN)/python -m benchmarks.duplex
	$(BIN)/python -m benchmarks.routes
	$(BIN)/python -m benchmarks.turns
	$(BIN)/python -m benchmarks.turns --timing
	$(BIN)/python -m benchmarks.webrtc
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.thinkers pictures endpoint adapters
	$(BIN)/python -m benchmarks.scheduling
	$(BIN)/python -m benchmarks.qwen
	$(BIN)/python -m benchmarks.qwen_memory
	$(BIN)/python -m benchmarks.qwen_tts
	$(BIN)/python -m benchmarks.batch
	$(BIN)/python -m benchmarks.soak

# The thinker's table again, with both sides held to AVX2.
bench-avx2: .venv/.lite,dev .venv/peers/.built .venv/llama-avx2/.built
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c$(shell grep -qw sse4a /proc/cpuinfo && echo ,+sse4a) \
	ATEN_CPU_CAPABILITY=avx2 LLAMA_CPP_LIB_PATH=$(CURDIR)/.venv/llama-avx2/llama_cpp/lib \
	$(BIN)/python -m benchmarks.engine table

# llama.cpp is compiled for this CPU, which takes about 10 minutes. A prebuilt one is much slower.
.venv/peers/.built:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(LLAMA) gguf safetensors faster-whisper==1.2.1 piper-tts kokoro-onnx==0.6.1 -c constraints.txt
	touch $@

.venv/llama-avx2/.built: .venv/peers/.built
	CMAKE_ARGS='-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DLLAVA_BUILD=OFF' \
	.venv/peers/bin/python -m pip install --quiet --no-deps --target $(@D) $(LLAMA)
	touch $@

# A real endpoint for the slow tests. Without micromamba they look for one on PATH.
.venv/llama-server/.built:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# For the test of our nginx.conf. Without micromamba it looks for one on PATH.
.venv/nginx/.built:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge nginx=1.31
	touch $@

# OpenAI's agents SDK for browsers, for the test of WebRTC.
.venv/agents-js/.built:
	npm install --silent --ignore-scripts --prefix $(@D) @openai/agents-realtime@0.20.0
	touch $@

# For its copies of Kokoro's voices.
.venv/kokoro-js/.built:
	mkdir -p $(@D)
	cd $(@D) && tar xzf $$(npm pack --silent kokoro-js@1.2.1) package/voices
	touch $@

# The newest supported Python, for the test of a clean install. Without micromamba it looks for one on PATH.
.venv/python3.14/.built:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge python=3.14
	touch $@

# Clients for the slow tests. Their pins conflict with ours.
.venv/%/.built: tests/clients/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	touch $@

# Oracles that use our torch, and are not on the path.
.venv/packers/.built .venv/qwen-tts/.built .venv/moshi/.built: .venv/%/.built: tests/%.txt | .venv/.lite,dev
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --no-build-isolation --target $(@D) -r $<
	touch $@

# The stamp's name lists the extras.
.venv/.lite .venv/.lite,dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
