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
    worst: dict[int, dict[int, dict[str, Any]]] = {}
    for file in sorted((run / "samples").glob("*.jsonl")):
        scored = [sample for sample in read_lines(file) if sample["reward"] is not None]
        for sample in sorted(scored, key=lambda sample: sample["reward"]):
            worst.setdefault(sample["prompt_index"], {}).setdefault(int(file.stem), sample)
    print("\nBefore and after: the run's first prompts, with the worst sample of their first and their last visit")
    for visits in sorted(worst.values(), key=lambda visits: (min(visits), visits[min(visits)]["group"]))[
        :PROMPTS_SHOWN
    ]:
        prompt = visits[min(visits)]["prompt"]
        print(f"\n  {prompt if isinstance(prompt, str) else prompt[-1]['content']!r}")
        for step in (min(visits), max(visits)):
            print(f"    step {step:>3}, reward {visits[step]['reward']:5.2f}: {visits[step]['completion']!r}")


if __name__ == "__main__":
    show_rewards(Path(sys.argv[1]))
    show_completions(Path(sys.argv[1]))
