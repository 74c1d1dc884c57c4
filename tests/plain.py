"""The oracle: RLHF written the obvious way on stock transformers, one sample at a time. It shares no arithmetic with
the product, and takes from it only the random choices: mini-batch membership and a new value head."""

import math
import statistics

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TopKLogitsWarper, TopPLogitsWarper

from rlhfuse.planning.batching import mini_batches
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.loading import load_critic


def load(path, kind=AutoModelForCausalLM):
    return kind.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def logits(model, prompt, completion):
    return model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]


def logprobs(model, prompt, completion, temperature=1.0, top_k=None, top_p=1.0):
    scores = kept = logits(model, prompt, completion) / temperature
    if top_k:
        kept = TopKLogitsWarper(top_k)(None, kept)
    if top_p < 1:
        kept = TopPLogitsWarper(top_p)(None, kept)
    is_sampled = torch.nn.functional.one_hot(torch.tensor(list(completion), dtype=torch.long), scores.shape[1]).bool()
    return torch.where(is_sampled, scores, kept).log_softmax(1)[is_sampled]


def values(critic, prompt, completion):
    hidden = critic.base_model(torch.tensor([[*prompt, *completion]])).last_hidden_state
    return critic.score(hidden)[0, len(prompt) - 1 : -1, 0]


def gae(rewards, state_values, gamma, gae_lambda):
    advantages, following, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(state_values), strict=True):
        following = reward + gamma * next_value - value + gamma * gae_lambda * following
        next_value = value
        advantages.insert(0, following)
    return advantages


class Trainer:
    """Replays a run from the token ids and rewards of its samples."""

    def __init__(self, spec):
        self.spec, self.algorithm, self.training = spec, spec.algorithm, spec.training
        self.actor = load(spec.models.actor.path)
        self.reference = load((spec.models.reference or spec.models.actor).path)
        self.critic = load(spec.critic.path, AutoModelForSequenceClassification) if spec.critic else None
        if spec.critic and not spec.models.critic:
            seeded = load_critic(spec.critic.path, "", Device(torch.device("cpu")), self.training.seed)
            self.critic.score = torch.nn.Linear(self.critic.config.hidden_size, 1, bias=False)
            self.critic.score.load_state_dict(seeded.module.score.state_dict())
        rates = {self.actor: self.training.learning_rate}
        if self.critic:
            rates[self.critic] = self.training.critic_learning_rate or self.training.learning_rate
        self.optimizers = {model: (self._optimizer(model), rate) for model, rate in rates.items()}

    def step(self, step, lines):
        """Returns the mean loss of the step's updates, and the samples with their advantages."""
        samples = [dict(line) for line in lines]
        with torch.no_grad():
            for sample in samples:
                sample["old"], sample["reference"] = (self._logprobs(m, sample) for m in (self.actor, self.reference))
        scored = [sample for sample in samples if sample["reward"] is not None]
        self._ppo_advantages(scored) if self.critic else self._sample_advantages(scored)
        size, losses = self.algorithm.group_size, []
        for epoch in range(self.training.epochs):
            key = {"seed": self.training.seed, "step": step, "epoch": epoch}
            for numbers in mini_batches(len(samples) // size, size, count=self.training.mini_batches, **key):
                batch = [samples[number] for number in numbers if samples[number]["reward"] is not None]
                batch = [s for s in batch if s["finish_reason"] == "stop" or not self.algorithm.mask_truncated]
                if batch:
                    losses.append(self._update(self.actor, [self._policy_loss(s) for s in batch], step))
                if batch and self.critic:
                    self._update(self.critic, [self._value_loss(s) for s in batch], step)
        return statistics.mean(losses), samples

    def _optimizer(self, model):
        training = self.training
        groups = [{"params": [p], "weight_decay": training.weight_decay * (p.dim() > 1)} for p in model.parameters()]
        if training.optimizer == "sgd":
            return torch.optim.SGD(groups)
        return torch.optim.AdamW(groups, betas=(training.adam_beta1, training.adam_beta2), eps=training.adam_epsilon)

    def _logprobs(self, model, sample):
        how = self.spec.sampling
        return logprobs(model, sample["prompt_ids"], sample["completion_ids"], how.temperature, how.top_k, how.top_p)

    def _sample_advantages(self, samples):
        name = self.algorithm.name
        for sample in samples:
            kl = 0 if name == "grpo" else float((sample["old"] - sample["reference"]).sum())
            sample["return"] = sample["reward"] - self.algorithm.kl_coefficient * kl
        for sample in samples:
            peers = [s for s in samples if s["group"] == sample["group"] or self.algorithm.group_size == 1]
            baseline = [s["return"] for s in peers if name != "rloo" or s is not sample] or [sample["return"]]
            sample["advantages"] = sample["return"] - statistics.mean(baseline)
            if name == "grpo" and self.algorithm.normalize_advantages and len(peers) > 1:
                sample["advantages"] /= statistics.stdev(baseline) + 1e-4
        if name != "grpo" and self.algorithm.normalize_advantages:
            spread = statistics.stdev(sample["advantages"] for sample in samples)
            for sample in samples:
                sample["advantages"] /= spread + 1e-4

    def _ppo_advantages(self, samples):
        for sample in samples:
            sample["old_values"] = values(self.critic, sample["prompt_ids"], sample["completion_ids"]).detach()
            rewards = (-self.algorithm.kl_coefficient * (sample["old"] - sample["reference"])).tolist()
            rewards[-1] += sample["reward"]
            advantages = gae(rewards, sample["old_values"].tolist(), self.algorithm.gamma, self.algorithm.gae_lambda)
            sample["advantages"] = torch.tensor(advantages)
            sample["returns"] = sample["advantages"] + sample["old_values"]
        if self.algorithm.normalize_advantages:
            everything = torch.cat([sample["advantages"] for sample in samples])
            for sample in samples:
                sample["advantages"] = (sample["advantages"] - everything.mean()) / (everything.std() + 1e-8)

    def _policy_loss(self, sample):
        algorithm, new = self.algorithm, self._logprobs(self.actor, sample)
        ratio = torch.exp(new - sample["old"])
        clipped = ratio.clamp(1 - algorithm.clip_range, 1 + (algorithm.clip_range_high or algorithm.clip_range))
        loss = torch.max(-ratio * sample["advantages"], -clipped * sample["advantages"])
        if algorithm.name == "grpo":
            gap = sample["reference"] - new
            loss = loss + algorithm.kl_coefficient * (torch.exp(gap) - gap - 1)
        return loss

    def _value_loss(self, sample):
        new, limit = (
            values(self.critic, sample["prompt_ids"], sample["completion_ids"]),
            self.algorithm.value_clip_range,
        )
        clipped = sample["old_values"] + (new - sample["old_values"]).clamp(-limit, limit)
        return 0.5 * torch.max((new - sample["returns"]) ** 2, (clipped - sample["returns"]) ** 2)

    def _update(self, model, losses, step):
        loss = {
            "token": torch.cat(losses).mean(),
            "sequence": torch.stack([tokens.mean() for tokens in losses]).mean(),
            "constant": torch.cat(losses).sum() / (len(losses) * self.spec.sampling.max_new_tokens),
        }[self.algorithm.loss_aggregation]
        optimizer, peak = self.optimizers[model]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), self.training.max_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = peak * (1 - (step - 1) / self.training.steps if self.training.schedule == "linear" else 1)
        optimizer.step()
        return loss.item()
