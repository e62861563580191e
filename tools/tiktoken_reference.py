"""Prints, as JSON, a small tiktoken.model under Kimi K2's pattern, and the tiktoken library's output for it."""

import base64
import json
import random
import sys

import tiktoken
import tokenizer_reference as reference
import tokenizer_texts as texts

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = r"[\p{Han}]+|" + reference.cased_words(UPPER, LOWER) + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
PATTERN += reference.SPACES


def train_ranks() -> dict[bytes, int]:
    """Trains without the pattern, so that tokens cross its cuts and a wrong cut changes the ids."""
    vocab = reference.train(reference.pipeline())["model"]["vocab"]
    visible = [b for b in range(256) if b > 0x20 and not 0x7F <= b <= 0xA0 and b != 0xAD]
    hidden = [b for b in range(256) if b not in visible]
    byte_of = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    # Gaps leave tokens that no merge reaches, which tiktoken still gives for a whole word.
    kept = [token for token in sorted(vocab, key=vocab.get) if len(token) == 1 or vocab[token] % 20 != 0]
    return {bytes(byte_of[c] for c in token): rank for rank, token in enumerate(kept)}


def main() -> None:
    ranks = train_ranks()
    base = len(ranks)
    names = {base: "[BOS]", base + 2: "<|im_end|>", base + 11: "<|tool_call_begin|>", base + 255: "[PAD]"}
    ordinary = base + 11
    special = {names.get(i, f"<|reserved_token_{i}|>"): i for i in range(base, base + 256)}
    encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)

    cases = texts.varied(1, 10_000, [*names.values(), f"<|reserved_token_{base + 1}|>"])
    encoded = [encoding.encode(text, allowed_special="all") for text in cases]
    rng = random.Random(2)
    noise = [[rng.randrange(rng.choice([256, base + 256])) for _ in range(8)] for _ in range(1000)]
    # tiktoken does not show its words, but the regex engine of tokenizers reads the same pattern.
    splitter = reference.load(reference.pipeline(reference.split(PATTERN)))
    recent_han = "a\U0002ebf0一"  # The middle character is newer than Go's tables.
    suite = {
        "name": "kimi",
        "tiktoken": "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()),
        "config": {
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "added_tokens_decoder": {i: {"content": name, "special": i != ordinary} for i, name in names.items()},
        },
        "vocab": special,
        "words": [reference.stages_before_merging(splitter, text) for text in [texts.code_points(), recent_han]],
        "encodings": [{"text": text, "special": True, "ids": ids} for text, ids in zip(cases, encoded, strict=True)],
        "decodings": [
            {
                "ids": ids,
                "text": encoding.decode(ids),
                "skipped": encoding.decode([i for i in ids if i < base or i == ordinary]),
            }
            for ids in [*encoded, *noise]
        ],
    }
    sys.stdout.buffer.write(json.dumps([suite], ensure_ascii=False).encode())


if __name__ == "__main__":
    main()
