"""Shows that lm-eval gets identical results from a running server at concurrency 1 and 32.

    pip install 'lm-eval[api]' transformers
    lathe serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python tools/lm_eval_check.py HuggingFaceTB/SmolLM2-135M-Instruct

Without --tasks, the script writes three small tasks of its own, so no data set is downloaded: a greedy and a sampled
generative task, and a multiple-choice task that is scored by log-likelihood. The exit status is 1 if any output
differs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

ITEMS = 64
CONCURRENCIES = [1, 32]


def write_tasks(folder: Path) -> list[str]:
    """Writes the tasks and their items, and returns the tasks' names."""
    rng = random.Random(1)
    items = folder / "items.jsonl"
    with items.open("w") as file:
        for _ in range(ITEMS):
            name = rng.choice(["Ana", "Ben", "Chen", "Dara"])
            things = rng.choice(["apples", "old coins", "paper boats", "small red marbles"])
            had, got = rng.randint(1, 9), rng.randint(1, 9)
            question = f"{name} has {had} {things} and gets {got} more. How many {things} does {name} have now?"
            label = rng.randrange(4)
            choices = [str(had + got - label + i) for i in range(4)]
            print(json.dumps({"question": question, "choices": choices, "label": label}), file=file)

    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(items)}},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    generative = {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "metric_list": [{"metric": "exact_match"}],
        "filter_list": [
            {
                "name": "last-number",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1},
                    {"function": "take_first"},
                ],
            }
        ],
    }
    limits = {"until": ["Question:"], "max_gen_toks": 32}
    tasks: dict[str, dict[str, Any]] = {
        "sums_greedy": generative | {"generation_kwargs": limits | {"temperature": 0}},
        "sums_sampled": generative | {"generation_kwargs": limits | {"temperature": 0.8, "do_sample": True}},
        "sums_choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))  # JSON is valid YAML
    return list(tasks)


def evaluate(args: argparse.Namespace, tasks: list[str], folder: Path, concurrency: int) -> dict[str, dict[int, Any]]:
    """Runs lm-eval, and returns the model's outputs by task and item."""
    model_args = f"model={args.model},base_url={args.url}/v1/completions,num_concurrent={concurrency}"
    model_args += f",tokenizer_backend=huggingface,tokenizer={args.tokenizer or args.model}"
    results = folder / f"concurrency-{concurrency}"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", model_args]
    command += ["--include_path", str(folder), "--tasks", ",".join(tasks), "--limit", str(args.limit)]
    # A salt of its own keeps a run from reusing the KV cache that the other run computed.
    command += ["--gen_kwargs", f"cache_salt=run-{uuid.uuid4()}", "--log_samples", "--output_path", str(results)]
    subprocess.run(command, check=True)

    outputs = {}
    for path in results.rglob("samples_*.jsonl"):
        task = path.name.removeprefix("samples_").rpartition("_")[0]
        with path.open() as file:
            outputs[task] = {sample["doc_id"]: sample["resps"] for sample in map(json.loads, file)}
    return outputs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the served model's name")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's address")
    parser.add_argument("--tokenizer", help="a folder or Hub name, if it is not the model's name")
    parser.add_argument("--tasks", nargs="+", help="tasks of lm-eval's own, such as gsm8k")
    parser.add_argument("--limit", type=int, default=ITEMS, help="how many items of each task to run")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tasks = args.tasks or write_tasks(folder)
        alone, together = (evaluate(args, tasks, folder, concurrency) for concurrency in CONCURRENCIES)
    for task, want in sorted(alone.items()):
        same = sum(together[task].get(item) == output for item, output in want.items())
        distinct = len({json.dumps(output) for output in want.values()})
        print(f"{task}: {same} of {len(want)} outputs are identical, and {distinct} are distinct")
    return 0 if alone and alone == together else 1


if __name__ == "__main__":
    sys.exit(main())
