# serve deploy deployments/configs/qwen3-omni-2x48gb.yaml
# Two GPUs of 48 GB in one machine. Not yet run on a GPU or on this checkpoint.
# `omni plan` shows where the stages go; see docs/operate/fitting.md.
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
        thinker: {tensor_parallel: 2}
