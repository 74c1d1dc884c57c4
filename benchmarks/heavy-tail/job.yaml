# Every step has 28 questions that ask for one word and one request for a long story, on two workers.
apiVersion: rlhfuse.io/v1alpha1
kind: RLHFJob
metadata:
  name: heavy-tail
spec:
  algorithm: {name: grpo, groupSize: 4, klCoefficient: 0.04}
  models:
    actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {path: prompts.jsonl, shuffle: false}
  rewards:
    - {type: model, path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, input: completion}
  sampling: {maxNewTokens: 768}
  training: {steps: 3, promptsPerStep: 29, learningRate: 1.0e-6}
  workers:
    trainer: {replicas: 2}
