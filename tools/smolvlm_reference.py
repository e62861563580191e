"""Record how the released SmolVLM describes a screenshot and some photographs, in transformers with FP32 arithmetic.

    python tools/smolvlm_reference.py cmd/lathe/testdata/smolvlm '$GOROOT/src/image/testdata/video-001.png'

It needs torch, torchvision 0.27 or later, pillow and transformers. It draws the screenshot itself. The photographs are
not copied: their paths are recorded as given, and variables in them are expanded here and by the test.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from model_reference import rounded, write_json
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."
MAX_TOKENS = 60


def screenshot() -> Any:
    """Draw a dialog box on a desktop."""
    image = Image.new("RGB", (1280, 720), "#2f5d8a")
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(32)
    pen.rectangle((240, 150, 1040, 560), "white", "black")
    pen.rectangle((240, 150, 1040, 215), "#d9d9d9", "black")
    pen.text((265, 163), "Backup failed", "black", font)
    pen.text((280, 270), "The disk is full.\nFree 12 GB of space and try again.", "black", font, spacing=18)
    for left, label, colour in [(620, "Cancel", "#777777"), (830, "Retry", "#1a73e8")]:
        pen.rounded_rectangle((left, 460, left + 180, 525), 10, colour)
        pen.text((left + 90, 492), label, "white", font, anchor="mm")
    return image


def describe(model: Any, processor: Any, path: Path) -> dict[str, Any]:
    content = [{"type": "image", "image": Image.open(path)}, {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    out = model.generate(
        **inputs, do_sample=False, max_new_tokens=MAX_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    reply = out.sequences[0, len(prompt) :]
    return {
        "prompt": prompt,
        "reply": reply.tolist(),
        "text": processor.decode(reply, skip_special_tokens=True),
        "logprobs": rounded(torch.cat(out.logits).log_softmax(-1).max(-1).values),
    }


def main(folder: Path, photographs: list[str]) -> None:
    torch.set_grad_enabled(False)
    folder.mkdir(parents=True, exist_ok=True)
    screenshot().save(folder / "screenshot.png", optimize=True)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)
    images = [
        {"path": path, **describe(model, processor, folder / os.path.expandvars(path))}
        for path in ["screenshot.png", *photographs]
    ]
    settings = {"model": MODEL, "question": QUESTION, "max_tokens": MAX_TOKENS}
    write_json(folder / "reference.json", {"transformers": transformers.__version__, **settings, "images": images})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
