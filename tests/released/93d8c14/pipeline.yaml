version: 1
model: tests.toys:graph
system_prompt: Count.
controllers:
  short: {use: budget, limit: 40}
stages:
  talker: {replicas: 2, threads: 1}
server: {dialect: vllm-omni}
limits: {max_requests: 16}
