apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata: {name: pipelined-ppo}
spec:
  algorithm: {name: ppo}
  models:
    actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {path: ../../examples/positive-reviews/prompts.jsonl}
  rewards:
    - {type: model, path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, input: completion}
  sampling: {maxNewTokens: 64}
  training: {steps: 5, promptsPerStep: 16}
  workers:
    trainer: {replicas: 2, pipelineParallel: 2}
