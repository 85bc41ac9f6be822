# serve deploy deployments/configs/qwen2.5-omni-4bit-1x24gb.yaml
# One GPU of 24 GB. Not yet run on a GPU or on this checkpoint.
# `omni plan` shows where the stages go; see docs/operate/fitting.md.
http_options:
  host: 127.0.0.1  # without this line, Serve listens on every interface: then it needs a key in OMNI_API_KEY
  port: 8000

applications:
  - name: omni
    route_prefix: /
    import_path: deployments.app:build
    args:
      model: Qwen/Qwen2.5-Omni-7B-AWQ
