"""Write tiny EAGLE-3 drafters in each published format, and the drafts that they make for the tiny models.

transformers has no EAGLE-3. Here a drafter is transformers' decoder layers, with the first layer widened as the
paper describes. Run this script after model_reference.py:

    python tools/eagle_reference.py internal/model/testdata
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from model_reference import TINY, auto_class_of, load, rounded, scramble
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

LENGTHS = [1, 2, 15, 16, 33, 254, 290]
DEPTH = 4
LAYERS = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "truncate": False}


@dataclass
class Design:
    """A drafter's config.json, and what that config means. The two are stated apart, to test the config's reader."""

    target: str
    config: dict[str, Any]
    # The numbers of layers after which the target model's hidden state is read. Empty means the LM head's input.
    after: list[int]
    own_tensors: list[str] = field(default_factory=list)
    first_layer: str = "layers.0"
    norm_before_residual: bool = False


DESIGNS = {
    "original": Design(
        "qwen3_5",
        LAYERS | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 50},
        after=[1, 2, 2],
        own_tensors=["lm_head"],
        first_layer="midlayer",
    ),
    "speculators": Design(
        "llama",
        {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": 96,
            "target_hidden_size": None,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
            "fc_norm": True,
            "norm_output": True,
            "transformer_layer_config": LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 500.0},
        },
        after=[0, 1, 2],
        own_tensors=["embed_tokens", "lm_head"],
        norm_before_residual=True,
    ),
    "nvidia": Design(
        "gpt_oss",
        LAYERS
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "use_last_layernorm": True},
            "norm_before_fc": True,
            "layer_types": ["sliding_attention"],
            "sliding_window": 70,
            "rope_scaling": YARN,
        },
        after=[1, 2, 3],
    ),
    "specforge": Design(
        "glm5_next",
        LAYERS
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "hidden_size": 48,
            "target_hidden_size": 32,
            "draft_vocab_size": 64,
            "attention_bias": True,
            "logit_scale": 0.5,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3]},
        },
        after=[1, 4],
        own_tensors=["embed_tokens", "lm_head"],
        first_layer="midlayer",
    ),
    "last_hidden": Design(
        "gemma4",
        LAYERS | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {"use_aux_hidden_state": False}},
        after=[],
    ),
}


class Eagle:
    """A drafter for a target model. Its modules have the names of a checkpoint's tensors."""

    def __init__(self, design: Design, target: Any) -> None:
        self.design = design
        self.target = target
        settings = design.config
        config = AutoConfig.for_model(**settings.get("transformer_layer_config", settings))
        self.window = settings.get("sliding_window")
        width = config.hidden_size
        decoder = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="eager")
        self.rotary = decoder.rotary_emb

        def norm(size: int) -> Any:
            return LlamaRMSNorm(size, config.rms_norm_eps)

        first = decoder.layers[0]
        first.hidden_norm = norm(width)
        for name in ["q_proj", "k_proj", "v_proj"]:
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=config.attention_bias))

        self.modules: Any = torch.nn.ModuleDict({"layers": decoder.layers, "norm": decoder.norm})
        target_width = target.get_input_embeddings().embedding_dim
        if design.after:
            self.modules["fc"] = torch.nn.Linear(len(design.after) * target_width, width, bias=False)
        if settings.get("norm_before_fc"):
            self.modules["input_norm"] = norm(len(design.after) * target_width)
        if settings.get("fc_norm"):
            self.modules["fc_norm"] = torch.nn.ModuleList(norm(target_width) for _ in design.after)
        draft_vocab = settings.get("draft_vocab_size", config.vocab_size)
        if "embed_tokens" in design.own_tensors:
            self.modules["embed_tokens"] = decoder.embed_tokens
        if "lm_head" in design.own_tensors:
            self.modules["lm_head"] = torch.nn.Linear(width, draft_vocab, bias=False)
        # The target model's id of each token that the LM head scores.
        self.token_ids = torch.randperm(config.vocab_size)[:draft_vocab].sort().values
        self.vocab = config.vocab_size

    def target_states(self, tokens: Any) -> Any:
        """Return the target model's hidden states that the drafter reads, side by side."""
        decoder = self.target.get_decoder()
        residuals: list[Any] = []

        def keep(x: Any) -> None:
            x = x[0] if isinstance(x, tuple) else x
            residuals.append(x.mean(2) if x.dim() == 4 else x)

        hooks = [decoder.layers[0].register_forward_pre_hook(lambda _layer, args: keep(args[0]))]
        hooks += [layer.register_forward_hook(lambda _layer, _args, out: keep(out)) for layer in decoder.layers]
        last = decoder(input_ids=tokens, use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return torch.cat([residuals[n] for n in self.design.after] or [last], -1)

    def first_hidden(self, states: Any) -> Any:
        modules = self.modules
        if "input_norm" in modules:
            states = modules.input_norm(states)
        if "fc_norm" in modules:
            parts = states.chunk(len(modules.fc_norm), -1)
            states = torch.cat([norm(part) for norm, part in zip(modules.fc_norm, parts, strict=True)], -1)
        return modules.fc(states) if "fc" in modules else states

    def forward(self, hidden: Any, following: Any) -> tuple[Any, Any]:
        """Return the logits of token_ids for the tokens after `following`, and the hidden state for the next draft."""
        modules = self.modules
        positions = torch.arange(following.shape[1])
        distance = positions[:, None] - positions
        hidden_keys = (distance < 0) | (distance >= (self.window or len(positions)))
        context = {
            "attention_mask": torch.zeros(1, 1, *distance.shape).masked_fill(hidden_keys, -torch.inf),
            "position_embeddings": self.rotary(hidden, positions[None]),
        }
        table = modules.embed_tokens if "embed_tokens" in modules else self.target.get_input_embeddings()
        first = modules.layers[0]
        normed = first.hidden_norm(hidden)
        both = torch.cat([first.input_layernorm(table.weight[following]), normed], -1)
        x = (normed if self.design.norm_before_residual else hidden) + first.self_attn(both, **context)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in modules.layers[1:]:
            x = layer(x, **context)
        last = modules.norm(x)
        lm_head = modules.lm_head if "lm_head" in modules else self.target.lm_head
        settings = self.design.config
        return lm_head(last) * settings.get("logit_scale", 1), last if settings.get("norm_output") else x

    def save(self, folder: Path) -> None:
        tensors = {
            name.replace("layers.0", self.design.first_layer): weight.bfloat16()
            for name, weight in self.modules.state_dict().items()
        }
        if len(self.token_ids) < self.vocab:
            tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
            tensors["t2d"] = torch.isin(torch.arange(self.vocab), self.token_ids)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.design.config, indent=2) + "\n")


def drafts(eagle: Eagle, tokens: list[int]) -> list[dict[str, Any]]:
    """Draft greedily after the tokens. The target model has seen all of them but the last."""
    hidden = eagle.first_hidden(eagle.target_states(torch.tensor([tokens[:-1]])))
    following = tokens[1:]
    found = []
    for _ in range(DEPTH):
        logits, next_hidden = eagle.forward(hidden, torch.tensor([following]))
        best = logits[0, -1].topk(2)
        token = int(eagle.token_ids[best.indices[0]])
        found.append({"token": token, "margin": rounded(-best.values.diff())[0]})
        hidden = torch.cat([hidden, next_hidden[:, -1:]], 1)
        following.append(token)
    return found


def main(out: Path) -> None:
    torch.set_grad_enabled(False)
    for seed, (name, design) in enumerate(DESIGNS.items()):
        torch.manual_seed(seed)
        eagle = Eagle(design, load(auto_class_of(TINY[design.target]), out / design.target))
        scramble(eagle.modules)
        for weight in eagle.modules.parameters():
            weight.copy_(weight.bfloat16())  # draft with the values that are stored
        eagle.save(out / "eagle3" / name)
        tokens = json.loads((out / f"{design.target}.json").read_text())["tokens"]
        expected = {length: drafts(eagle, tokens[: length + 1]) for length in LENGTHS}
        (out / "eagle3" / f"{name}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
