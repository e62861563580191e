"""Write tiny quantized checkpoints with the publishers' own tools, and what transformers computes from them.

    python tools/quantized_reference.py internal/model/testdata/quantized [NAME...]

Each tool packs the weights, and its own decompression restores them in FP32 for transformers. Besides torch and
transformers, the script needs compressed-tensors 0.21.0, nvidia-modelopt 0.49.0, autoawq 0.2.9 and auto-gptq 0.7.1. The
last two may be installed without their dependencies. Without names it writes everything but the references in
LARGE_MODELS, which take 12 GB of memory.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.quantization import QuantizationConfig
from head_reference import MTPHead, drafts
from model_reference import (
    GLM_DSA,
    LARGE_MODEL_PROMPT,
    QWEN_MOE,
    TinyModel,
    load,
    scores,
    scramble,
    write_json,
    write_tiny,
)
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from quantize_checkpoint import WEIGHTS, Tensors, compress, decompress, quantize_release, restore
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGE_MODELS = {"smollm2-1.7b-nvfp4": "nvfp4", "smollm2-1.7b-int4": "int4"}
TOKENS = 60
DRAFT_LENGTHS = [1, 16, 47]

# A quantizer rewrites the checkpoint in a folder, and returns all its tensors as the tool restores them.
Quantizer = Callable[[Path], Tensors]


def set_quantization_config(folder: Path, settings: dict[str, Any] | None) -> None:
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    if settings:
        config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def with_compressed_tensors(groups: list[dict[str, Any]], ignore: list[str], folder: Path) -> Tensors:
    config = QuantizationConfig(config_groups={f"group_{i}": group for i, group in enumerate(groups)}, ignore=ignore)
    tensors = load_file(folder / WEIGHTS)
    stored, root = compress(tensors, config, folder)
    save_file(stored, folder / WEIGHTS)
    return restore(tensors, root)


def with_modelopt(formats: dict[str, str], in_config: bool, folder: Path) -> Tensors:
    """Quantize the modules that match each wildcard as one of ModelOpt's presets does, and the KV cache in FP8."""
    rules = [{"quantizer_name": "*", "enable": False}]
    for modules, preset in formats.items():
        for rule in getattr(mtq, preset)["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules.append(rule | {"quantizer_name": modules + rule["quantizer_name"] + "*"})
    rules += mtq.FP8_KV_CFG["quant_cfg"]
    original = load_file(folder / WEIGHTS)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(torch.arange(100)[None]))
    shutil.rmtree(folder)
    export_hf_checkpoint(model, export_dir=folder)
    if not in_config:  # as in NVIDIA's older releases
        set_quantization_config(folder, None)

    stored = load_file(folder / WEIGHTS)
    restored = {}
    for name, weight in original.items():
        codes = stored[name]
        scale = stored.get(name + "_scale")
        if codes.dtype == torch.uint8:
            scales = {"scale": scale, "double_scale": stored[name + "_scale_2"], "block_sizes": {-1: 16}}
            restored[name] = NVFP4QTensor(weight.shape, torch.float32, codes).dequantize(**scales)
        elif scale is not None and scale.dim() == 4:
            scales = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
            restored[name] = FP8QTensor(weight.shape, torch.float32, codes).dequantize(**scales)
        elif scale is not None:
            restored[name] = FP8QTensor(weight.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
        else:
            restored[name] = codes
    return restored


def with_expert_blocks(folder: Path) -> Tensors:
    """Store the experts as gpt-oss does. ModelOpt packs them, and transformers' loader for gpt-oss restores them."""
    stored = load_file(folder / WEIGHTS)
    restored = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        weight = stored.pop(name)
        has_gate = name.endswith("gate_up_proj")
        if has_gate:
            weight = torch.stack(weight.chunk(2, 1), 2).flatten(1, 2)
        packed, scales = MXFP4QTensor.quantize(weight, 32)
        stored[name + "_blocks"] = packed._quantized_data.reshape(*weight.shape[:2], -1, 16)
        stored[name + "_scales"] = scales.reshape(*weight.shape[:2], -1)
        by_input = convert_moe_packed_tensors(stored[name + "_blocks"], stored[name + "_scales"], dtype=torch.float32)
        if has_gate:  # GptOssExperts takes its gates from the even outputs
            by_input = torch.cat([by_input[..., ::2], by_input[..., 1::2]], -1)
        restored[name] = by_input.transpose(1, 2)
    save_file(stored, folder / WEIGHTS)
    set_quantization_config(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    return restored


def import_alone(name: str) -> Any:
    """Import a module without its package's __init__.py, which needs an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        assert spec is not None, f"install {package}"
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def integer_scales(weight: Any, bits: int, group: int, symmetric: bool) -> tuple[Any, Any]:
    """Return F16 scales and zero points, [outputs, groups], under which every weight has a code."""
    groups = weight.unflatten(1, (-1, group))
    low = groups.amin(-1).clamp(max=0)
    high = groups.amax(-1).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 3)).half().float()
    # AutoGPTQ cannot store a zero point of 0.
    zero_points = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round() + 1
    return scales, zero_points


def pack_awq(linear: Any, settings: dict[str, Any]) -> tuple[Tensors, Any]:
    group = settings["group_size"]
    scales, zero_points = integer_scales(linear.weight, 4, group, symmetric=False)
    gemm = import_alone("awq.modules.linear.gemm")
    packed = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zero_points.T)
    return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T


def pack_gptq(linear: Any, settings: dict[str, Any]) -> tuple[Tensors, Any]:
    outputs, inputs = linear.weight.shape
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
    packed = module.QuantLinear(settings["bits"], settings["group_size"], inputs, outputs, bias=False)
    packed.pack(linear, *integer_scales(linear.weight, packed.bits, packed.group_size, settings["sym"]), None)
    return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(inputs)).T


def with_integers(settings: dict[str, Any], folder: Path) -> Tensors:
    stored = load_file(folder / WEIGHTS)
    restored = dict(stored)
    pack = pack_awq if settings["quant_method"] == "awq" else pack_gptq
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight = stored.pop(name).float()
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        linear.weight.copy_(weight)
        tensors, restored[name] = pack(linear, settings)
        stored |= {name.removesuffix("weight") + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
    save_file(stored, folder / WEIGHTS)
    set_quantization_config(folder, settings)
    return restored


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "uint8"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FP8_ROWS = FP8 | {"strategy": "channel"}
FP8_BLOCKS = FP8 | {"strategy": "block", "block_structure": [16, 32]}
ASYMMETRIC = {"symmetric": False}


def group_of(weights: dict[str, Any], *targets: str, activations: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


# The first layer's kv_b_proj, the second's and the MTP head's each have another format.
MLA_GROUPS = [
    group_of(NVFP4, "Linear", activations=NVFP4 | {"dynamic": "local"}),
    group_of(INT4 | ASYMMETRIC, "model.layers.1.self_attn.kv_b_proj", r"re:.*\.2\.mlp\.experts\."),
    group_of(FP8_ROWS, "model.layers.2.self_attn.kv_b_proj", "re:.*shared_experts"),
    group_of(MXFP4, r"re:.*\.0\.mlp\.", "lm_head"),
]
# Queries and gates alternate in q_proj, and in_proj_qkv is split, so these weights are made of pieces.
HYBRID_GROUPS = [
    group_of(INT4, "Linear"),
    group_of(FP8_BLOCKS, "re:.*in_proj_qkv", r"re:mtp.*\.q_proj"),
    group_of(INT8 | ASYMMETRIC, r"re:(?!mtp).*\.q_proj", "lm_head"),
    group_of(FP8, r"re:.*shared_expert\.", activations=FP8),
    group_of(INT8, r"re:.*\.[kv]_proj", activations=INT8 | {"strategy": "token", "dynamic": True}),
    group_of(INT8 | ASYMMETRIC, r"re:.*\.o_proj", activations=INT8 | {"strategy": "token", "dynamic": True}),
    group_of(MXFP4, r"re:mtp.*\.experts\."),
]
NOT_LINEAR = [r"re:.*mlp\.gate$", "re:.*shared_expert_gate$", "re:.*weights_proj$"]

SIZES = {"vocab_size": 112, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
MOE_SIZES = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DENSE = TinyModel("qwen2", "bfloat16", SIZES)
WIDE = TinyModel("llama", "bfloat16", SIZES | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 100})
MOE = TinyModel("qwen3_moe", "bfloat16", SIZES | MOE_SIZES)
TWO_LAYERS = {"vocab_size": 112, "intermediate_size": 32, "num_hidden_layers": 2, "moe_intermediate_size": 32}
MLA_SIZES = {
    "mlp_layer_types": ["dense", "sparse"],
    "indexer_types": ["full", "shared"],
    "n_routed_experts": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
}
MLA = TinyModel("glm_moe_dsa", "bfloat16", GLM_DSA | TWO_LAYERS | MLA_SIZES)
HYBRID_SIZES = {"full_attention_interval": 2, "num_experts": 4, "shared_expert_intermediate_size": 32}
HYBRID = TinyModel("qwen3_5_moe_text", "bfloat16", QWEN_MOE | TWO_LAYERS | HYBRID_SIZES)

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
MIXED_PRECISION = {"*mlp": "W4A16_NVFP4_CFG", "*lm_head": "W4A16_NVFP4_CFG", "*self_attn": "FP8_DEFAULT_CFG"}
ROWS_AND_BLOCKS = {"*mlp": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "*self_attn": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}
NVFP4_LAYERS = {"*experts": "NVFP4_DEFAULT_CFG", "*self_attn": "NVFP4_DEFAULT_CFG"}


@dataclass
class Checkpoint:
    model: TinyModel
    quantize: Quantizer
    has_mtp: bool = False


# A checkpoint's place in this table seeds its weights, so add new ones at the end.
CHECKPOINTS = {
    "compressed-mla": Checkpoint(MLA, partial(with_compressed_tensors, MLA_GROUPS, NOT_LINEAR), has_mtp=True),
    "compressed-hybrid": Checkpoint(HYBRID, partial(with_compressed_tensors, HYBRID_GROUPS, NOT_LINEAR), has_mtp=True),
    "awq-moe": Checkpoint(MOE, partial(with_integers, AWQ)),
    "gptq-int4": Checkpoint(DENSE, partial(with_integers, GPTQ)),
    "gptq-int4-zero-points": Checkpoint(MOE, partial(with_integers, GPTQ | {"sym": False})),
    "gptq-int8": Checkpoint(DENSE, partial(with_integers, GPTQ | {"bits": 8, "group_size": -1, "sym": False})),
    "mxfp4-blocks": Checkpoint(replace(MOE, fused=True), with_expert_blocks),
    "modelopt-mixed": Checkpoint(DENSE, partial(with_modelopt, MIXED_PRECISION, True)),
    "modelopt-nvfp4-moe": Checkpoint(MOE, partial(with_modelopt, NVFP4_LAYERS, False)),
    "modelopt-fp8": Checkpoint(WIDE, partial(with_modelopt, ROWS_AND_BLOCKS, True)),
}


def load_tensors(config: Any, tensors: Tensors) -> Any:
    """Return the FP32 model that has the given weights."""
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, Path(scratch) / WEIGHTS)
        return load(AutoModelForCausalLM, scratch)


def restore_head(mtp: MTPHead, target: Any, original: Tensors, restored: Tensors) -> None:
    """Give an MTP head its restored weights. A checkpoint renames them, so they are found by their original values."""

    def restored_form(weight: Any) -> Any:
        same = (name for name, tensor in original.items() if torch.equal(tensor.float(), weight.bfloat16().float()))
        return restored.get(next(same, ""), weight).float()

    with tempfile.TemporaryDirectory() as scratch:
        mtp.one_layer_model.save_pretrained(scratch)
        tensors = {name: restored_form(weight) for name, weight in load_file(Path(scratch) / WEIGHTS).items()}
    mtp.decoder = load_tensors(mtp.one_layer_model.config, tensors).get_decoder()
    mtp.input_weights = {name: restored_form(weight) for name, weight in mtp.input_weights.items()}
    mtp.model = target
    mtp.target = target.get_decoder()


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    tokens = write_tiny(checkpoint.model, folder)[:TOKENS]
    config = AutoConfig.from_pretrained(folder)
    mtp = None
    if checkpoint.has_mtp:
        mtp = MTPHead(load(AutoModelForCausalLM, folder), AutoModelForCausalLM)
        scramble(mtp.one_layer_model)
        mtp.save(folder, fused=False)
    original = load_file(folder / WEIGHTS)
    original = {name: tensor.clone() for name, tensor in original.items()}  # the file is about to be replaced
    restored = checkpoint.quantize(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    model = load_tensors(config, restored)
    reference = scores(model, tokens)
    if mtp:
        restore_head(mtp, model, original, restored)
        reference["drafts"] = {length: drafts(mtp, tokens[: length + 1]) for length in DRAFT_LENGTHS}
    write_json(folder.parent / f"{folder.name}.json", reference)


def write_large_reference(format_name: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = quantize_release(SMOLLM2, format_name, Path(scratch))
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    for name, module in root.named_modules():
        if hasattr(module, "quantization_scheme"):
            model.get_submodule(name).weight.copy_(decompress(module))
    write_json(path, scores(model, AutoTokenizer.from_pretrained(SMOLLM2).encode(LARGE_MODEL_PROMPT)))


def main(out: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    for seed, (name, checkpoint) in enumerate(CHECKPOINTS.items()):
        if not names or name in names:
            torch.manual_seed(seed)
            write_checkpoint(checkpoint, out / name)
    for name, format_name in LARGE_MODELS.items():
        if name in names:
            write_large_reference(format_name, out / f"{name}.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
