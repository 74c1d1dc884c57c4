# Teaches a chat model to answer correctly and briefly, with two Python rewards.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata:
  name: short-answers
spec:
  algorithm: {name: rloo, groupSize: 8, klCoefficient: 0.001}
  models:
    actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {path: prompts.jsonl}
  rewards:
    - {type: python, function: "rewards.py:correct"}
    - {type: python, function: "rewards.py:brief", weight: 0.5}
  sampling: {maxNewTokens: 32}
  training: {steps: 16, promptsPerStep: 4, learningRate: 2.0e-5}
