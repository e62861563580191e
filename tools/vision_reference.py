"""Write a tiny multimodal checkpoint of each family, and transformers' outputs for it on images.

The results are committed, so only this script needs torch, torchvision and transformers:

    python tools/vision_reference.py internal/model/testdata [FAMILY...]
"""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import torch
from model_reference import (
    COMMON,
    EXPERTS,
    GLM_NEXT,
    QWEN4,
    QWEN_HYBRID,
    QWEN_MOE,
    load,
    rounded,
    scores,
    scramble,
    write_json,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedTokenizerFast,
    SmolVLMForConditionalGeneration,
)

PATCH = 4
TOWER = {"depth": 2, "hidden_size": 24, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER = {**TOWER, "patch_size": PATCH, "num_position_embeddings": 25}
GLM_TOWER = {**TOWER, "patch_size": PATCH, "projection_intermediate_size": 20, "swiglu_limit": 1.0}
SHORT = {"num_hidden_layers": 2, "vocab_size": 264, "eos_token_id": 256, "max_position_embeddings": 4096}
QWEN = {**SHORT, "full_attention_interval": 2, "linear_num_value_heads": 2, "num_attention_heads": 2}
GLM = {
    **SHORT,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense"],
}
# The frequencies of the last two pairs lie beyond the sections, and so use the time axis.
QWEN_VL = {**SHORT, "num_hidden_layers": 3, "rope_parameters": {"rope_theta": 100, "mrope_section": [4, 2, 2]}}
DEEPSTACK_TOWER = {**QWEN_TOWER, "depth": 3, "hidden_size": 16, "deepstack_visual_indexes": [0, 1]}
# As in SmolVLM-2.2B, a tile's last pixels belong to no patch. A token is a square of SHUFFLE by SHUFFLE patches.
TILE, SHUFFLE = 50, 3
TILE_SIDE = TILE // PATCH // SHUFFLE  # in tokens
SIGLIP_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 20,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "patch_size": PATCH,
    "image_size": TILE,
    "layer_norm_eps": 0.01,
}
# A family's place in this table seeds its weights, so add new ones at the end.
FAMILIES = {
    "qwen3_5": ({**QWEN_HYBRID, **QWEN}, QWEN_TOWER),
    "qwen3_5_moe": ({**QWEN_MOE, **QWEN, "num_experts": 3}, QWEN_TOWER),
    "qwen4_exp": ({**QWEN4, **QWEN, "num_experts": 3, "ple_layer_ids": [1]}, QWEN_TOWER),
    "glm5_next": ({**GLM_NEXT, **GLM}, GLM_TOWER),
    "qwen3_vl": (QWEN_VL, DEEPSTACK_TOWER),
    # gate_up_proj is square, so its own shape does not show its orientation.
    "qwen3_vl_moe": ({**QWEN_VL, **EXPERTS, "num_experts": 4, "mlp_only_layers": [1]}, DEEPSTACK_TOWER),
    "idefics3": ({**SHORT, "model_type": "llama"}, SIGLIP_TOWER),
}
# Each image's grid of tokens, by its position in the prompt. The first image has more patches than one
# attention span holds. The last image ends the prompt, in the middle of one of the sparse indexer's pools.
GRIDS = {5: (7, 10), 81: (1, 1), 83: (5, 2), 120: (3, 6)}
TILE_GRIDS = dict.fromkeys([5, 81, 97, 122], (1, TILE_SIDE**2))
LENGTH = 138
IMAGE_TOKEN = 258
MARKERS = {
    "qwen": ["<|end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "glm5": ["<|end|>", "<|begin_of_image|>", "<|image|>", "<|end_of_image|>", "<|video|>"],
    # The other tiles' markers are ordinary text, as all are in SmolVLM-2.2B.
    "idef": ["<|end|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>"],
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "qwen": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 256, "longest_edge": 16384},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    "glm5": {
        "image_processor_type": "Glm5NextImageProcessor",
        "min_image_tokens": 4,
        "max_image_tokens": 256,
    },
    "idef": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 2 * TILE},
        "max_image_size": {"longest_edge": TILE},
    },
}
TEMPLATE = """{%- for m in messages %}{{ m.role }}:
{%- if m.content is string %}{{ m.content }}
{%- else %}{% for part in m.content %}{% if 'image' in part.type %}IMAGE{% else %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}<|end|>{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


def write_model(family: str, folder: Path) -> None:
    text, tower = FAMILIES[family]
    extra = {"scale_factor": SHUFFLE} if family == "idefics3" else {}
    config = AutoConfig.for_model(
        family, text_config={**COMMON, **text}, vision_config=tower, image_token_id=IMAGE_TOKEN, **extra
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    scramble(model)
    for weight in model.parameters():
        if weight.dim() > 3:  # a convolution
            weight.normal_(0, weight[0].numel() ** -0.5)
    model.bfloat16().save_pretrained(folder)


def transpose_experts(path: Path) -> None:
    """Store the fused experts as Qwen3-VL was released, and as vLLM reads them: [experts, inputs, outputs]."""
    stored = load_file(path)
    experts = {name: tensor for name, tensor in stored.items() if ".experts." in name}
    down = next(tensor for name, tensor in experts.items() if name.endswith("down_proj"))
    assert down.shape[1] == COMMON["hidden_size"], "transformers has already transposed them"
    stored |= {name: tensor.transpose(1, 2).contiguous() for name, tensor in experts.items()}
    save_file(stored, path, metadata={"format": "pt"})


def write_processor(family: str, folder: Path) -> None:
    """Write a tokenizer of bytes, a chat template and the image processor's settings."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = MARKERS[family[:4]]
    tokenizer.add_special_tokens(markers)
    template = TEMPLATE.replace("IMAGE", "".join(markers[1:4]))
    processor = {**PROCESSORS[family[:4]], "patch_size": PATCH}
    if family == "idefics3":
        # Like SmolVLM's, this template looks at the type of a message's first part.
        space = "{% if 'image' not in m.content[0].type %} {% endif %}"
        template = TEMPLATE.replace("{% for part", space + "{% for part").replace("IMAGE", "<image>")
        template = template.replace("{{ m.content }}", " {{ m.content }}")
        del processor["patch_size"]
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TILE_SIDE**2}) + "\n")
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=markers[0], chat_template=template)
    fast.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")


def pixel_values(at: int, patches: int, frames: int = 2) -> Any:
    """Return an image's pixel values. The Go tests use the same formula, so the values need not be stored."""
    n = torch.arange(patches * 3 * frames * PATCH * PATCH) + at
    return ((n * n % 1009) / 256 - 2).reshape(patches, -1)


def tile_values(at: int) -> Any:
    """Return a tile whose patches, taken token by token, are those of pixel_values."""
    patches = pixel_values(at, (TILE_SIDE * SHUFFLE) ** 2, frames=1)
    patches = patches.reshape(TILE_SIDE, TILE_SIDE, SHUFFLE, SHUFFLE, 3, PATCH, PATCH)
    side = TILE_SIDE * SHUFFLE * PATCH
    tile = patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, side, side)
    return torch.nn.functional.pad(tile, (0, TILE - side, 0, TILE - side), value=9)


def as_smolvlm(model: Any) -> Any:
    """Load an Idefics3 checkpoint with the code of the model_type smolvlm."""
    return load(SmolVLMForConditionalGeneration, model.name_or_path)


def score_pixel_values(model: Any) -> dict[str, Any]:
    """Score a random prompt with the images in GRIDS or TILE_GRIDS, without the image processor."""
    tiled = model.config.model_type == "idefics3"
    grids = TILE_GRIDS if tiled else GRIDS
    tokens = torch.randint(256, (LENGTH,))
    for at, (rows, columns) in grids.items():
        tokens[at : at + rows * columns] = IMAGE_TOKEN
    prompt = [*tokens.tolist(), *range(10, 30)]
    if tiled:
        tiles = torch.stack([tile_values(at) for at in grids])[None]
        found = scores(model, prompt, pixel_values=tiles)
        assert scores(as_smolvlm(model), prompt, pixel_values=tiles) == found, "SmolVLM differs from Idefics3"
    else:
        found = scores(
            model,
            prompt,
            pixel_values=torch.cat([pixel_values(at, 4 * r * c) for at, (r, c) in grids.items()]),
            image_grid_thw=torch.tensor([[1, 2 * r, 2 * c] for r, c in grids.values()]),
            mm_token_type_ids=torch.cat([tokens == IMAGE_TOKEN, torch.zeros(20)]).int()[None],
        )
    return {**found, "images": [{"at": at, "rows": r, "columns": c} for at, (r, c) in grids.items()]}


def image_part(width: int, height: int) -> dict[str, Any]:
    noise = torch.randint(256, (4, 5, 3), dtype=torch.uint8).numpy()
    file = io.BytesIO()
    Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def score_conversation(model: Any, folder: Path) -> dict[str, Any]:
    """Run the processor, the chat template and the model on image files, as a user of transformers would."""
    messages = [
        {"role": "user", "content": [image_part(50, 37), {"type": "text", "text": "What is this?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Squares."}]},
        {"role": "user", "content": [{"type": "text", "text": "And this?"}, image_part(9, 21)]},
    ]
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        json.loads(json.dumps(messages)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    top = model(**inputs, use_cache=False).logits[0, -1].log_softmax(-1).topk(5).values
    return {"messages": messages, "tokens": inputs["input_ids"][0].tolist(), "top": rounded(top)}


def main(out: Path, families: list[str]) -> None:
    torch.set_grad_enabled(False)
    for seed, family in enumerate(FAMILIES):
        if families and family not in families:
            continue
        torch.manual_seed(seed)
        folder = out / f"{family}-images"
        write_model(family, folder)
        write_processor(family, folder)
        model = load(AutoModelForImageTextToText, folder)
        reference = {**score_pixel_values(model), "conversation": score_conversation(model, folder)}
        write_json(out / f"{folder.name}.json", reference)
        if family == "qwen3_vl_moe":  # last, because transformers would not transpose the square tensor back
            transpose_experts(folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
