# One 80 GB GPU that takes turns: vLLM samples, then sleeps while the same worker scores and trains.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata: {name: one-gpu}
spec:
  algorithm: {name: grpo, groupSize: 8}
  models:
    actor: {path: Qwen/Qwen2.5-1.5B-Instruct}
  data: {path: ../short-answers/prompts.jsonl}  # put your own prompts and rewards here
  rewards:
    - {type: python, function: "../short-answers/rewards.py:correct"}
  sampling: {maxNewTokens: 1024}
  training: {steps: 200, promptsPerStep: 16}
  storage: {size: 100Gi}
  workers:
    generation: {engine: vllm}
    trainer:
      resources: {limits: {nvidia.com/gpu: 1, memory: 64Gi}}
