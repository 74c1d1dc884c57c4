# The same task with PPO and its four models: actor, reference, reward model and critic.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata:
  name: positive-reviews-ppo
spec:
  algorithm: {name: ppo, klCoefficient: 0.01}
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
  training: {steps: 30, promptsPerStep: 32, miniBatches: 2, learningRate: 3.0e-5}
