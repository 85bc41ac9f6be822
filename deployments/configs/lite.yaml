# serve deploy deployments/configs/lite.yaml
http_options:
  host: 127.0.0.1  # without this line, Serve listens on every interface: then it needs a key in OMNI_API_KEY
  port: 8000

applications:
  - name: omni
    route_prefix: /
    import_path: deployments.app:build
    args:  # the keys of docs/operate/configuration.md
      model: lite
      voice: ljspeech
      stages:
        thinker:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
