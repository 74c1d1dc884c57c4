# The RLHFuse paper's 256 GPUs of 80 GB, with its batch of 512 in mini-batches of 64. Its larger models are out of
# reach, as the reference and the critic must fit on one GPU together to score.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata: {name: paper-scale}
spec:
  algorithm: {name: ppo}
  models:
    actor: {path: Qwen/Qwen2.5-14B-Instruct}
    critic: {path: Qwen/Qwen2.5-7B-Instruct}
  data: {path: ../short-answers/prompts.jsonl}  # put your own prompts and rewards here
  rewards:
    - {type: python, function: "../short-answers/rewards.py:correct"}
  sampling: {maxNewTokens: 2048}
  training: {steps: 1000, promptsPerStep: 512, miniBatches: 8}
  storage: {size: 2Ti, accessMode: ReadWriteMany}
  workers:
    generation:
      replicas: 32
      engine: vllm
      tensorParallel: 2
      resources: {limits: {nvidia.com/gpu: 2, memory: 192Gi}}
    reward:
      replicas: 32
      resources: {limits: {nvidia.com/gpu: 1, memory: 192Gi}}
    trainer:
      replicas: 20
      devicesPerReplica: 8
      pipelineParallel: 4
      tensorParallel: 8
      critic: {pipelineParallel: 4, tensorParallel: 4}
      resources: {limits: {nvidia.com/gpu: 8, memory: 768Gi}}
  fusion: {sharedScoring: false}
