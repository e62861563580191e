"""Train a tiny EAGLE-3 drafter for a minute, for the model that train_head.py writes.

The result is committed:

    python tools/train_eagle.py internal/model/testdata/trained internal/model/testdata/eagle3/trained
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from eagle_reference import LAYERS, Design, Eagle
from model_reference import load
from transformers import AutoModelForCausalLM

SECONDS = 60  # of CPU time
BATCH = 8
LENGTH = 128
DEPTH = 3  # drafts in a row that the drafter is trained for
DRAFT_VOCAB = 64
DESIGN = Design(
    "trained",
    LAYERS
    | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "hidden_size": 64,
        "intermediate_size": 128,
        "head_dim": 16,
        "draft_vocab_size": DRAFT_VOCAB,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    },
    after=[0, 1, 2],
    own_tensors=["lm_head"],
    first_layer="midlayer",
)


def losses_by_depth(eagle: Eagle, tokens: Any) -> list[Any]:
    """Return the cross-entropy of each depth's drafts against the target model's distribution."""
    with torch.no_grad():
        states = eagle.target_states(tokens[:, :LENGTH])
        wanted = eagle.target(input_ids=tokens, use_cache=False).logits[..., eagle.token_ids].softmax(-1)
    hidden = eagle.first_hidden(states)
    losses = []
    for depth in range(1, DEPTH + 1):
        logits, hidden = eagle.forward(hidden, tokens[:, depth : depth + LENGTH])
        losses.append(-(wanted[:, depth : depth + LENGTH] * logits.log_softmax(-1)).sum(-1).mean())
    return losses


def main(target: Path, folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    text = torch.tensor(list(" ".join(licence.split()).encode()))
    eagle = Eagle(DESIGN, load(AutoModelForCausalLM, target).requires_grad_(False))
    eagle.token_ids = text.bincount(minlength=eagle.vocab).topk(DRAFT_VOCAB).indices.sort().values
    optimizer = torch.optim.AdamW(eagle.modules.parameters())
    began = time.process_time()

    while (progress := (time.process_time() - began) / SECONDS) < 1:
        starts = torch.randint(len(text) - LENGTH - DEPTH, (BATCH, 1))
        losses = losses_by_depth(eagle, text[starts + torch.arange(LENGTH + DEPTH)])
        optimizer.param_groups[0]["lr"] = 1e-2 * min(20 * progress, 1 - progress)  # linear warm-up and decay
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(eagle.modules.parameters(), 1)
        optimizer.step()

    print("losses by depth:", [round(loss.item(), 3) for loss in losses])
    eagle.save(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
