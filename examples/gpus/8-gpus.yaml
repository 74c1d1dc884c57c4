# One node of eight 80 GB GPUs, each of which takes turns at every stage. The model is too large for whole copies.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata: {name: eight-gpus}
spec:
  algorithm: {name: grpo, groupSize: 8}
  models:
    actor: {path: Qwen/Qwen2.5-7B-Instruct}
  data: {path: ../short-answers/prompts.jsonl}  # put your own prompts and rewards here
  rewards:
    - {type: python, function: "../short-answers/rewards.py:correct"}
  sampling: {maxNewTokens: 2048}
  training: {steps: 500, promptsPerStep: 64}
  storage: {size: 400Gi}
  workers:
    generation: {engine: vllm}
    trainer:
      devicesPerReplica: 8
      tensorParallel: 2
      resources: {limits: {nvidia.com/gpu: 8, memory: 768Gi}}
