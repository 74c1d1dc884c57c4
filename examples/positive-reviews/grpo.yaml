# Teaches a small GPT-2 to continue reviews kindly. A sentiment classifier gives the reward.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata:
  name: positive-reviews
spec:
  algorithm: {name: grpo, groupSize: 8, klCoefficient: 0.04}
  models:
    actor: {path: distilbert/distilgpt2}
  data: {path: prompts.jsonl}
  rewards:
    - type: model
      name: sentiment
      path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
      input: completion
  sampling: {maxNewTokens: 20}
  training: {steps: 32, promptsPerStep: 4, learningRate: 5.0e-5}
