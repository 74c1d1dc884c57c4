"""Prints what a run learned, from its folder: python examples/show_learning.py RUN"""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

BARS = 8
PROMPTS_SHOWN = 4


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def show_rewards(run: Path) -> None:
    steps = [line for line in read_lines(run / "metrics.jsonl") if line["reward_mean"] is not None]
    size = -(-len(steps) // BARS)
    spans = [steps[start : start + size] for start in range(0, len(steps), size)]
    means = [fmean(line["reward_mean"] for line in span) for span in spans]
    low, high = min(0, *means), max(1, *means)
    print("\nMean reward")
    for span, mean in zip(spans, means, strict=True):
        bar = "#" * round(40 * (mean - low) / (high - low))
        print(f"  steps {span[0]['step']:>3} to {span[-1]['step']:<3} {mean:5.2f} {bar}")


def show_completions(run: Path) -> None:
    visits: dict[int, list[tuple[int, dict[str, Any]]]] = {}
    for file in sorted((run / "samples").glob("*.jsonl")):
        for sample in read_lines(file):
            if sample["member"] == 0 and sample["reward"] is not None:
                visits.setdefault(sample["prompt_index"], []).append((int(file.stem), sample))
    print("\nBefore and after: the run's first prompts, and the first sample on their first and last visit")
    for seen in list(visits.values())[:PROMPTS_SHOWN]:
        prompt = seen[0][1]["prompt"]
        print(f"\n  {prompt if isinstance(prompt, str) else prompt[-1]['content']!r}")
        for step, sample in (seen[0], seen[-1]):
            print(f"    step {step:>3}, reward {sample['reward']:5.2f}: {sample['completion']!r}")


if __name__ == "__main__":
    show_rewards(Path(sys.argv[1]))
    show_completions(Path(sys.argv[1]))
