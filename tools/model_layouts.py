"""Write the names and shapes under which transformers stores each full-size model, without any weights.

The result is committed, so only this script needs torch and transformers:

    python tools/model_layouts.py internal/model/shapes internal/model/testdata/layouts.json
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

LAYER = re.compile(r"(?<=\.layers\.)\d+")
PART = re.compile(r"(?<=\.experts\.)\d+|(?<=\.shard_)\d+")


def tensors(settings: dict[str, Any]) -> dict[str, Any]:
    """The text model's tensors as released: Qwen's experts are fused, and all else is as it is saved."""
    model_type = settings.pop("model_type")
    settings.pop("quantization_config", None)
    with torch.device("meta"):
        if model_type == "glm_moe_dsa":
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
        else:
            model = AutoModelForImageTextToText.from_config(
                AutoConfig.for_model(model_type, text_config=settings)
            )
    state = {
        name: tensor for name, tensor in model.state_dict().items() if not name.startswith("model.visual.")
    }
    fused = {name: state.pop(name) for name in list(state) if "qwen" in model_type and ".experts." in name}
    return fused | dict(revert_weight_conversion(model, state))


def folded(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """One entry for tensors that differ only in their layer, L, and their expert or shard, N."""
    groups: dict[tuple[str, tuple[int, ...], bool], tuple[set[int], set[int]]] = {}
    for name, tensor in stored.items():
        key = PART.sub("{N}", LAYER.sub("{L}", name)), tuple(tensor.shape), tensor.dtype == torch.int64
        layers, parts = groups.setdefault(key, (set(), set()))
        layers.update(map(int, LAYER.findall(name) or [0]))
        parts.update(map(int, PART.findall(name) or [0]))
    return [
        {"name": name, "shape": shape, "integers": integers, "layers": sorted(layers), "parts": len(parts)}
        for (name, shape, integers), (layers, parts) in sorted(groups.items(), key=lambda group: group[0])
    ]


def main(shapes: Path, out: Path) -> None:
    layouts = {
        path.stem: folded(tensors(json.loads(path.read_text()))) for path in sorted(shapes.glob("*.json"))
    }
    out.write_text(json.dumps(layouts, separators=(",", ":")).replace('{"name"', '\n{"name"') + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
