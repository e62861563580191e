"""Write the tiny checkpoints, and the log-probabilities that transformers gives them and released models.

The results are committed, so only this script needs torch and transformers:

    python tools/model_reference.py internal/model/testdata [NAME...]

Without names it writes everything but the references in LARGE_MODELS, which take up to 14 GB of memory.
"""

import json
import math
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODELS = {
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
    "granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# No model can have memorised this text, so its log-probabilities are far from zero and show rounding errors.
LARGE_MODEL_PROMPT = (
    "The ferry to the northern islands left at 6:45, twenty minutes late, with three goats and a piano on "
    "deck. Marta counted the crates twice and found that number 17 was missing. She wrote in the log: "
    '"if len(crates) < expected: call(harbour)", which made the captain laugh. Am Nachmittag drehte der '
    "Wind nach Osten, and by dusk the lighthouse keeper was signalling that the channel had frozen. "
    "Question: what should the crew do first, and why?"
)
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
# With these settings, some frequencies are kept, some are scaled and some are interpolated.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
# No matrix fills a whole number of the CPU kernels' panels.
ODD_SIZES = {
    "vocab_size": 101,
    "hidden_size": 27,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
}


EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_MOE = {**QWEN_HYBRID, **EXPERTS, "shared_expert_intermediate_size": 24}
QWEN4 = {
    **QWEN_MOE,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 8,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
    # With few heads, many scores would be zero, and torch breaks ties in no fixed order.
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
GLM = {
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "v_head_dim": 16,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 32,
}
GLM_DSA = {**GLM, "qk_rope_head_dim": 8, "indexer_types": ["full", "shared", "full", "shared"]}
GLM_NEXT = {**GLM, "linear_num_heads": 4, "linear_head_dim": 8, "index_kpool": 4, "swiglu_limit": 1.0}
# Matrices have several FP8 blocks each way, of which the last is partial. Some attention heads start inside a block.
GLM_FP8 = {
    **GLM_DSA,
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "indexer_types": ["full", "shared"],
    "hidden_size": 144,
    "kv_lora_rank": 144,
    "qk_nope_head_dim": 48,
    "v_head_dim": 32,
    "n_routed_experts": 4,
}
GLM_LITE = {name: value for name, value in GLM.items() if not name.startswith(("index_", "mlp_layer"))} | {
    "num_hidden_layers": 2,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
}
# A token may use only two of the four groups of experts, and its position is mostly beyond YaRN's original context.
DEEPSEEK_V3 = {
    **GLM_LITE,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
DEEPSEEK_V32 = {**DEEPSEEK_V3, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 32}
KIMI = {**DEEPSEEK_V3, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "rms_norm_eps": 0.01}
KIMI_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "patch_size": 2,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}
SMOLLM3 = {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 0], "mlp_bias": True}
GRANITE_MOE = {
    "intermediate_size": 16,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
# The windows are far shorter than the prompt, and are not whole pages.
MINISTRAL = {
    "num_hidden_layers": 3,
    "sliding_window": 41,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
QWEN_WINDOW = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
QWEN_NEXT = {
    **QWEN_MOE,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "norm_topk_prob": False,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
GLM4_MOE = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "attention_bias": True,
    "use_qk_norm": True,
}
GLM4_MOE_FP8 = {**GLM4_MOE, "use_qk_norm": False, "n_group": 4, "topk_group": 2}
MINIMAX = {"intermediate_size": 16, "num_local_experts": 8, "num_experts_per_tok": 3, "rotary_dim": 8}
# As in the releases, the layers with full attention have fewer and wider heads. The soft-cap is near the logits' size.
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 27,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 2.0,
}
GEMMA4_MOE = {**GEMMA4, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 16}
GEMMA4_DENSE = {**GEMMA4, "num_hidden_layers": 3, "layer_types": None, "attention_k_eq_v": False}
GEMMA4_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}
# The limit clamps many gates, and most positions are beyond YaRN's original context.
GPT_OSS = {
    "num_hidden_layers": 3,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 24,
    "sliding_window": 21,
    "swiglu_limit": 1.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 4.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}
# A row has two MXFP4 blocks, so two ranks split each expert, and four hold whole experts.
GPT_OSS_MXFP4 = {**GPT_OSS, "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
# One recurrent layer and one attention layer.
ONE_OF_EACH = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1], "num_experts": 3}
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 32,
    "patch_size": 2,
}
QWEN_VISION = {**VISION, "num_position_embeddings": 4}
GLM_VISION = {**VISION, "projection_intermediate_size": 8}
FP8_BLOCK = 128
FP8_MAX = 448


@dataclass
class TinyModel:
    """How to build and store one tiny checkpoint."""

    model_type: str
    dtype: str
    settings: dict[str, Any] = field(default_factory=dict)
    shard_size: str = "1GB"
    vision: dict[str, Any] | None = None
    # Store all experts in one tensor, as Qwen does. By default, transformers stores a tensor for each expert.
    fused: bool = False
    fp8: bool = False
    mxfp4: bool = False
    seed: int | None = None


# A model's place in this table seeds its weights unless it has a seed, so add new ones at the end.
TINY = {
    "llama": TinyModel("llama", "bfloat16", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-odd": TinyModel("llama", "float32", {**ODD_SIZES, "attention_bias": True, "mlp_bias": True}),
    "qwen2": TinyModel("qwen2", "float16", {"rms_norm_eps": 0.01}, shard_size="30KB"),
    "qwen3": TinyModel("qwen3", "bfloat16", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3_moe": TinyModel("qwen3_moe", "bfloat16", {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5": TinyModel("qwen3_5_text", "bfloat16", {**QWEN_HYBRID, "tie_word_embeddings": True}),
    "qwen3_5_moe": TinyModel("qwen3_5_moe", "bfloat16", QWEN_MOE, vision=QWEN_VISION, fused=True),
    "qwen4_exp": TinyModel("qwen4_exp", "bfloat16", QWEN4, vision=QWEN_VISION),
    "glm_moe_dsa": TinyModel("glm_moe_dsa", "bfloat16", GLM_DSA),
    "glm_moe_dsa-fp8": TinyModel("glm_moe_dsa", "float32", GLM_FP8, fp8=True),
    "glm5_next": TinyModel("glm5_next", "bfloat16", GLM_NEXT, vision=GLM_VISION),
    "qwen4_exp-fp8": TinyModel("qwen4_exp_text", "float32", {**QWEN4, **ONE_OF_EACH}, fp8=True),
    "smollm3": TinyModel("smollm3", "bfloat16", SMOLLM3),
    "granitemoe": TinyModel("granitemoe", "bfloat16", GRANITE_MOE),
    "mistral": TinyModel("mistral", "bfloat16", {"sliding_window": 24}),
    "ministral": TinyModel("ministral", "bfloat16", MINISTRAL),
    "qwen3-window": TinyModel("qwen3", "bfloat16", QWEN_WINDOW),
    "qwen3_next": TinyModel("qwen3_next", "bfloat16", QWEN_NEXT),
    "qwen3_next-fp8": TinyModel("qwen3_next", "float32", {**QWEN_NEXT, "num_experts": 3}, fp8=True),
    "glm4_moe": TinyModel("glm4_moe", "bfloat16", GLM4_MOE),
    "glm4_moe-fp8": TinyModel("glm4_moe", "float32", GLM4_MOE_FP8, fp8=True),
    "minimax_m2": TinyModel("minimax_m2", "bfloat16", MINIMAX),
    "minimax_m2-fp8": TinyModel("minimax_m2", "float32", MINIMAX, fp8=True),
    "gemma4": TinyModel("gemma4", "bfloat16", GEMMA4_MOE, vision=GEMMA4_VISION, seed=140),
    "gemma4-dense": TinyModel("gemma4_text", "bfloat16", GEMMA4_DENSE, seed=141),
    "gpt_oss": TinyModel("gpt_oss", "bfloat16", GPT_OSS, seed=200),
    "gpt_oss-mxfp4": TinyModel("gpt_oss", "bfloat16", GPT_OSS_MXFP4, mxfp4=True, seed=201),
    "glm4_moe_lite": TinyModel("glm4_moe_lite", "bfloat16", GLM_LITE, seed=100),
    "deepseek_v3": TinyModel("deepseek_v3", "bfloat16", DEEPSEEK_V3, seed=101),
    "deepseek_v32": TinyModel("deepseek_v32", "bfloat16", DEEPSEEK_V32, seed=102),
    "kimi_k25": TinyModel("kimi_k25", "bfloat16", KIMI, vision=KIMI_VISION, seed=103),
}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# These give a tiny model other RoPE settings.
YARN_VARIANTS: dict[str, dict[str, Any]] = {
    "qwen3": YARN,
    "llama": {**YARN, "attention_factor": 0.9, "beta_fast": 8, "beta_slow": 2, "truncate": False},
    "qwen4_exp": YARN,
    "glm_moe_dsa": {**YARN, "mscale": 1.5, "mscale_all_dim": 0.7},
}


def auto_class_of(tiny: TinyModel) -> Any:
    return AutoModelForImageTextToText if tiny.vision else AutoModelForCausalLM


def scramble(model: Any) -> None:
    """Randomize every weight, because a default such as a scale of one could hide a bug."""
    biases = [
        (name, bias) for name, bias in model.named_buffers() if name.endswith(("correction_bias", "layer_scalar"))
    ]
    for name, weight in [*model.named_parameters(), *biases]:
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            weight.uniform_(0.5, 1.5)
        elif "norm" in name:
            weight.uniform_(0.5, 1.5)
            norm = model.get_submodule(name.rpartition(".")[0])
            if type(norm).__name__.startswith(("Qwen3Next", "Qwen3_5", "Qwen4")) and "linear_attn" not in name:
                weight -= 1  # these norms multiply by 1 + weight
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
            if name.endswith(".sinks"):
                weight.uniform_(1, 5)  # so that a sink still counts among hundreds of keys
            if name.endswith("A_log"):
                weight -= 2  # so that a recurrent state lasts for several tokens


def write_tiny(tiny: TinyModel, folder: Path) -> list[int]:
    """Save a model with random weights, and return a prompt."""
    settings = {**COMMON, **tiny.settings}
    vocab = settings["vocab_size"]
    if tiny.vision:
        settings = {"text_config": settings, "vision_config": tiny.vision}
    if tiny.model_type == "kimi_k25":
        settings |= {"projection_hidden_size": KIMI_VISION["hidden_size"], "tie_word_embeddings": False}
    model = auto_class_of(tiny).from_config(AutoConfig.for_model(tiny.model_type, **settings), dtype=torch.float32)
    scramble(model)
    model.to(getattr(torch, tiny.dtype))
    model.save_pretrained(folder, max_shard_size=tiny.shard_size, save_original_format=not tiny.fused)
    if tiny.model_type == "kimi_k25":
        restore_kimi_names(folder / "model.safetensors")
    return list(torch.randint(vocab, (TINY_TOKENS,)).tolist())


def restore_kimi_names(path: Path) -> None:
    """transformers saves the decoder's layers under the tower's word, "blocks". The release and vLLM have "layers"."""
    stored = load_file(path)
    renamed = {name.replace("language_model.model.blocks.", "language_model.model.layers."): name for name in stored}
    save_file({new: stored[old] for new, old in renamed.items()}, path, metadata={"format": "pt"})


def quantize(folder: Path, widened: Path) -> None:
    """Make a checkpoint native FP8, and save the same weights dequantized in `widened`."""
    stored = load_file(folder / "model.safetensors")
    dequantized = {}
    for name, weight in list(stored.items()):
        if not weight.is_floating_point():
            dequantized[name] = weight
            continue
        stored[name] = weight.bfloat16()
        dequantized[name] = stored[name].float()
        if ".shard_" in name:  # the shards of an n-gram table share one scale
            scale = torch.tensor(0.013)
            stored[name.partition(".shard_")[0] + ".weight_scale"] = scale
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            dequantized[name] = stored[name].float() * scale
        elif weight.dim() == 2 and ".layers." in name and not name.endswith(("gate.weight", "weights_proj.weight")):
            rows, columns = weight.shape
            blocks = math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK)
            scales = weight.abs().max() / FP8_MAX * 8 ** torch.rand(blocks)
            scale_of_each = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[:rows, :columns]
            stored[name] = (weight / scale_of_each).to(torch.float8_e4m3fn)
            stored[name + "_scale_inv"] = scales
            dequantized[name] = stored[name].float() * scale_of_each
    config = json.loads((folder / "config.json").read_text())
    (widened / "config.json").write_text(json.dumps(config))
    save_file(dequantized, widened / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    config |= {"dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def pack_experts(folder: Path, widened: Path) -> None:
    """Give gpt-oss random MXFP4 experts, stored as in its release, and save in `widened` what transformers unpacks."""
    stored = load_file(folder / "model.safetensors")
    unpacked = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {name + "_blocks": blocks, name + "_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16).contiguous()
    config = json.loads((folder / "config.json").read_text())
    (widened / "config.json").write_text(json.dumps(config))
    save_file(unpacked, widened / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def smollm2_prompt() -> list[int]:
    """Return a conversation about the licence, which is real text and long enough to strain the RoPE angles."""
    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    messages = [
        {"role": "user", "content": f"{licence}\nMay I sell software under this licence?"},
        {"role": "assistant", "content": "Yes, provided that you keep the notices and include a copy."},
    ]
    return list(AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(messages, return_dict=False))


def write_reference(auto_class: Any, source: str | Path, tokens: list[int], path: Path) -> None:
    """Score tokens with FP32 arithmetic on the stored weights."""
    write_json(path, scores(load(auto_class, source), tokens))


def write_yarn_reference(name: str, out: Path) -> None:
    """Score a tiny model under YaRN, and record the config overrides that give the same settings."""
    config = AutoConfig.from_pretrained(out / name)
    changes = {"rope_parameters": YARN_VARIANTS[name]}
    config.get_text_config().rope_parameters.update(YARN_VARIANTS[name])
    tokens = json.loads((out / f"{name}.json").read_text())["tokens"][:150]
    found = scores(load(auto_class_of(TINY[name]), out / name, config=config), tokens)
    overrides = {"text_config": changes} if TINY[name].vision else changes
    write_json(out / f"{name}-yarn.json", {**found, "overrides": overrides})


def record_bf16_error(auto_class: Any, source: str | Path, name: str, out: Path) -> None:
    """Record the mean error of transformers in BF16, against the model's FP32 reference."""
    reference = json.loads((out / f"{name}.json").read_text())
    model = with_vllm_epsilons(auto_class.from_pretrained(source, dtype=torch.bfloat16))
    found = scores(model, reference["tokens"])
    distances = torch.tensor(found["logprobs"]) - torch.tensor(reference["logprobs"])
    path = out / "bf16-errors.json"
    errors = json.loads(path.read_text())["mean"] if path.exists() else {}
    errors[name] = round(distances.abs().mean().item(), 6)
    write_json(path, {"transformers": transformers.__version__, "mean": errors})


def write_released(source: str, tokens: list[int], name: str, out: Path) -> None:
    write_reference(AutoModelForCausalLM, source, tokens, out / f"{name}.json")
    record_bf16_error(AutoModelForCausalLM, source, name, out)


def load(auto_class: Any, source: str | Path, **options: Any) -> Any:
    model = auto_class.from_pretrained(source, dtype=torch.float32, attn_implementation="eager", **options)
    return with_vllm_epsilons(model)


def with_vllm_epsilons(model: Any) -> Any:
    """Lathe follows vLLM in the two places where its norms differ from those of transformers."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
        if model.config.model_type == "glm5_next" and "visual" in name and name.endswith(("norm1", "norm2")):
            module.variance_epsilon = 1e-6
    return model


def scores(model: Any, tokens: list[int], **inputs: Any) -> dict[str, Any]:
    """Return the log-probability of each token after the first, and of the likeliest tokens at its position."""
    logprobs = model(torch.tensor([tokens]), use_cache=False, **inputs).logits[0, :-1].float().log_softmax(-1)
    return {
        "transformers": transformers.__version__,
        "tokens": tokens,
        "logprobs": rounded(logprobs[range(len(tokens) - 1), tokens[1:]]),
        "top": [rounded(row) for row in logprobs.topk(ALTERNATIVES).values],
    }


def write_json(path: Path, reference: dict[str, Any]) -> None:
    path.write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def rounded(values: Any) -> list[float]:
    return [round(v, 6) for v in values.tolist()]


def main(out: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    for seed, (name, tiny) in enumerate(TINY.items()):
        if names and name not in names:
            continue
        torch.manual_seed(tiny.seed or seed)
        tokens = write_tiny(tiny, out / name)
        with tempfile.TemporaryDirectory() as widened:
            if tiny.fp8:
                quantize(out / name, Path(widened))
            if tiny.mxfp4:
                pack_experts(out / name, Path(widened))
            source = widened if tiny.fp8 or tiny.mxfp4 else out / name
            write_reference(auto_class_of(tiny), source, tokens, out / f"{name}.json")
            if tiny.dtype == "bfloat16":
                record_bf16_error(auto_class_of(tiny), source, name, out)
    for name in YARN_VARIANTS:
        if not names or f"{name}-yarn" in names:
            write_yarn_reference(name, out)
    if not names or "smollm2" in names:
        write_released(SMOLLM2, smollm2_prompt(), "smollm2", out)
    for name, source in LARGE_MODELS.items():
        if name in names:
            write_released(source, AutoTokenizer.from_pretrained(source).encode(LARGE_MODEL_PROMPT), name, out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
