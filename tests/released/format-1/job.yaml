# `run` is this job as release 0.1.0 left it after step 2, and `final.safetensors` is the model that it went on to.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata: {name: stored}
spec:
  algorithm: {name: ppo}
  models:
    actor: {path: ./actor}
  data: {path: prompts.jsonl}
  rewards:
    - {type: python, function: "rewards.py:length"}
  sampling: {maxNewTokens: 6}
  training: {steps: 4, promptsPerStep: 3, checkpointEvery: 2, learningRate: 1.0e-2, adamEpsilon: 1.0e-4}
