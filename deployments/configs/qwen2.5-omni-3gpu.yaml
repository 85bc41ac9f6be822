# serve deploy deployments/configs/qwen2.5-omni-3gpu.yaml
# Three GPUs of 24 GB or more.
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
        thinker: {num_gpus: 1}
        talker: {num_gpus: 1}
        codec: {num_gpus: 1}
