# Generated from core/rlhfuse/spec by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlhfjobs.rlhfuse.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rlhfuse.io
  scope: Namespaced
  names:
    kind: RLHFJob
    plural: rlhfjobs
    singular: rlhfjob
    shortNames:
    - rlhf
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Of
      type: integer
      jsonPath: .spec.training.steps
    - name: Reward
      type: number
      jsonPath: .status.reward
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Reason
      type: string
      priority: 1
      jsonPath: .status.conditions[?(@.type=="Running")].reason
    schema:
      openAPIV3Schema:
        description: A language model to train from feedback, and the pods to train it in.
        type: object
        required:
        - spec
        properties:
          spec:
            properties:
              suspend:
                description: 'Kubernetes: while true the job has no pods. It goes on from its last checkpoint, and spends
                  no retry.'
                type: boolean
                default: false
              backoffLimit:
                description: 'Kubernetes: restarts from the last checkpoint before the job has failed.'
                maximum: 2147483647
                minimum: 0
                type: integer
                default: 3
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: 'Kubernetes: the job fails this long after it started or was last resumed.'
              startupDeadlineSeconds:
                description: 'Kubernetes: an attempt fails if its pods are not all running after this long. Time in a queue
                  does not count.'
                maximum: 2147483647
                minimum: 1
                type: integer
                default: 1800
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'Kubernetes: the job and its pods are deleted this long after it ends. Its claim stays.'
              storage:
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: 'An existing PersistentVolumeClaim. Default: `NAME-run`, which the operator creates and never
                      deletes.'
                  path:
                    maxLength: 1024
                    pattern: ^\.?[^./][^/]*(/\.?[^./][^/]*)*$
                    type: string
                    description: "The run's folder inside the claim. Default: the job's name."
                  size:
                    minimum: 0
                    pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    x-kubernetes-preserve-unknown-fields: true
                    description: "Of a claim that the operator creates. Default: the chart's, 50Gi."
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: "Of a claim that the operator creates. Default: the chart's, or the cluster's."
                  accessMode:
                    enum:
                    - ReadWriteOnce
                    - ReadWriteMany
                    type: string
                    description: Of a claim that the operator creates. `ReadWriteOnce`, the chart's default, keeps its 
                      users on one node.
                type: object
                description: "Kubernetes: the claim that holds the run's folder. Pods see it at `/storage`."
                default: {}
              files:
                properties:
                  configMapName:
                    description: The ConfigMap that relative paths are read from.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  items:
                    items:
                      properties:
                        key:
                          description: A key of the ConfigMap.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                        path:
                          description: The relative path at which it appears.
                          maxLength: 1024
                          pattern: ^\.?[^./][^/]*(/\.?[^./][^/]*)*$
                          type: string
                      required:
                      - key
                      - path
                      type: object
                    maxItems: 256
                    type: array
                    description: 'Where its keys appear. Default: each under its own name.'
                required:
                - configMapName
                type: object
                description: 'Kubernetes: data and reward code. `rlhfuse submit` fills it in. Default: the ConfigMap `NAME-files`,
                  if any.'
              hubToken:
                properties:
                  secretName:
                    description: A Secret in the job's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  key:
                    description: Its key that holds the token.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                    default: token
                required:
                - secretName
                type: object
                description: 'Kubernetes: gives every pod `HF_TOKEN`, for private or gated models and data.'
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        type: object
                        description: Added to the pod's.
                        additionalProperties:
                          type: string
                      annotations:
                        type: object
                        description: Added to the pod's.
                        additionalProperties:
                          type: string
                    type: object
                    description: Labels and annotations.
                  spec:
                    properties:
                      containers:
                        items:
                          properties:
                            name:
                              description: '`rlhfuse` is the container that runs the job. Any other is added beside it.'
                              maxLength: 4096
                              minLength: 1
                              type: string
                            image:
                              maxLength: 4096
                              minLength: 1
                              type: string
                              description: "Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA GPU, else
                                its CPU image."
                            resources:
                              type: object
                              description: As in a pod. The role's own `resources` are laid over these.
                              x-kubernetes-preserve-unknown-fields: true
                            env:
                              items:
                                properties:
                                  name:
                                    description: An entry replaces an earlier one of the same name.
                                    maxLength: 4096
                                    minLength: 1
                                    type: string
                                required:
                                - name
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                              description: Environment variables, as in a pod.
                            volumeMounts:
                              items:
                                properties:
                                  name:
                                    description: The volume.
                                    maxLength: 4096
                                    minLength: 1
                                    type: string
                                  mountPath:
                                    description: Where it appears.
                                    maxLength: 4096
                                    minLength: 1
                                    type: string
                                required:
                                - name
                                - mountPath
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                              description: As in a pod.
                          required:
                          - name
                          type: object
                          x-kubernetes-validations:
                          - rule: self.name == 'rlhfuse' || has(self.image)
                            fieldPath: .name
                            message: should be 'rlhfuse', or the container needs an image of its own
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 32
                        type: array
                        description: Merged by name.
                      volumes:
                        items:
                          properties:
                            name:
                              description: An entry replaces an earlier one of the same name.
                              maxLength: 4096
                              minLength: 1
                              type: string
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        description: As in a pod.
                    type: object
                    description: Any fields of a pod's spec; see `kubectl explain pod.spec`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: "Kubernetes: laid over every pod of the job. The job's container is named `rlhfuse`."
              coordinator:
                properties:
                  resources:
                    properties:
                      requests:
                        type: object
                        description: What the scheduler reserves.
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        type: object
                        description: The most that the container may use. Devices such as `nvidia.com/gpu` go here.
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: 'Kubernetes: the `requests` and `limits` of each of these pods.'
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            type: object
                            description: Added to the pod's.
                            additionalProperties:
                              type: string
                          annotations:
                            type: object
                            description: Added to the pod's.
                            additionalProperties:
                              type: string
                        type: object
                        description: Labels and annotations.
                      spec:
                        properties:
                          containers:
                            items:
                              properties:
                                name:
                                  description: '`rlhfuse` is the container that runs the job. Any other is added beside it.'
                                  maxLength: 4096
                                  minLength: 1
                                  type: string
                                image:
                                  maxLength: 4096
                                  minLength: 1
                                  type: string
                                  description: "Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA GPU,
                                    else its CPU image."
                                resources:
                                  type: object
                                  description: As in a pod. The role's own `resources` are laid over these.
                                  x-kubernetes-preserve-unknown-fields: true
                                env:
                                  items:
                                    properties:
                                      name:
                                        description: An entry replaces an earlier one of the same name.
                                        maxLength: 4096
                                        minLength: 1
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                                  description: Environment variables, as in a pod.
                                volumeMounts:
                                  items:
                                    properties:
                                      name:
                                        description: The volume.
                                        maxLength: 4096
                                        minLength: 1
                                        type: string
                                      mountPath:
                                        description: Where it appears.
                                        maxLength: 4096
                                        minLength: 1
                                        type: string
                                    required:
                                    - name
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                                  description: As in a pod.
                              required:
                              - name
                              type: object
                              x-kubernetes-validations:
                              - rule: self.name == 'rlhfuse' || has(self.image)
                                fieldPath: .name
                                message: should be 'rlhfuse', or the container needs an image of its own
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 32
                            type: array
                            description: Merged by name.
                          volumes:
                            items:
                              properties:
                                name:
                                  description: An entry replaces an earlier one of the same name.
                                  maxLength: 4096
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                            description: As in a pod.
                        type: object
                        description: Any fields of a pod's spec; see `kubectl explain pod.spec`.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: 'Kubernetes: laid over `spec.podTemplate` for these pods.'
                type: object
                description: "Kubernetes: the pod that runs the training loop and holds the data's rows. It needs no GPU."
                default: {}
              algorithm:
                type: object
                required:
                - name
                properties:
                  groupSize:
                    description: "grpo: Completions sampled for each prompt. Default: 8.\nppo, reinforce: Completions sampled
                      for each prompt. Default: 1.\nrloo: Completions sampled for each prompt. Default: 4."
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  klCoefficient:
                    description: Weight of the KL to the reference. At 0 no reference is loaded.
                    minimum: 0
                    type: number
                    default: 0.04
                  normalizeAdvantages:
                    description: "grpo, ppo, reinforce: Divide advantages by their standard deviation: the group's for `grpo`,
                      the step's for the others. Default: true.\nrloo: Divide advantages by their standard deviation over
                      the step. Default: false."
                    type: boolean
                  clipRange:
                    description: The importance ratio is clipped to 1 ± this.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                    default: 0.2
                  clipRangeHigh:
                    exclusiveMinimum: true
                    type: number
                    description: 'A separate upper range (DAPO uses 0.28). Default: `clipRange`.'
                    minimum: 0
                  importanceSampling:
                    type: boolean
                    description: 'Weigh each token by its probability in the trainer over that in the sampler. Default: with
                      vLLM or bfloat16.'
                  importanceCap:
                    description: The most that such a weight can be.
                    type: number
                    minimum: 1
                    default: 2.0
                  lossAggregation:
                    description: The mean over tokens; the mean of each sample's mean; or the sum divided by samples x 
                      `maxNewTokens`.
                    enum:
                    - token
                    - sequence
                    - constant
                    type: string
                    default: token
                  maskTruncated:
                    description: Keep samples that hit `maxNewTokens` out of the loss (DAPO). They still count in the 
                      baseline.
                    type: boolean
                    default: false
                  name:
                    description: "grpo: Advantages relative to the group; the KL is a term of the loss.\nppo: A critic and
                      GAE give an advantage per token; the KL is part of the per-token reward.\nrloo: The baseline is the
                      mean of the group's other samples; the KL is part of the reward.\nreinforce: The baseline is the group's
                      mean, or the step's when `groupSize` is 1; the KL is part of the reward."
                    type: string
                    enum:
                    - grpo
                    - ppo
                    - rloo
                    - reinforce
                  overlongPenalty:
                    properties:
                      bufferTokens:
                        description: The penalty grows linearly over this many tokens before `maxNewTokens`.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      factor:
                        description: The penalty at `maxNewTokens`.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                        default: 1.0
                    required:
                    - bufferTokens
                    type: object
                    description: 'grpo: Subtract a penalty from the reward of samples that come near the length limit (DAPO).'
                  dynamicSampling:
                    properties:
                      maxRounds:
                        description: Most rounds of sampling in a step. After them the step trains on the untied groups 
                          that it has.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        default: 4
                    type: object
                    description: 'grpo: Replace groups whose rewards are all equal with groups of fresh prompts (DAPO).'
                  gamma:
                    description: 'ppo: Discount per token. Default: 1.0.'
                    maximum: 1
                    minimum: 0
                    type: number
                  gaeLambda:
                    description: "ppo: GAE's lambda. Default: 0.95."
                    maximum: 1
                    minimum: 0
                    type: number
                  valueClipRange:
                    description: 'ppo: The value loss is clipped this far from the values at sampling time. Default: 0.2.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                x-kubernetes-validations:
                - rule: "!has(self.overlongPenalty) || self.name in ['grpo']"
                  fieldPath: .overlongPenalty
                  message: 'is only for name: grpo'
                - rule: "!has(self.dynamicSampling) || self.name in ['grpo']"
                  fieldPath: .dynamicSampling
                  message: 'is only for name: grpo'
                - rule: "!has(self.gamma) || self.name in ['ppo']"
                  fieldPath: .gamma
                  message: 'is only for name: ppo'
                - rule: "!has(self.gaeLambda) || self.name in ['ppo']"
                  fieldPath: .gaeLambda
                  message: 'is only for name: ppo'
                - rule: "!has(self.valueClipRange) || self.name in ['ppo']"
                  fieldPath: .valueClipRange
                  message: 'is only for name: ppo'
                - rule: self.name != 'grpo' || (!has(self.groupSize) || self.groupSize >= 2)
                  fieldPath: .groupSize
                  message: should be 2 or more
                - rule: self.name != 'rloo' || (!has(self.groupSize) || self.groupSize >= 2)
                  fieldPath: .groupSize
                  message: should be 2 or more
                description: How rewards become updates. `name` decides which other fields apply.
              models:
                properties:
                  actor:
                    properties:
                      path:
                        description: Hub name or folder.
                        maxLength: 4096
                        minLength: 1
                        type: string
                    required:
                    - path
                    type: object
                    description: The model that is trained.
                  reference:
                    properties:
                      path:
                        description: Hub name or folder.
                        maxLength: 4096
                        minLength: 1
                        type: string
                    required:
                    - path
                    type: object
                    description: "The model that the KL is measured to. Default: the actor's starting weights."
                  critic:
                    properties:
                      path:
                        description: Hub name or folder.
                        maxLength: 4096
                        minLength: 1
                        type: string
                    required:
                    - path
                    type: object
                    description: "`ppo` only: a language model, or a reward model with one output. Default: the actor's backbone,
                      a new head."
                required:
                - actor
                type: object
                description: The language models.
              data:
                properties:
                  path:
                    description: 'A JSON Lines file with one prompt a row: a path, or `hf://datasets/ORG/NAME/FILE`.'
                    maxLength: 4096
                    minLength: 1
                    type: string
                  promptColumn:
                    description: The column that holds the prompt, as text or as chat messages.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    default: prompt
                  shuffle:
                    description: Take the rows in a fresh seeded order on each pass.
                    type: boolean
                    default: true
                  maxPromptTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "Longer prompts are skipped and counted. Default: the models' window less `maxNewTokens`."
                required:
                - path
                type: object
                description: The prompts.
              rewards:
                description: A sample's reward is the weighted sum of these. `type` decides which other fields apply.
                items:
                  type: object
                  required:
                  - type
                  properties:
                    name:
                      maxLength: 4096
                      minLength: 1
                      type: string
                      description: "Its name in metrics and samples. Default: the model's or the function's name."
                    weight:
                      description: Its factor in the sum.
                      type: number
                      default: 1.0
                    type:
                      description: "model: A Hugging Face sequence classifier or reward model.\npython: A function with TRL's
                        or verl's signature."
                      type: string
                      enum:
                      - model
                      - python
                    path:
                      description: 'model: Hub name or folder.'
                      maxLength: 4096
                      minLength: 1
                      type: string
                    label:
                      maxLength: 4096
                      minLength: 1
                      type: string
                      description: "model: The reward is this label's probability. Leave it out for a model with one output."
                    input:
                      description: 'model: What the model reads: prompt and completion, or the completion alone. Default:
                        "conversation".'
                      enum:
                      - conversation
                      - completion
                      type: string
                    function:
                      description: 'python: `file.py:name`, or `package.module:name`.'
                      maxLength: 4096
                      minLength: 1
                      type: string
                    timeoutSeconds:
                      description: 'python: Limit on one call. A sample that exceeds it when scored alone has failed. Default:
                        300.'
                      exclusiveMinimum: true
                      maximum: 1000000
                      type: number
                      minimum: 0
                  x-kubernetes-validations:
                  - rule: "!has(self.path) || self.type in ['model']"
                    fieldPath: .path
                    message: 'is only for type: model'
                  - rule: has(self.path) || !(self.type in ['model'])
                    fieldPath: .path
                    message: is required
                  - rule: "!has(self.label) || self.type in ['model']"
                    fieldPath: .label
                    message: 'is only for type: model'
                  - rule: "!has(self.input) || self.type in ['model']"
                    fieldPath: .input
                    message: 'is only for type: model'
                  - rule: "!has(self.__function__) || self.type in ['python']"
                    fieldPath: .function
                    message: 'is only for type: python'
                  - rule: has(self.__function__) || !(self.type in ['python'])
                    fieldPath: .function
                    message: is required
                  - rule: "!has(self.timeoutSeconds) || self.type in ['python']"
                    fieldPath: .timeoutSeconds
                    message: 'is only for type: python'
                  - rule: self.type != 'python' || (!has(self.__function__) || 
                      self.__function__.matches(r'^.+:[\pL_][\pL\pN_]*$'))
                    fieldPath: .function
                    message: should look like 'rewards.py:score'
                maxItems: 64
                minItems: 1
                type: array
              sampling:
                properties:
                  maxNewTokens:
                    description: Longest completion, its stop token included.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 256
                  temperature:
                    description: Logits are divided by this.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                    default: 1.0
                  topK:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Sample among this many most likely tokens.
                  topP:
                    description: Sample among the fewest most likely tokens that hold this much probability, after 
                      `topK`.
                    exclusiveMinimum: true
                    type: number
                    maximum: 1
                    minimum: 0
                    default: 1.0
                type: object
                description: How completions are drawn.
                default: {}
              training:
                properties:
                  steps:
                    description: Rounds of sampling, scoring and training.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 100
                  promptsPerStep:
                    description: Prompts in a step. Each gives `groupSize` samples.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 4
                  miniBatches:
                    description: Optimizer updates per pass over a step's samples.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 1
                  epochs:
                    description: Passes over a step's samples.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 1
                  learningRate:
                    description: The actor's peak learning rate.
                    minimum: 0
                    type: number
                    default: 1e-06
                  criticLearningRate:
                    minimum: 0
                    type: number
                    description: "The critic's peak learning rate (`ppo`). Default: the actor's."
                  schedule:
                    description: How learning rates fall toward 0 after the warm-up. They change once a step.
                    enum:
                    - constant
                    - linear
                    - cosine
                    type: string
                    default: constant
                  warmupSteps:
                    description: Steps over which learning rates rise linearly to their peak.
                    minimum: 0
                    type: integer
                    default: 0
                  optimizer:
                    description: '`sgd` is plain, with no momentum.'
                    enum:
                    - adamw
                    - sgd
                    type: string
                    default: adamw
                  adamBeta1:
                    description: AdamW's first-moment decay.
                    minimum: 0
                    type: number
                    exclusiveMaximum: true
                    maximum: 1
                    default: 0.9
                  adamBeta2:
                    description: AdamW's second-moment decay.
                    minimum: 0
                    type: number
                    exclusiveMaximum: true
                    maximum: 1
                    default: 0.999
                  adamEpsilon:
                    description: AdamW's epsilon.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                    default: 1e-08
                  weightDecay:
                    description: Applies to matrices, not to biases or norms.
                    minimum: 0
                    type: number
                    default: 0.0
                  maxGradNorm:
                    minimum: 0
                    type: number
                    description: "Each model's gradient is clipped to this norm. `0` or `null`: no clipping."
                    nullable: true
                    default: 1.0
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Tokens in one pass: it sets memory use, never the result. Default: 512 on a CPU; on a GPU,
                      by its room.'
                  checkpointEvery:
                    description: Steps between checkpoints. The last step has one too.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 10
                  seed:
                    description: Seeds prompt order, sampling, mini-batches and the critic's head.
                    minimum: 0
                    type: integer
                    default: 0
                type: object
                description: Steps, batch sizes and the optimizer.
                default: {}
              workers:
                properties:
                  generation:
                    properties:
                      resources:
                        properties:
                          requests:
                            type: object
                            description: What the scheduler reserves.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that the container may use. Devices such as `nvidia.com/gpu` go here.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: the `requests` and `limits` of each of these pods.'
                      podTemplate:
                        properties:
                          metadata:
                            properties:
                              labels:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                              annotations:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                            type: object
                            description: Labels and annotations.
                          spec:
                            properties:
                              containers:
                                items:
                                  properties:
                                    name:
                                      description: '`rlhfuse` is the container that runs the job. Any other is added beside
                                        it.'
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                    image:
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                      description: "Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA
                                        GPU, else its CPU image."
                                    resources:
                                      type: object
                                      description: As in a pod. The role's own `resources` are laid over these.
                                      x-kubernetes-preserve-unknown-fields: true
                                    env:
                                      items:
                                        properties:
                                          name:
                                            description: An entry replaces an earlier one of the same name.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: Environment variables, as in a pod.
                                    volumeMounts:
                                      items:
                                        properties:
                                          name:
                                            description: The volume.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                          mountPath:
                                            description: Where it appears.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        - mountPath
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: As in a pod.
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-validations:
                                  - rule: self.name == 'rlhfuse' || has(self.image)
                                    fieldPath: .name
                                    message: should be 'rlhfuse', or the container needs an image of its own
                                  x-kubernetes-preserve-unknown-fields: true
                                maxItems: 32
                                type: array
                                description: Merged by name.
                              volumes:
                                items:
                                  properties:
                                    name:
                                      description: An entry replaces an earlier one of the same name.
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                                description: As in a pod.
                            type: object
                            description: Any fields of a pod's spec; see `kubectl explain pod.spec`.
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: laid over `spec.podTemplate` for these pods.'
                      replicas:
                        description: Dedicated generation workers. At 0 the trainer's workers generate.
                        maximum: 1024
                        minimum: 0
                        type: integer
                        default: 0
                      engine:
                        enum:
                        - torch
                        - vllm
                        type: string
                        description: 'The engine that samples. Default: `vllm` where it is installed and each worker has a
                          GPU of its own.'
                      tensorParallel:
                        description: Devices of each dedicated worker, which share the actor's matrices (`vllm`).
                        maximum: 16
                        minimum: 1
                        type: integer
                        default: 1
                      maxBatchSize:
                        description: Most samples that a worker decodes at once, in whole groups. Free memory may lower 
                          it.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        default: 256
                    type: object
                    description: The workers that sample completions.
                    x-kubernetes-validations:
                    - rule: self.replicas > 0 || !(has(self.resources) || has(self.podTemplate))
                      fieldPath: .replicas
                      message: is 0, so no pod would get this role's resources or podTemplate
                    - rule: "!has(self.tensorParallel) || self.tensorParallel == 1 || self.replicas > 0 && has(self.engine)
                        && self.engine == 'vllm'"
                      fieldPath: .tensorParallel
                      message: 'needs dedicated replicas with engine: vllm'
                    default: {}
                  reward:
                    properties:
                      resources:
                        properties:
                          requests:
                            type: object
                            description: What the scheduler reserves.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that the container may use. Devices such as `nvidia.com/gpu` go here.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: the `requests` and `limits` of each of these pods.'
                      podTemplate:
                        properties:
                          metadata:
                            properties:
                              labels:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                              annotations:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                            type: object
                            description: Labels and annotations.
                          spec:
                            properties:
                              containers:
                                items:
                                  properties:
                                    name:
                                      description: '`rlhfuse` is the container that runs the job. Any other is added beside
                                        it.'
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                    image:
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                      description: "Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA
                                        GPU, else its CPU image."
                                    resources:
                                      type: object
                                      description: As in a pod. The role's own `resources` are laid over these.
                                      x-kubernetes-preserve-unknown-fields: true
                                    env:
                                      items:
                                        properties:
                                          name:
                                            description: An entry replaces an earlier one of the same name.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: Environment variables, as in a pod.
                                    volumeMounts:
                                      items:
                                        properties:
                                          name:
                                            description: The volume.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                          mountPath:
                                            description: Where it appears.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        - mountPath
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: As in a pod.
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-validations:
                                  - rule: self.name == 'rlhfuse' || has(self.image)
                                    fieldPath: .name
                                    message: should be 'rlhfuse', or the container needs an image of its own
                                  x-kubernetes-preserve-unknown-fields: true
                                maxItems: 32
                                type: array
                                description: Merged by name.
                              volumes:
                                items:
                                  properties:
                                    name:
                                      description: An entry replaces an earlier one of the same name.
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                                description: As in a pod.
                            type: object
                            description: Any fields of a pod's spec; see `kubectl explain pod.spec`.
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: laid over `spec.podTemplate` for these pods.'
                      replicas:
                        description: Dedicated workers for rewards, the reference and the critic's values. At 0 the 
                          trainer's workers score.
                        maximum: 1024
                        minimum: 0
                        type: integer
                        default: 0
                    type: object
                    description: The workers that score them.
                    x-kubernetes-validations:
                    - rule: self.replicas > 0 || !(has(self.resources) || has(self.podTemplate))
                      fieldPath: .replicas
                      message: is 0, so no pod would get this role's resources or podTemplate
                    default: {}
                  trainer:
                    properties:
                      resources:
                        properties:
                          requests:
                            type: object
                            description: What the scheduler reserves.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that the container may use. Devices such as `nvidia.com/gpu` go here.
                            additionalProperties:
                              minimum: 0
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: the `requests` and `limits` of each of these pods.'
                      podTemplate:
                        properties:
                          metadata:
                            properties:
                              labels:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                              annotations:
                                type: object
                                description: Added to the pod's.
                                additionalProperties:
                                  type: string
                            type: object
                            description: Labels and annotations.
                          spec:
                            properties:
                              containers:
                                items:
                                  properties:
                                    name:
                                      description: '`rlhfuse` is the container that runs the job. Any other is added beside
                                        it.'
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                    image:
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                      description: "Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA
                                        GPU, else its CPU image."
                                    resources:
                                      type: object
                                      description: As in a pod. The role's own `resources` are laid over these.
                                      x-kubernetes-preserve-unknown-fields: true
                                    env:
                                      items:
                                        properties:
                                          name:
                                            description: An entry replaces an earlier one of the same name.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: Environment variables, as in a pod.
                                    volumeMounts:
                                      items:
                                        properties:
                                          name:
                                            description: The volume.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                          mountPath:
                                            description: Where it appears.
                                            maxLength: 4096
                                            minLength: 1
                                            type: string
                                        required:
                                        - name
                                        - mountPath
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                      description: As in a pod.
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-validations:
                                  - rule: self.name == 'rlhfuse' || has(self.image)
                                    fieldPath: .name
                                    message: should be 'rlhfuse', or the container needs an image of its own
                                  x-kubernetes-preserve-unknown-fields: true
                                maxItems: 32
                                type: array
                                description: Merged by name.
                              volumes:
                                items:
                                  properties:
                                    name:
                                      description: An entry replaces an earlier one of the same name.
                                      maxLength: 4096
                                      minLength: 1
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                                description: As in a pod.
                            type: object
                            description: Any fields of a pod's spec; see `kubectl explain pod.spec`.
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: 'Kubernetes: laid over `spec.podTemplate` for these pods.'
                      replicas:
                        description: Trainer workers. Their ranks, divided by a model's pipeline and tensor parallelism,
                          are its copies.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      devicesPerReplica:
                        description: Ranks of each worker, a process and a device each. On Kubernetes they share a pod.
                        maximum: 16
                        minimum: 1
                        type: integer
                        default: 1
                      backend:
                        enum:
                        - torch
                        - megatron
                        type: string
                        description: 'The back end that trains. Default: `megatron` with tensor parallelism, else `torch`.'
                      pipelineParallel:
                        description: Pipeline stages of a model.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      tensorParallel:
                        description: Ranks that share each matrix (`megatron`).
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      critic:
                        properties:
                          pipelineParallel:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: "The critic's pipeline stages. Default: the actor's."
                          tensorParallel:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: "Ranks that share each of the critic's matrices. Default: the actor's."
                        type: object
                        description: "`ppo` only: the critic's own parallelism, on the same ranks."
                      fullySharded:
                        type: boolean
                        description: 'Shard each layer over all ranks by FSDP2 (`torch`, no pipeline). Default: only where
                          whole copies do not fit.'
                    type: object
                    description: The workers that update the weights.
                    x-kubernetes-validations:
                    - rule: '!has(self.replicas) || (self.replicas * self.devicesPerReplica <= 1024)'
                      fieldPath: .devicesPerReplica
                      message: gives more than 1,024 ranks
                    - rule: '!has(self.replicas) || (self.replicas * self.devicesPerReplica % (self.pipelineParallel * self.tensorParallel)
                        == 0)'
                      fieldPath: .replicas
                      message: the trainer's ranks are no multiple of pipelineParallel x tensorParallel
                    - rule: '!has(self.replicas) || (!has(self.critic) || self.replicas * self.devicesPerReplica % ((has(self.critic)
                        && has(self.critic.pipelineParallel) ? self.critic.pipelineParallel : self.pipelineParallel) * (has(self.critic)
                        && has(self.critic.tensorParallel) ? self.critic.tensorParallel : self.tensorParallel)) == 0)'
                      fieldPath: .critic
                      message: the trainer's ranks are no multiple of pipelineParallel x tensorParallel
                    - rule: '!has(self.replicas) || (self.tensorParallel % (has(self.critic) && has(self.critic.tensorParallel)
                        ? self.critic.tensorParallel : self.tensorParallel) == 0 || (has(self.critic) && has(self.critic.tensorParallel)
                        ? self.critic.tensorParallel : self.tensorParallel) % self.tensorParallel == 0)'
                      fieldPath: .critic.tensorParallel
                      message: should divide the actor's, or be a multiple of it
                    - rule: "!has(self.replicas) || (!has(self.backend) || self.backend == 'megatron' || self.tensorParallel
                        * (has(self.critic) && has(self.critic.tensorParallel) ? self.critic.tensorParallel : self.tensorParallel)
                        == 1)"
                      fieldPath: .backend
                      message: only megatron has tensor parallelism
                    - rule: "!has(self.replicas) || (!has(self.fullySharded) || !self.fullySharded || (!has(self.backend)
                        || self.backend == 'torch') && self.pipelineParallel * self.tensorParallel * (has(self.critic) &&
                        has(self.critic.pipelineParallel) ? self.critic.pipelineParallel : self.pipelineParallel) * (has(self.critic)
                        && has(self.critic.tensorParallel) ? self.critic.tensorParallel : self.tensorParallel) == 1)"
                      fieldPath: .fullySharded
                      message: is for the torch back end without pipeline stages
                    default: {}
                  weightSync:
                    enum:
                    - broadcast
                    - grpc
                    type: string
                    description: 'By torch.distributed or by gRPC. Default: the first, if all workers are trainers or have
                      GPUs of their own.'
                  healthDeadlineSeconds:
                    description: A worker that answers no health check for this long has failed.
                    exclusiveMinimum: true
                    maximum: 1000000
                    type: number
                    minimum: 0
                    default: 60
                  callDeadlineSeconds:
                    description: Longest that a worker may take over one stage of a step, or over loading its models.
                    exclusiveMinimum: true
                    maximum: 1000000
                    type: number
                    minimum: 0
                    default: 21600
                type: object
                description: Processes on one machine, pods on Kubernetes. They never change what is learned.
                default: {}
              fusion:
                properties:
                  interStage:
                    description: 'Free workers score and train while others still decode. `false`: a barrier after each stage,
                      and no migration.'
                    type: boolean
                    default: true
                  migration:
                    properties:
                      ratio:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'Gather the unfinished samples once they are fewer than this share; 0 is never. Default:
                          chosen by simulation.'
                      mechanism:
                        enum:
                        - kvCache
                        - tokens
                        type: string
                        description: 'Move a sample with its cache, or as tokens to be prefilled again. Default: whichever
                          measures quicker.'
                    type: object
                    description: How the long tail is gathered on few generation workers, to free the others.
                    default: {}
                  sharedScoring:
                    description: Dedicated generation workers also load the reference, the critic and reward models, and
                      score once drained.
                    type: boolean
                    default: true
                  earlyGradients:
                    description: Trainers take the gradient of scored groups without waiting for the rest, wherever that
                      is exact.
                    type: boolean
                    default: true
                  intraStage:
                    description: 'Pipelines follow a searched schedule, with split backward passes. `false`: actor, then critic,
                      in 1F1B order.'
                    type: boolean
                    default: true
                type: object
                description: Which stages overlap. It never changes what is learned.
                default: {}
            required:
            - algorithm
            - models
            - data
            - rewards
            type: object
            description: What to train, on what, and with which workers.
            x-kubernetes-validations:
            - rule: "!has(self.models.critic) || self.algorithm.name == 'ppo'"
              fieldPath: .models.critic
              message: only ppo has a critic
            - rule: "!has(self.training.criticLearningRate) || self.algorithm.name == 'ppo'"
              fieldPath: .training.criticLearningRate
              message: only ppo has a critic
            - rule: "!has(self.workers.trainer.critic) || self.algorithm.name == 'ppo'"
              fieldPath: .workers.trainer.critic
              message: only ppo has a critic
            - rule: '!has(self.models.reference) || self.algorithm.klCoefficient > 0.0'
              fieldPath: .models.reference
              message: would not be used, as algorithm.klCoefficient is 0
            - rule: "self.training.promptsPerStep * (has(self.algorithm.groupSize) ? self.algorithm.groupSize : {'grpo': 8,
                'ppo': 1, 'rloo': 4, 'reinforce': 1}[self.algorithm.name]) <= 1048576"
              fieldPath: .training.promptsPerStep
              message: gives more than 1,048,576 samples a step
            - rule: "!has(self.workers.generation.engine) || self.workers.generation.engine != 'vllm' || self.sampling.temperature
                >= 0.01 && self.sampling.temperature <= 2.0"
              fieldPath: .sampling.temperature
              message: should be from 0.01 to 2.0 for the vllm engine
            - rule: "self.training.miniBatches <= self.training.promptsPerStep * (has(self.algorithm.groupSize) ? self.algorithm.groupSize
                : {'grpo': 8, 'ppo': 1, 'rloo': 4, 'reinforce': 1}[self.algorithm.name])"
              fieldPath: .training.miniBatches
              message: is more than the samples of a step
            - rule: "self.algorithm.name != 'reinforce' || self.training.promptsPerStep * (has(self.algorithm.groupSize) ?
                self.algorithm.groupSize : {'grpo': 8, 'ppo': 1, 'rloo': 4, 'reinforce': 1}[self.algorithm.name]) >= 2"
              fieldPath: .training.promptsPerStep
              message: the baseline needs 2 or more samples a step
            - rule: '!has(self.algorithm.overlongPenalty) || self.algorithm.overlongPenalty.bufferTokens <= self.sampling.maxNewTokens'
              fieldPath: .algorithm.overlongPenalty.bufferTokens
              message: is more than sampling.maxNewTokens
          status:
            properties:
              phase:
                description: A summary of the conditions.
                enum:
                - Pending
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Complete
                - Failed
                type: string
              conditions:
                description: '`Running` says why a job is not running. `Complete` and `Failed` are final.'
                items:
                  properties:
                    type:
                      description: '`Running`, `Suspended`, `Complete` or `Failed`.'
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: The cause, with the pod that it concerns.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the job that it describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: The generation of the job that this describes.
              step:
                description: Steps finished. After a restart it returns to the last checkpoint's.
                type: integer
              reward:
                type: number
                description: That step's mean reward.
              kl:
                type: number
                description: That step's KL to the reference.
              restarts:
                description: Retries spent, of `backoffLimit`.
                type: integer
              attempt:
                description: Numbers the job's sets of pods. A restart and a suspension each begin another.
                type: integer
              podsCreated:
                description: All of this attempt's pods were created, so one that is missing has been deleted.
                type: boolean
              attemptStartTime:
                format: date-time
                type: string
                description: '`startupDeadlineSeconds` counts from here.'
              retryTime:
                format: date-time
                type: string
                description: The next attempt begins no sooner.
              startTime:
                format: date-time
                type: string
                description: '`activeDeadlineSeconds` counts from here. Time in a queue moves it on.'
              queuedTime:
                format: date-time
                type: string
                description: Since when its pods have waited for admission.
              completionTime:
                format: date-time
                type: string
                description: When it completed or failed. `ttlSecondsAfterFinished` counts from here.
              lastFailure:
                properties:
                  attempt:
                    description: The attempt that it ended. That attempt's pods are kept, stopped, for their logs.
                    type: integer
                  reason:
                    description: The cause, as one word.
                    type: string
                  message:
                    description: The cause, with the pod that it concerns.
                    type: string
                  time:
                    description: When it was seen.
                    format: date-time
                    type: string
                required:
                - attempt
                - reason
                - message
                - time
                type: object
                description: What ended the newest attempt that failed.
              coordinatorPod:
                type: string
                description: The newest pod to hold the training log and serve the HTTP API.
              secretName:
                type: string
                description: The Secret whose key `token` opens the HTTP API.
              output:
                properties:
                  claimName:
                    description: The PersistentVolumeClaim. It outlives the job.
                    type: string
                  path:
                    description: The run's folder inside it.
                    type: string
                  image:
                    description: The image in which `rlhfuse fetch` reads it.
                    type: string
                  access:
                    description: The fields that a pod needs to read it.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - claimName
                - path
                - image
                - access
                type: object
                description: Where the run's folder is.
            type: object
            description: What the operator has seen of the job.
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: metadata.name should be 63 characters at most
        - rule: '(has(self.spec.storage) ? has(oldSelf.spec.storage) && self.spec.storage == oldSelf.spec.storage : !has(oldSelf.spec.storage))'
          fieldPath: .spec.storage
          message: cannot change; give the changed job another name
        - rule: "(has(self.spec.files) ? has(oldSelf.spec.files) && self.spec.files == oldSelf.spec.files : !has(oldSelf.spec.files))
            || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.files
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
        - rule: "(has(self.spec.hubToken) ? has(oldSelf.spec.hubToken) && self.spec.hubToken == oldSelf.spec.hubToken : !has(oldSelf.spec.hubToken))
            || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.hubToken
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
        - rule: "(has(self.spec.podTemplate) ? has(oldSelf.spec.podTemplate) && self.spec.podTemplate == oldSelf.spec.podTemplate
            : !has(oldSelf.spec.podTemplate)) || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.podTemplate
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
        - rule: "(has(self.spec.coordinator) ? has(oldSelf.spec.coordinator) && self.spec.coordinator == oldSelf.spec.coordinator
            : !has(oldSelf.spec.coordinator)) || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.coordinator
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
        - rule: '(has(self.spec.algorithm) ? has(oldSelf.spec.algorithm) && self.spec.algorithm == oldSelf.spec.algorithm
            : !has(oldSelf.spec.algorithm))'
          fieldPath: .spec.algorithm
          message: cannot change; give the changed job another name
        - rule: '(has(self.spec.models) ? has(oldSelf.spec.models) && self.spec.models == oldSelf.spec.models : !has(oldSelf.spec.models))'
          fieldPath: .spec.models
          message: cannot change; give the changed job another name
        - rule: '(has(self.spec.data) ? has(oldSelf.spec.data) && self.spec.data == oldSelf.spec.data : !has(oldSelf.spec.data))'
          fieldPath: .spec.data
          message: cannot change; give the changed job another name
        - rule: '(has(self.spec.rewards) ? has(oldSelf.spec.rewards) && self.spec.rewards == oldSelf.spec.rewards : !has(oldSelf.spec.rewards))'
          fieldPath: .spec.rewards
          message: cannot change; give the changed job another name
        - rule: '(has(self.spec.sampling) ? has(oldSelf.spec.sampling) && self.spec.sampling == oldSelf.spec.sampling : !has(oldSelf.spec.sampling))'
          fieldPath: .spec.sampling
          message: cannot change; give the changed job another name
        - rule: '(has(self.spec.training) ? has(oldSelf.spec.training) && self.spec.training == oldSelf.spec.training : !has(oldSelf.spec.training))'
          fieldPath: .spec.training
          message: cannot change; give the changed job another name
        - rule: "(has(self.spec.workers) ? has(oldSelf.spec.workers) && self.spec.workers == oldSelf.spec.workers : !has(oldSelf.spec.workers))
            || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.workers
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
        - rule: "(has(self.spec.fusion) ? has(oldSelf.spec.fusion) && self.spec.fusion == oldSelf.spec.fusion : !has(oldSelf.spec.fusion))
            || oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
          fieldPath: .spec.fusion
          message: can change only while the job is Suspended. If it has failed, delete it and submit again to resume
