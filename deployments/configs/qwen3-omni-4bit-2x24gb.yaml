# serve deploy deployments/configs/qwen3-omni-4bit-2x24gb.yaml
# Two GPUs of 24 GB in one machine. Not yet run on a GPU or on this checkpoint.
# `omni plan` shows where the stages go; see docs/operate/fitting.md.
http_options:
  host: 127.0.0.1  # without this line, Serve listens on every interface: then it needs a key in OMNI_API_KEY
  port: 8000

applications:
  - name: omni
    route_prefix: /
    import_path: deployments.app:build
    args:
      model: cyankiwi/Qwen3-Omni-30B-A3B-Instruct-AWQ-4bit
      stages:
        thinker: {tensor_parallel: 2}
