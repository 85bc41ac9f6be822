# OMNI_API_KEY=sesame docker compose up cpu
# OMNI_API_KEY=sesame MODEL=Qwen/Qwen2.5-Omni-7B docker compose up cuda
x-omni: &omni
  command: ["${MODEL:-lite}"]
  environment:
    OMNI_API_KEY: ${OMNI_API_KEY:?set OMNI_API_KEY to the key that clients must send}
    HF_TOKEN:
  ports: ["127.0.0.1:8000:8000"]  # without the address, other machines can reach it too
  volumes: [cache:/home/omni/.cache]
  shm_size: 4gb  # for Ray's object store
  init: true
  restart: unless-stopped
  stop_grace_period: 15m  # running replies finish, within limits.request_timeout

services:
  cpu:
    <<: *omni
    build: .
  cuda:
    <<: *omni
    profiles: [cuda]
    build: {context: ., args: {TORCH: cu130}}
    gpus: all

volumes:
  cache:
