# serve deploy deployments/configs/qwen2.5-omni-1gpu.yaml
# One GPU of 40 GB or more; for Qwen/Qwen2.5-Omni-3B, 24 GB.
# docs/operate/gpu.md has the arithmetic. Not yet run on a GPU.
http_options:
  host: 127.0.0.1  # without this line, Serve listens on every interface: then it needs a key in OMNI_API_KEY
  port: 8000

applications:
  - name: omni
    route_prefix: /
    import_path: deployments.app:build
    args:
      model: Qwen/Qwen2.5-Omni-7B
      stages:
        thinker: {num_gpus: 0.7}
        talker: {num_gpus: 0.18}
        codec: {num_gpus: 0.12}
