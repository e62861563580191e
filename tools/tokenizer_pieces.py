"""Builds small tokenizer.json files in SentencePiece's style, for tokenizer_reference.py."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import tokenizer_texts as texts
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

Json = dict[str, Any]

SPECIAL = ["<unk>", "<s>", "</s>"]
BYTES = [f"<0x{b:02X}>" for b in range(256)]

MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}
SPLIT_AFTER_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def metaspace(scheme: str, *, split: bool = False) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def decoder(*, strip: bool) -> Json:
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strip:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def train() -> Json:
    """Returns a model with 300 characters, so that most others need byte pieces. Some pieces span several words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=300, max_token_length=16, show_progress=False)
    tokenizer.train_from_iterator(texts.varied(0, 1000, ["<s>", "</s>"]), trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    pieces = dict.fromkeys([*SPECIAL, *BYTES, *trained["vocab"]])
    vocab = {piece: i for i, piece in enumerate(pieces)}
    model: Json = trained | {"vocab": vocab, "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return model


def file(model: Json, tokens: Sequence[Json], normalizer: Json | None, pre_tokenizer: Json | None, end: Json) -> Json:
    return {
        "added_tokens": list(tokens),
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": end,
        "model": model,
    }


def loses_characters(tokens: Sequence[str]) -> bool:
    """Reports whether a run of byte pieces mixes valid characters with stray bytes.

    The library replaces all of such a run with U+FFFD, whereas Lathe keeps the characters.
    """
    for is_byte, group in itertools.groupby(tokens, key=BYTES.__contains__):
        if is_byte:
            run = bytes(map(BYTES.index, group))
            if 0 < len(run.decode(errors="ignore").encode()) < len(run):
                return True
    return False
