"""Train a tiny DFlash2 drafter for the model of train_head.py, on the characters of the licence.

With random weights almost no draft is accepted, so tests of draft acceptance need a trained drafter. The
result is committed:

    python tools/train_block_drafter.py internal/model/testdata
"""

import sys
from pathlib import Path

import torch
from block_reference import BlockDrafter, Design, layer_outputs
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

DESIGN = Design("dflash2", "trained", [0, 1], [32, 32], 8, candidates=16)
STEPS = 1200
BATCH, LENGTH, ANCHORS = 8, 96, 12
TEXTS, PROMPT = 256, 32


def main(testdata: Path) -> None:
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(testdata / DESIGN.target, dtype=torch.float32)
    target.requires_grad_(False)
    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    characters = torch.tensor(list(" ".join(licence.split()).encode()))
    prompts = characters[torch.randint(len(characters) - PROMPT, (TEXTS, 1)) + torch.arange(PROMPT)]
    # A draft is judged by the target model, so the drafter learns from that model's own replies.
    texts = target.generate(prompts, max_new_tokens=LENGTH - PROMPT, do_sample=False)
    target_hidden = layer_outputs(target, texts, DESIGN.target_layers)

    drafter = BlockDrafter(DESIGN, target)
    weights = [weight.requires_grad_() for weight in drafter.weights.values()]
    optimizer = torch.optim.AdamW(weights)
    for step in range(STEPS):
        batch = torch.randint(TEXTS, (BATCH,))
        anchors = PROMPT + torch.randperm(LENGTH - PROMPT - DESIGN.block)[:ANCHORS]
        blocks = texts[batch][:, anchors[:, None] + torch.arange(DESIGN.block)]
        hidden = drafter.forward(target_hidden[batch], texts[batch], anchors)
        logits = drafter.logits(hidden)
        selected = logits + drafter.transition(hidden, blocks[..., :-1])
        losses = [cross_entropy(each.flatten(0, 2), blocks[..., 1:].flatten()) for each in [logits, selected]]
        progress = step / STEPS
        optimizer.param_groups[0]["lr"] = 1e-2 * min(20 * progress, 1 - progress)  # linear warm-up and decay
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()

    print("losses without and with the selector:", [round(loss.item(), 3) for loss in losses])
    drafter.save(testdata / "block" / "trained")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
