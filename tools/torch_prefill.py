"""Time cuBLAS and PyTorch's attention on the layers that `lathe check --only kernels/prefill` timed, and print both:

python tools/torch_prefill.py CHECK

CHECK is that command's report. PyTorch's weights are BF16 even where Lathe's are FP8, because cuBLAS cannot multiply
FP8 weights by BF16 activations. Its experts are one batched matmul, with equal loads and nothing to gather or add up.
Its attention has an unpaged KV cache, and gets the fastest of its back ends. It has no sparse MLA.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_baseline import median_ms, random_tensor

# These are for an H100 or H200.
TARGET_TFLOPS = {"dense FP8": 550, "heads of 128": 550, "heads of 256": 550, "sparse MLA": 400}
TARGET_MS = {"FP8 experts": 1.1}
TARGET_SHARE_OF_CUBLAS = {"dense BF16": 0.95}


def mlp_ms(layer: dict[str, int]) -> float:
    experts = layer.get("experts", 1)
    rows = layer["rows"] * layer.get("top_k", 1) // experts
    x = random_tensor(experts, rows, layer["hidden"])
    activated = random_tensor(experts, rows, layer["width"])
    gate_up = random_tensor(experts, 2 * layer["width"], layer["hidden"])
    down = random_tensor(experts, layer["hidden"], layer["width"])
    if experts == 1:
        return median_ms(lambda: (F.linear(x[0], gate_up[0]), F.linear(activated[0], down[0])))
    return median_ms(lambda: (torch.bmm(x, gate_up.mT), torch.bmm(activated, down.mT)))


def attention_ms(layer: dict[str, int]) -> float:
    """Attends without a mask to as many keys as the average row sees, which is the same arithmetic."""
    keys = layer["context"] - (layer["rows"] - 1) // 2
    q = random_tensor(1, layer["heads"], layer["rows"], layer["head_dim"])
    k, v = random_tensor(2, 1, layer["kv_heads"], keys, layer["head_dim"])
    times = []
    for backend in [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]:
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):  # a back end may refuse the shape or the card
            times.append(median_ms(lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)))
    if not times:
        sys.exit(f"none of PyTorch's fused attention kernels takes {layer}")
    return min(times)


def verdict(target: str, met: bool) -> str:
    return f"; the target of {target} is {'met' if met else 'MISSED'}"


def describe(step: dict[str, Any]) -> str:
    name, layer, kernels = step["name"], step["layer"], step["kernels"]
    ms = sum(kernel["us"] * kernel["count"] for kernel in kernels) / 1e3
    gigaflop = sum(kernel["us"] * kernel["count"] * kernel.get("tflops", 0) for kernel in kernels) / 1e3
    line = f"{name}: {ms:.3g} ms, {gigaflop / ms:.3g} TFLOPS"
    if "latent_dim" not in layer:
        peer, peer_ms = ("cuBLAS", mlp_ms(layer)) if "width" in layer else ("PyTorch's attention", attention_ms(layer))
        line += f"; {peer}: {peer_ms:.3g} ms, {gigaflop / peer_ms:.3g} TFLOPS"
        if share := TARGET_SHARE_OF_CUBLAS.get(name):
            line += verdict(f"{share:.0%} of cuBLAS", peer_ms / ms >= share)
    if tflops := TARGET_TFLOPS.get(name):
        line += verdict(f"{tflops} TFLOPS", gigaflop / ms >= tflops)
    if limit := TARGET_MS.get(name):
        line += verdict(f"{limit} ms", ms <= limit)
    return line


def main(report: Path) -> None:
    torch.set_grad_enabled(False)
    checks = json.loads(report.read_text())["checks"]
    steps = [step for check in checks for step in check.get("steps", []) if "layer" in step]
    if not steps:
        sys.exit(f"{report} has no timings of kernels/prefill")
    for step in steps:
        print("figure:", describe(step))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
