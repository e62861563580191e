"""Write the tiny checkpoints, and the log-probabilities that transformers gives them and a real model.

The results are committed, so only this script needs torch and transformers:

    python tools/model_reference.py internal/model/testdata
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_TOKENS = 300  # more than one attention span
ALTERNATIVES = 3

COMMON = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
# With these, some frequencies are kept, some slowed and some blended.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
NO_WHOLE_PANEL = {
    "vocab_size": 101,
    "hidden_size": 27,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
}


@dataclass
class Tiny:
    model_type: str
    dtype: str
    settings: dict[str, Any] = field(default_factory=dict)
    shard_size: str = "1GB"


TINY = {
    "llama": Tiny("llama", "bfloat16", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-odd": Tiny("llama", "float32", {**NO_WHOLE_PANEL, "attention_bias": True, "mlp_bias": True}),
    "qwen2": Tiny("qwen2", "float16", {"rms_norm_eps": 0.01}, shard_size="30KB"),
    "qwen3": Tiny("qwen3", "bfloat16", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
}


def write_tiny(tiny: Tiny, folder: Path) -> list[int]:
    """Save a model in which no weight keeps a default that could hide a bug, and return a prompt."""
    config = AutoConfig.for_model(tiny.model_type, **{**COMMON, **tiny.settings})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    model.to(getattr(torch, tiny.dtype)).save_pretrained(folder, max_shard_size=tiny.shard_size)
    return list(torch.randint(config.vocab_size, (TINY_TOKENS,)).tolist())


def real_prompt() -> list[int]:
    """A conversation about the licence: real text, and long enough to strain rotary angles."""
    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    messages = [
        {"role": "user", "content": f"{licence}\nMay I sell software under this licence?"},
        {"role": "assistant", "content": "Yes, provided that you keep the notices and include a copy."},
    ]
    return list(AutoTokenizer.from_pretrained(REAL_MODEL).apply_chat_template(messages, return_dict=False))


def write_reference(source: str | Path, tokens: list[int], path: Path) -> None:
    """Score tokens with FP32 arithmetic on the stored weights."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    reference = {
        "transformers": transformers.__version__,
        "tokens": tokens,
        "logprobs": rounded(logprobs[range(len(tokens) - 1), tokens[1:]]),
        "top": [rounded(row) for row in logprobs.topk(ALTERNATIVES).values],
    }
    path.write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def rounded(values: Any) -> list[float]:
    return [round(v, 6) for v in values.tolist()]


def main(out: Path) -> None:
    torch.set_grad_enabled(False)
    for seed, (name, tiny) in enumerate(TINY.items()):
        torch.manual_seed(seed)
        write_reference(out / name, write_tiny(tiny, out / name), out / f"{name}.json")
    write_reference(REAL_MODEL, real_prompt(), out / "smollm2.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
