"""Write tiny block drafters (DFlash, DFlash2 and DSpark), and the drafts that they make.

transformers has no block drafters, so the network is written here. Each family is saved both with its
publishers' config and with that of the speculators library. Run this script after model_reference.py:

    python tools/block_reference.py internal/model/testdata
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from model_reference import TINY, auto_class_of, load, rounded
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention, silu, softplus

# These contexts lie on both sides of the windows' length, and put a block across the end of a page and
# of an attention span.
LENGTHS = [1, 2, 14, 30, 100, 253, 275, 290]
HEADS, KV_HEADS, HEAD_DIM, MLP, EPS, THETA = 4, 2, 16, 48, 1e-6, 5000.0
TAPS, GROUP, RANK = 2, 8, 24
MASK_TOKEN = 3


@dataclass
class Design:
    family: str
    target: str
    target_layers: list[int]  # whose outputs the drafter reads
    windows: list[int]  # by layer; zero for full attention
    block: int
    speculators: bool = False  # the form of the config
    causal_windows: bool = False
    from_anchor: bool = False
    candidates: int = 0  # zero means all tokens
    draft_vocab: int = 0  # zero means the target model's LM head
    own_embeddings: bool = False


DESIGNS = {
    "dflash": Design("dflash", "qwen3", [0, 1], [20, 0], 6, causal_windows=True),
    "dflash-speculators": Design("dflash", "qwen3_5_moe", [1], [0, 24], 5, speculators=True, draft_vocab=80),
    "dflash2": Design("dflash2", "qwen3_5_moe", [0, 2, 3], [20, 20], 8, candidates=16),
    "dflash2-speculators": Design("dflash2", "qwen3", [0], [20], 4, speculators=True, candidates=3),
    "dspark": Design("dspark", "qwen3_5_moe", [1, 2], [0, 0], 7, from_anchor=True, own_embeddings=True),
    "dspark-speculators": Design(
        "dspark", "qwen3", [0, 1], [20], 5, speculators=True, causal_windows=True, draft_vocab=80
    ),
}


def layer_outputs(target: Any, tokens: Any, layers: list[int]) -> Any:
    """Return the outputs of some of the target model's layers, side by side."""
    decoder = target.get_decoder()
    found: list[Any] = []
    hooks = [decoder.layers[i].register_forward_hook(lambda _m, _i, out: found.append(out)) for i in layers]
    decoder(input_ids=tokens)
    for hook in hooks:
        hook.remove()
    return torch.cat(found, -1)


def rotate(x: Any, positions: Any) -> Any:
    """Apply RoPE to [batch, heads, positions, dim]."""
    angles = positions[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class BlockDrafter:
    """A drafter with random weights, which are kept under their names in a checkpoint."""

    def __init__(self, design: Design, target: Any) -> None:
        self.design = design
        self.target = target
        self.vocab, self.hidden = target.lm_head.weight.shape
        self.tokens = torch.arange(self.vocab)  # the target model's token for each logit
        if design.draft_vocab:
            self.tokens = torch.randperm(self.vocab)[: design.draft_vocab].sort().values
        self.weights = {
            name: 1 + 0.2 * torch.randn(shape) if "norm" in name else torch.randn(shape) / shape[-1] ** 0.5
            for name, shape in self.shapes().items()
        }
        for name, weight in self.weights.items():
            if name.endswith("base_kernel"):
                weight[:, 0] += 1
            if "codebook" in name or "markov" in name:
                weight *= 2

    def shapes(self) -> dict[str, tuple[int, ...]]:
        d, hidden = self.design, self.hidden
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (HEADS * HEAD_DIM, hidden),
            "self_attn.k_proj.weight": (KV_HEADS * HEAD_DIM, hidden),
            "self_attn.v_proj.weight": (KV_HEADS * HEAD_DIM, hidden),
            "self_attn.o_proj.weight": (hidden, HEADS * HEAD_DIM),
            "self_attn.q_norm.weight": (HEAD_DIM,),
            "self_attn.k_norm.weight": (HEAD_DIM,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (MLP, hidden),
            "mlp.up_proj.weight": (MLP, hidden),
            "mlp.down_proj.weight": (hidden, MLP),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "fc.weight": (hidden, len(d.target_layers) * hidden),
            "hidden_norm.weight": (hidden,),
            "norm.weight": (hidden,),
        }
        if d.draft_vocab:
            shapes["lm_head.weight"] = (d.draft_vocab, hidden)
        if d.own_embeddings:
            shapes["embed_tokens.weight"] = (self.vocab, hidden)
        if d.family == "dflash2":
            for conv in ["attention_conv", "mlp_conv"]:
                layer[f"{conv}.base_kernel"] = (2, TAPS, hidden)
                layer[f"{conv}.kernel_projection.weight"] = (2 * TAPS * hidden // GROUP, hidden)
            shapes["candidate_selector.predecessor_codebook"] = (self.vocab, RANK)
            shapes["candidate_selector.successor_codebook"] = (self.vocab, RANK)
            shapes["candidate_selector.hidden_projection.weight"] = (RANK, hidden)
        if d.family == "dspark":
            shapes["markov_head.markov_w1.weight"] = (self.vocab, RANK)
            shapes["markov_head.markov_w2.weight"] = (len(self.tokens), RANK)
            shapes["confidence_head.proj.weight"] = (1, hidden + RANK)
            shapes["confidence_head.proj.bias"] = (1,)
        return shapes | {f"layers.{i}.{name}": s for i in range(len(d.windows)) for name, s in layer.items()}

    def linear(self, name: str, x: Any) -> Any:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name: str, x: Any) -> Any:
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weights[f"{name}.weight"]

    def visible(self, window: int, length: int, anchors: Any) -> Any:
        """Return which keys each row sees. The keys are the context's, and then the rows' own."""
        anchor = anchors.repeat_interleave(self.design.block)[:, None]
        place = torch.arange(self.design.block).repeat(len(anchors))[:, None]
        context = torch.arange(length)
        in_context, in_block = context < anchor, anchor == anchor.T
        if window and self.design.causal_windows:
            in_context &= context > anchor + place - window
            in_block &= place >= place.T
        elif window:
            in_context &= context >= anchor - window
        return torch.cat([in_context, in_block], 1)

    def attention(self, layer: int, x: Any, context: Any, anchors: Any) -> Any:
        def heads(projection: str, rows: Any) -> Any:
            return self.linear(prefix + projection, rows).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)

        prefix = f"layers.{layer}.self_attn."
        length = context.shape[1]
        positions = (anchors[:, None] + torch.arange(self.design.block)).flatten()
        rows = x.flatten(1, 2)
        both = torch.cat([context, rows], 1)
        q = rotate(self.norm(prefix + "q_norm", heads("q_proj", rows)), positions)
        k = rotate(self.norm(prefix + "k_norm", heads("k_proj", both)), torch.cat([torch.arange(length), positions]))
        mask = self.visible(self.design.windows[layer], length, anchors)
        out = scaled_dot_product_attention(q, k, heads("v_proj", both), mask, enable_gqa=True)
        return self.linear(prefix + "o_proj", out.transpose(1, 2).flatten(2)).view_as(x)

    def convolve(self, name: str, side: int, x: Any, normed: Any) -> Any:
        """Apply one of DFlash2's convolutions, whose weights depend on the normed input of half a layer."""
        if self.design.family != "dflash2":
            return x
        deltas = self.linear(f"{name}.kernel_projection", normed).unflatten(-1, (2, TAPS, -1))
        taps = (self.weights[f"{name}.base_kernel"] + deltas.repeat_interleave(GROUP, -1))[..., side, :, :]
        earlier = [torch.nn.functional.pad(x, (0, 0, back, -back)) for back in range(TAPS)]
        return (taps * torch.stack(earlier, -2)).sum(-2)

    def forward(self, target_hidden: Any, tokens: Any, anchors: Any) -> Any:
        """Return the hidden states that draft after each anchor, as [batch, anchor, draft, hidden]."""
        context = self.norm("hidden_norm", self.linear("fc", target_hidden))
        blocks = torch.full((len(tokens), len(anchors), self.design.block), MASK_TOKEN)
        blocks[..., 0] = tokens[:, anchors]
        x = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)[blocks]
        for i in range(len(self.design.windows)):
            layer = f"layers.{i}."
            normed = self.norm(layer + "input_layernorm", x)
            y = self.attention(i, self.convolve(layer + "attention_conv", 0, normed, normed), context, anchors)
            x = x + self.convolve(layer + "attention_conv", 1, y, normed)
            normed = self.norm(layer + "post_attention_layernorm", x)
            y = self.convolve(layer + "mlp_conv", 0, normed, normed)
            y = silu(self.linear(layer + "mlp.gate_proj", y)) * self.linear(layer + "mlp.up_proj", y)
            x = x + self.convolve(layer + "mlp_conv", 1, self.linear(layer + "mlp.down_proj", y), normed)
        return self.norm("norm", x)[:, :, 0 if self.design.from_anchor else 1 :]

    def logits(self, hidden: Any) -> Any:
        return hidden @ self.weights.get("lm_head.weight", self.target.lm_head.weight).T

    def transition(self, hidden: Any, previous: Any) -> Any:
        """Return what the previous token adds to each logit."""
        if self.design.family == "dflash2":
            gate = self.linear("candidate_selector.hidden_projection", hidden)
            query = self.weights["candidate_selector.predecessor_codebook"][previous] * gate
            return query @ self.weights["candidate_selector.successor_codebook"].T
        if self.design.family == "dspark":
            return self.linear("markov_head.markov_w2", self.weights["markov_head.markov_w1.weight"][previous])
        return 0

    def confidence(self, hidden: Any, previous: Any) -> Any:
        both = torch.cat([hidden, self.weights["markov_head.markov_w1.weight"][previous]], -1)
        return self.linear("confidence_head.proj", both) + self.weights["confidence_head.proj.bias"]

    def drafts(self, tokens: list[int]) -> list[dict[str, Any]]:
        """Draft greedily after the tokens. The target model has seen all of them but the last."""
        batch = torch.tensor([tokens])
        target_hidden = layer_outputs(self.target, batch[:, :-1], self.design.target_layers)
        previous = tokens[-1]
        found = []
        for hidden in self.forward(target_hidden, batch, torch.tensor([len(tokens) - 1]))[0, 0]:
            logits = self.logits(hidden)
            if self.design.candidates:
                logits[logits < logits.topk(self.design.candidates).values[-1]] = -torch.inf
            best = (logits + self.transition(hidden, previous)).topk(2)
            margin = -best.values.diff()
            if self.design.family == "dspark":
                margin = softplus(self.confidence(hidden, previous))
            previous = int(self.tokens[best.indices[0]])
            found.append({"token": previous, "margin": rounded(margin)[0]})
        return found

    def config(self) -> dict[str, Any]:
        d = self.design
        layers = {
            "model_type": "qwen3",
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": MLP,
            "num_hidden_layers": len(d.windows),
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "rms_norm_eps": EPS,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
            "layer_types": ["sliding_attention" if window else "full_attention" for window in d.windows],
            "use_sliding_window": any(d.windows),
            "sliding_window": max(d.windows) or None,
        }
        own: dict[str, Any] = {"block_size": d.block, "mask_token_id": MASK_TOKEN}
        if d.family == "dflash2":
            own |= {"conv_kernel_size": TAPS, "conv_group_size": GROUP}
            own |= {"selector_rank": RANK, "selector_top_k": d.candidates}
        if d.family == "dspark":
            own |= {"markov_rank": RANK, "markov_head_type": "vanilla"}
            own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        if d.speculators:
            return own | {
                "speculators_model_type": d.family,
                "transformer_layer_config": layers,
                "aux_hidden_state_layer_ids": [layer + 1 for layer in d.target_layers],
                "draft_vocab_size": len(self.tokens),
                "sliding_window_non_causal": not d.causal_windows,
                "sample_from_anchor": d.from_anchor,
            }
        own["target_layer_ids"] = d.target_layers
        layers["num_target_layers"] = len(self.target.get_decoder().layers)
        if d.family == "dspark":
            return {"architectures": ["Qwen3DSparkModel"]} | layers | own
        if d.family == "dflash2":
            return {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": own} | layers
        block_size = own.pop("block_size")
        return {"architectures": ["DFlashDraftModel"], "block_size": block_size, "dflash_config": own} | layers

    def save(self, folder: Path) -> None:
        """Write the checkpoint, and keep the weights as they are stored."""
        tensors = {name: weight.detach().bfloat16() for name, weight in self.weights.items()}
        self.weights = {name: weight.float() for name, weight in tensors.items()}
        if self.design.draft_vocab:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(self.vocab), self.tokens)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config(), indent=2) + "\n")


def main(out: Path) -> None:
    torch.set_grad_enabled(False)
    for seed, (name, design) in enumerate(DESIGNS.items()):
        torch.manual_seed(seed)
        drafter = BlockDrafter(design, load(auto_class_of(TINY[design.target]), out / design.target))
        folder = out / "block" / name
        drafter.save(folder)
        tokens = json.loads((out / f"{design.target}.json").read_text())["tokens"]
        drafts = {length: drafter.drafts(tokens[: length + 1]) for length in LENGTHS}
        expected = {"target": design.target, "drafts": drafts}
        folder.with_suffix(".json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
