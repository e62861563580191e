"""Give the tiny checkpoints MTP heads, and write the drafts that those heads make.

transformers has no MTP heads. Here each head is one of transformers' decoder layers, after an input
projection written from the head's published description. Run this script after model_reference.py:

    python tools/head_reference.py internal/model/testdata [NAME...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from model_reference import TINY, auto_class_of, load, rounded, scramble, with_vllm_epsilons
from safetensors.torch import load_file, save_file

MODELS = ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm_moe_dsa", "glm5_next", "qwen3_next", "glm4_moe"]
MODELS += ["glm4_moe_lite", "deepseek_v3", "deepseek_v32"]
# These lengths have every remainder modulo the indexers' pool size. They lie on both sides of the
# indexers' budget and of the end of an attention span.
LENGTHS = [1, 2, 3, 4, 15, 16, 30, 33, 47, 100, 254, 257, 290]
DEPTH = 4
# These models also get drafts for the setting index_share_for_mtp_iteration.
REUSING = ["glm_moe_dsa", "glm5_next"]


class MTPHead:
    """An MTP head: the decoder of a one-layer model, after an input projection and that projection's norms."""

    def __init__(self, model: Any, auto_class: Any) -> None:
        self.model = model
        self.target = model.get_decoder()
        config = copy.deepcopy(model.config)
        text = config.get_text_config()
        self.is_glm = text.model_type.startswith(("glm", "deepseek"))  # GLM has DeepSeek's MTP head
        self.streams = getattr(text, "hc_count", 0)  # Qwen's residual streams; 0 for other models
        self.eps = text.rms_norm_eps
        self.target_layers = text.num_hidden_layers

        text.num_hidden_layers = 1
        if hasattr(text, "layer_types"):
            text.layer_types = text.layer_types[-1:]
        if self.is_glm:
            text.indexer_types = ["full"]
            text.mlp_layer_types = ["sparse"]
            text.first_k_dense_replace = 0
        if self.streams:
            text.ple_layer_ids = []
        self.one_layer_model = auto_class.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        with_vllm_epsilons(self.one_layer_model)
        self.decoder = self.one_layer_model.get_decoder()

        shapes = self.input_shapes(text.hidden_size)
        self.input_weights = {name: self.random_weight(name, shape) for name, shape in shapes.items()}

    def input_shapes(self, width: int) -> dict[str, list[int]]:
        """Return the shapes of the input projection and its norms, by their released names."""
        if self.is_glm:
            return {"enorm": [width], "hnorm": [width], "eh_proj": [width, 2 * width]}
        norms = {"pre_fc_norm_embedding": [width], "pre_fc_norm_hidden": [max(self.streams, 1) * width]}
        if self.streams:
            return norms | {"fc_embedding": [width, width], "fc_hidden": [width, width]}
        return norms | {"fc": [width, 2 * width]}

    def random_weight(self, name: str, shape: list[int]) -> Any:
        if "norm" not in name:
            return torch.randn(shape) / shape[1] ** 0.5
        return torch.rand(shape) - 0.5 + (1 if self.is_glm else 0)

    def norm(self, name: str, x: Any) -> Any:
        """Apply RMSNorm. GLM multiplies by the weight, and Qwen by 1 + weight."""
        scale = self.input_weights[name] + (0 if self.is_glm else 1)
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * scale

    def project(self, embedding: Any, hidden: Any) -> Any:
        """Combine the next tokens' embeddings with the hidden states, into the decoder layer's input."""
        weights = self.input_weights
        if self.is_glm:
            embedding[:, 0] = 0
            return torch.cat([self.norm("enorm", embedding), self.norm("hnorm", hidden)], -1) @ weights["eh_proj"].T
        embedding = self.norm("pre_fc_norm_embedding", embedding)
        hidden = self.norm("pre_fc_norm_hidden", hidden)
        if not self.streams:
            return torch.cat([embedding, hidden], -1) @ weights["fc"].T
        streams = hidden.unflatten(-1, (self.streams, -1)) @ weights["fc_hidden"].T
        return (streams + (embedding @ weights["fc_embedding"].T).unsqueeze(-2)).flatten(-2)

    def run(self, decoder: Any, **inputs: Any) -> tuple[Any, Any]:
        """Return the input of the LM head, and the hidden state that an MTP head takes."""
        layer_outputs: list[Any] = []
        with decoder.layers[-1].register_forward_hook(lambda _layer, _args, out: layer_outputs.append(out)):
            last = decoder(**inputs, use_cache=False).last_hidden_state
        return last, layer_outputs[0] if self.streams else last

    def forward(self, hidden: Any, following: Any) -> tuple[Any, Any]:
        """Return the logits of the tokens after `following`, and the hidden state for the next draft."""
        embedding = self.target.embed_tokens(following)
        x = self.project(embedding, hidden)
        layer = self.decoder.layers[0]

        def plain_residual(streams: Any, **kwargs: Any) -> tuple[Any, None]:
            y = x + layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)[0]
            return (y + layer.mlp(layer.post_attention_layernorm(y))).unsqueeze(2).expand_as(streams), None

        # GLM's MTP layer has no hyper-connections, even if the target model's layers do.
        if hasattr(layer, "attn_hc"):
            layer.forward = plain_residual
        # With streams, x is wider than the decoder's input, so a hook gives x to the layer directly.
        with layer.register_forward_pre_hook(lambda _layer, args: (x, *args[1:]) if self.streams else None):
            last, next_hidden = self.run(self.decoder, inputs_embeds=embedding if self.streams else x)
        return self.model.lm_head(last), next_hidden

    def save(self, folder: Path, fused: bool) -> None:
        """Add the MTP head to a checkpoint, under the names that the released models use."""
        with tempfile.TemporaryDirectory() as scratch:
            self.one_layer_model.save_pretrained(scratch, save_original_format=not fused)
            saved = load_file(Path(scratch) / "model.safetensors")
        root = "model.language_model." if any("language_model" in name for name in saved) else "model."
        prefix = f"{root}layers.{self.target_layers}." if self.is_glm else "mtp."
        renamed = {"layers.0.": "", "norm.": "shared_head.norm."} if self.is_glm else {}
        tensors = {f"{name}.weight": weight for name, weight in self.input_weights.items()}
        for name, weight in saved.items():
            rest = name.removeprefix(root)
            if rest.startswith(("layers.", "norm.", "hyper_connection_mixer.")) and ".0.hc_" not in rest:
                start = next((old for old in renamed if rest.startswith(old)), "")
                tensors[renamed.get(start, "") + rest.removeprefix(start)] = weight
        stored = load_file(folder / "model.safetensors")
        stored |= {prefix + name: weight.detach().bfloat16() for name, weight in tensors.items()}
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def drafts(mtp: MTPHead, tokens: list[int]) -> list[dict[str, Any]]:
    """Draft greedily after the tokens. The target model has seen all of them but the last."""
    _, hidden = mtp.run(mtp.target, input_ids=torch.tensor([tokens[:-1]]))
    following = tokens[1:]
    found = []
    for _ in range(DEPTH):
        logits, next_hidden = mtp.forward(hidden, torch.tensor([following]))
        best = logits[0, -1].topk(2)
        token = int(best.indices[0])
        found.append({"token": token, "margin": rounded(-best.values.diff())[0]})
        hidden = torch.cat([hidden, next_hidden[:, -1:]], 1)
        following.append(token)
    return found


def drafts_reusing_selection(mtp: MTPHead, tokens: list[int]) -> list[dict[str, Any]]:
    """Draft as vLLM and SGLang do if a config asks: later drafts attend to the tokens that the first one selected."""
    first_row = len(tokens) - 2

    def reuse(_indexer: Any, _args: Any, selected: Any) -> None:
        selected[:, first_row + 1 :] = selected[:, first_row, None]

    with mtp.decoder.layers[0].self_attn.indexer.register_forward_hook(reuse):
        return drafts(mtp, tokens)


def main(out: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    for seed, name in enumerate(MODELS):
        if names and name not in names:
            continue
        torch.manual_seed(TINY[name].seed or seed)
        auto_class = auto_class_of(TINY[name])
        mtp = MTPHead(load(auto_class, out / name), auto_class)
        scramble(mtp.one_layer_model)
        for weight in [*mtp.one_layer_model.state_dict().values(), *mtp.input_weights.values()]:
            weight.copy_(weight.bfloat16())  # draft with the values that are stored
        mtp.save(out / name, TINY[name].fused)
        tokens = json.loads((out / f"{name}.json").read_text())["tokens"]
        files = {"head": drafts} | ({"reusing-head": drafts_reusing_selection} if name in REUSING else {})
        for suffix, draft in files.items():
            expected = {length: draft(mtp, tokens[: length + 1]) for length in LENGTHS}
            (out / f"{name}-{suffix}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
