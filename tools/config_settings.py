"""List the settings of config.json that transformers and vLLM know, for each architecture that Lathe serves.

A test checks that Lathe implements, refuses or knowingly ignores each setting. Run this script after a new release
of either package. It only reads their source, so it takes their folders, and they need not be installed:

    python tools/config_settings.py TRANSFORMERS VLLM > internal/model/testdata/settings.json
"""

import ast
import json
import sys
from collections.abc import Iterator
from pathlib import Path

QWEN_HYBRID = [
    "model_executor/models/qwen3_next.py",
    "model_executor/models/qwen3_vl.py",
    "model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py",
]
MISTRAL = ["model_executor/models/llama.py", "model_executor/models/mistral.py"]
IDEFICS3 = [f"model_executor/models/{name}.py" for name in ["idefics3", "idefics2_vision_model", "llama"]]
DEEPSEEK_V3 = ["model_executor/models/deepseek_v2.py"]
DEEPSEEK_V32 = [*DEEPSEEK_V3, "models/deepseek_v32/attention.py", "models/deepseek_v32/nvidia/model.py"]
# transformers runs these text models with another architecture's code.
TRANSFORMERS_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"}
# vLLM runs Qwen2 and SmolLM3 with transformers' own code.
VLLM_FILES = {
    "llama": ["model_executor/models/llama.py"],
    "qwen2": [],
    "qwen3": ["model_executor/models/qwen3.py"],
    "qwen3_moe": ["model_executor/models/qwen3_moe.py"],
    "qwen3_vl": [f"model_executor/models/{name}.py" for name in ["qwen3", "qwen3_vl"]],
    "qwen3_vl_moe": [f"model_executor/models/{name}.py" for name in ["qwen3_moe", "qwen3_vl", "qwen3_vl_moe"]],
    "qwen3_next": [file for file in QWEN_HYBRID if "qwen3_vl" not in file],
    "glm4_moe": ["model_executor/models/glm4_moe.py"],
    "gpt_oss": ["model_executor/models/gpt_oss.py"],
    "minimax_m2": ["model_executor/models/minimax_m2.py"],
    "qwen3_5": [*QWEN_HYBRID, "models/qwen3_5/nvidia/model.py"],
    "qwen3_5_moe": [*QWEN_HYBRID, "models/qwen3_5/nvidia/model.py"],
    "qwen4_exp": [
        *QWEN_HYBRID,
        *(f"models/qwen4_exp/nvidia/{name}.py" for name in ["model", "qsa", "ple_layer", "ngram_embedding"]),
    ],
    "glm_moe_dsa": DEEPSEEK_V32,
    "glm4_moe_lite": [*DEEPSEEK_V3, "model_executor/models/glm4_moe_lite.py"],
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V32,
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": DEEPSEEK_V3,
    "glm5_next": [f"models/glm5next/common/{name}.py" for name in ["model", "attention", "kda", "multimodal"]],
    "gemma4": ["model_executor/models/gemma4.py"],
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "smollm3": [],
    "granitemoe": ["model_executor/models/granitemoe.py"],
    "mistral": MISTRAL,
    "ministral": MISTRAL,
}
# Only the text model of these is served.
UNIMPLEMENTED_TOWERS = {"gemma4"}
TEXT_CONFIGS = {"config", "hf_config", "text_config", "hf_text_config"}
# These are attributes of the config objects, or of other objects that are also called config.
NOT_SETTINGS = {"_attn_implementation", "buffer_keys", "get_text_config", "text_config", "vision_config"}

# A setting is its section, text or vision, and its name.
Setting = tuple[str, str]


def nodes_by_section(path: Path) -> Iterator[tuple[str, ast.AST]]:
    """Yield the nodes of a file, each with the section that its class belongs to."""
    for definition in ast.parse(path.read_text()).body:
        name = getattr(definition, "name", "")
        if "Audio" in name:
            continue
        section = "vision" if "Vision" in name else "text"
        for node in ast.walk(definition):
            yield section, node


def last_name(node: ast.AST) -> str:
    """Return c for the expression a.b.c."""
    return str(getattr(node, "attr", getattr(node, "id", "")))


def declared_settings(path: Path) -> Iterator[Setting]:
    """Yield the fields of config classes, their other names, and the keywords that the classes look for."""
    for section, node in nodes_by_section(path):
        match node:
            case ast.AnnAssign(target=ast.Name(id=name)):
                yield section, name
            case ast.Assign(targets=[ast.Name(id="attribute_map")], value=names):
                for pair in ast.literal_eval(names).items():
                    yield from ((section, name) for name in pair)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="kwargs")), args=[ast.Constant(str(name)), *_]):
                yield section, name


def settings_read(path: Path) -> Iterator[Setting]:
    """Yield the attributes that a model's code takes from a config."""
    for section, node in nodes_by_section(path):
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        if last_name(owner) == "vision_config":
            yield "vision", name
        elif last_name(owner) in TEXT_CONFIGS:
            yield (section if last_name(owner) == "config" else "text"), name


def main(transformers: Path, vllm: Path) -> None:
    listed = {}
    for model_type, files in VLLM_FILES.items():
        name = TRANSFORMERS_TYPES.get(model_type, model_type)
        folder = transformers / "models" / name
        settings = set(declared_settings(folder / f"configuration_{name}.py"))
        for path in [folder / f"modeling_{name}.py", *(vllm / file for file in files)]:
            settings.update(settings_read(path))
        if model_type in UNIMPLEMENTED_TOWERS:
            settings = {setting for setting in settings if setting[0] == "text"}
        listed[model_type] = {
            section: " ".join(sorted({name for s, name in settings if s == section} - NOT_SETTINGS))
            for section in ["text", "vision"]
        }
    print(json.dumps(listed, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
