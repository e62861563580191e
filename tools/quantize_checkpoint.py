"""Quantize a checkpoint with compressed-tensors, by rounding to nearest. This needs no calibration data.

    python tools/quantize_checkpoint.py HuggingFaceTB/SmolLM2-1.7B-Instruct nvfp4 FOLDER

The formats are those in PRESETS. The script needs torch, transformers and compressed-tensors.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

PRESETS = {"nvfp4": "NVFP4A16", "int4": "W4A16", "fp8": "FP8_DYNAMIC"}
WEIGHTS = "model.safetensors"

Tensors = dict[str, Any]


def linear_modules(tensors: Tensors) -> Any:
    """Return a tree of modules with a Linear for each matrix but the embeddings, under the checkpoint's names.

    transformers fuses the experts and drops the MTP head, so its own modules would not have those names.
    """
    root = torch.nn.Module()
    for name, weight in tensors.items():
        if weight.dim() != 2 or not name.endswith(".weight") or "embed" in name:
            continue
        *parents, leaf = name.removesuffix(".weight").split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = module.get_submodule(parent)
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        module.add_module(leaf, linear)
    return root


def block_ranges(weight: Any, args: Any) -> tuple[Any, Any]:
    """Return the least and the greatest weight under each scale."""
    outputs, inputs = weight.shape
    rows, columns = args.block_structure or (1, args.group_size or inputs)
    if args.strategy == "tensor":
        rows = outputs
    padded = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def calibrate(linear: Any) -> None:
    args = linear.quantization_scheme.weights
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(linear.weight.min(), linear.weight.max())
        linear.weight_global_scale.copy_(global_scale)
    scale, zero_point = calculate_qparams(*block_ranges(linear.weight, args), args, global_scale)
    linear.weight_scale.copy_(scale.reshape(linear.weight_scale.shape))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero_point.reshape(linear.weight_zero_point.shape))
    for name, parameter in linear.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(1)


def compress(tensors: Tensors, config: Any, folder: Path) -> tuple[Tensors, Any]:
    """Return the tensors as compressed-tensors stores them, and its modules. This updates the folder's config.json."""
    root = linear_modules(tensors)
    others = {name: tensor for name, tensor in tensors.items() if name not in root.state_dict()}
    apply_quantization_config(root, config)
    for module in root.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    compressor.update_config(str(folder))
    return others | {name: tensor.contiguous() for name, tensor in root.state_dict().items()}, root


def decompress(linear: Any) -> Any:
    """Return a module's weights in FP32. The library's own entry point would round them to 16 bits."""
    scheme = linear.quantization_scheme
    state = dict(linear.state_dict())
    scale = state["weight_scale"]
    state["weight_scale"] = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if scheme.weights.type != "float" or scheme.weights.num_bits != 4:
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return compressor.decompress(state, scheme)["weight"]
    outputs, pairs = state["weight_packed"].shape
    codes = unpack_fp4_from_uint8(state["weight_packed"], outputs, 2 * pairs, dtype=torch.float32)
    global_scale = state.get("weight_global_scale")
    return dequantize(codes, state["weight_scale"], args=scheme.weights, global_scale=global_scale, dtype=torch.float32)


def restore(tensors: Tensors, root: Any) -> Tensors:
    """Return the original tensors, with those that were quantized replaced by their decompressed weights."""
    quantized = [(name, module) for name, module in root.named_modules() if hasattr(module, "quantization_scheme")]
    return tensors | {name + ".weight": decompress(module) for name, module in quantized}


def quantize_release(release: str, format_name: str, folder: Path) -> Any:
    """Write a quantized copy of a Hub model that has one shard. Return its modules."""
    source = Path(snapshot_download(release, allow_patterns=["*.json", WEIGHTS], ignore_patterns=["*/*"]))
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    scheme = preset_name_to_scheme(PRESETS[format_name], ["Linear"])
    tensors = load_file(source / WEIGHTS)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    stored, root = compress(tensors, config, folder)
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})
    return root


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    quantize_release(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
