# serve deploy deployments/configs/qwen3-omni-1gpu.yaml
# One GPU of 80 GB.
# docs/operate/gpu.md has the arithmetic. Not yet run on a GPU.
http_options:
  host: 127.0.0.1  # without this line, Serve listens on every interface: then it needs a key in OMNI_API_KEY
  port: 8000

applications:
  - name: omni
    route_prefix: /
    import_path: deployments.app:build
    args:
      model: Qwen/Qwen3-Omni-30B-A3B-Instruct
      stages:
        thinker: {num_gpus: 0.861}
        talker: {num_gpus: 0.111}
        codec: {num_gpus: 0.028}
