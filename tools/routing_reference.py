"""Writes the experts that transformers' routers choose in the tiny MoE models, for TestRoutedExperts.

Usage: python tools/routing_reference.py > internal/model/testdata/routed_experts.json

The checkpoints and their tokens come from model_reference.py. The output maps a model's name to one string for each
token. That string lists the layers, separated by spaces, and a layer is its experts in ascending order, or a dash if it
has no router.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

TESTDATA = Path(__file__).resolve().parent.parent / "internal" / "model" / "testdata"
MODELS = ["qwen3_moe", "granitemoe", "deepseek_v3", "qwen3_next", "gpt_oss", "gemma4"]
TOKENS = 40


def routed_experts(name: str) -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(TESTDATA / name, dtype=torch.float32).eval()
    layers = [["-"] * TOKENS for _ in range(model.config.get_text_config().num_hidden_layers)]

    def watch(module: torch.nn.Module, layer: int) -> None:
        def record(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
            chosen = args[1].reshape(TOKENS, -1).sort().values.tolist()
            layers[layer] = [",".join(map(str, experts)) for experts in chosen]

        module.register_forward_pre_hook(record)

    for path, module in model.named_modules():
        if match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", path):
            watch(module, int(match[1]))
    tokens = json.loads((TESTDATA / f"{name}.json").read_text())["tokens"][:TOKENS]
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return [" ".join(token) for token in zip(*layers, strict=True)]


if __name__ == "__main__":
    json.dump({name: routed_experts(name) for name in MODELS}, sys.stdout)
    print()
