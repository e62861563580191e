"""Prints, as JSON, tokenizer files and the tokenizers library's output for them.

internal/tokenizer's tests run this script and compare. SmolLM2's and GPT-2's files are the published
ones. The other families get a small vocabulary trained here under their published pipeline.
"""

import json
import random
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizer_pieces as pieces
import tokenizer_texts as texts
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers

Json = dict[str, Any]

EXIT_NO_DOWNLOAD = 3
PUBLISHED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN35 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    # The file has these line breaks as characters, not as escapes.
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|" + SPACES,
]


def cased_words(upper: str, lower: str) -> str:
    """Returns the part of o200k's pattern that matches words."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    return f"{lead}{upper}*{lower}+{CONTRACTIONS}?|{lead}{upper}+{lower}*{CONTRACTIONS}?"


O200K = cased_words(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
O200K += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES


def byte_level(*, prefix_space: bool = False, regex: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False, "use_regex": regex}


def split(pattern: str, *, kind: str = "Regex", behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def digits(*, individual: bool) -> Json:
    return {"type": "Digits", "individual_digits": individual}


def added(content: str, *flags: str) -> Json:
    names = ["special", "normalized", "single_word", "lstrip", "rstrip"]
    return {"id": 0, "content": content} | {name: name in flags for name in names}


def pipeline(*steps: Json, normalizer: str | None = None, tokens: Sequence[Json] = ()) -> Json:
    """Returns a file with a token for each byte and no merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    last = [] if steps and steps[-1]["type"] == "ByteLevel" else [byte_level()]
    return {
        "added_tokens": list(tokens),
        "normalizer": normalizer and {"type": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, *last]},
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []},
    }


def load(file: Json) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(file))
    return tokenizer


def train(file: Json) -> Json:
    """Trains 3,000 tokens for a file, and lists every pair of tokens that merges into another token.

    Files that were converted from tiktoken list their merges in the same way.
    """
    tokenizer = load(file | {"added_tokens": []})
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts.varied(0, 2000, ["<|tool_call|>"]), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocab = model["vocab"]
    cuts = [[token[:i], token[i:]] for token in sorted(vocab, key=vocab.get) for i in range(1, len(token))]
    model["merges"] = [[left, right] for left, right in cuts if left in vocab and right in vocab]
    # No merge reaches some of the tokens, so that ignore_merges makes a difference.
    model["merges"] = [m for m in model["merges"] if vocab[m[0] + m[1]] % 20 != 0]
    return file | {"model": model}


def with_template(file: Json, before: Sequence[str], after: Sequence[str] = ()) -> Json:
    """Adds a post-processor that puts special tokens before and after the text."""
    ids = load(file).get_vocab()
    single = [
        {"Sequence": {"id": "A", "type_id": 0}} if name is None else {"SpecialToken": {"id": name, "type_id": 0}}
        for name in [*before, None, *after]
    ]
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in [*before, *after]},
    }
    return file | {"post_processor": {"type": "Sequence", "processors": [byte_level(), template]}}


def family_file(name: str) -> Json:
    """Returns a family's tokenizer.json, which is downloaded if it is in PUBLISHED, and trained otherwise."""
    if name in PUBLISHED:
        try:
            path = hf_hub_download(PUBLISHED[name], "tokenizer.json")
        except Exception as error:  # The client has no one class for "could not download".
            print(error, file=sys.stderr)
            sys.exit(EXIT_NO_DOWNLOAD)
        published: Json = json.loads(Path(path).read_bytes())
        return published
    chat = [added(t) for t in ["<think>", "</think>", "<tool_call>", "</tool_call>"]]
    if name in ("qwen2", "qwen3.5"):
        tokens = [added(t, "special") for t in ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]] + chat
        file = train(pipeline(split(QWEN2 if name == "qwen2" else QWEN35), normalizer="NFC", tokens=tokens))
        if name == "qwen2":  # Its file is older than the format that stores merges as pairs.
            file["model"]["merges"] = [" ".join(m) for m in file["model"]["merges"]]
        return file | {"post_processor": byte_level()}
    if name == "glm":
        first = ["[gMASK]", "<sop>"]
        rest = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|observation|>"]
        tokens = [added(t, "special") for t in first + rest] + chat + [added("/nothink")]
    else:
        first = ["<|begin_of_text|>"]
        rest = [f"<|reserved_special_token_{i}|>" for i in range(12)]
        tokens = [added(t, "special") for t in [*first, "<|start_header_id|>", "<|eot_id|>", *rest]]
    file = train(pipeline(split(LLAMA3), tokens=tokens))
    file["model"]["ignore_merges"] = True
    return with_template(file, first)


def file_has_pieces(tokenizer: Tokenizer) -> bool:
    return not isinstance(tokenizer.decoder, decoders.ByteLevel)


def piece_word_lengths(tokenizer: Tokenizer, text: str) -> list[int]:
    words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] if tokenizer.pre_tokenizer else [text]
    return [len(word.encode()) for word in words if word]


def stages_before_merging(tokenizer: Tokenizer, text: str) -> Json:
    """Records the stages before merging, because a small vocabulary could hide their bugs."""
    normalized = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    if file_has_pieces(tokenizer):
        return {"text": text, "normalized": normalized, "lengths": piece_word_lengths(tokenizer, normalized)}
    words = tokenizer.pre_tokenizer.pre_tokenize_str(normalized) if normalized else []
    return {"text": text, "normalized": normalized, "lengths": [len(word) for word, _ in words]}


def record_suite(name: str, file: Json, count: int) -> Json:
    """Records every stage on varied texts, and the decoding of their ids and of random ones."""
    tokenizer = load(file)
    cases = texts.varied(1, count, [token["content"] for token in file["added_tokens"]] or ["<none>"])
    encodings: list[Json] = [
        {
            "text": text,
            "special": i % 2 == 0,
            "ids": tokenizer.encode(text, add_special_tokens=i % 2 == 0).ids,
        }
        for i, text in enumerate(cases)
    ]
    vocab = tokenizer.get_vocab()
    size = max(vocab.values()) + 1
    rng = random.Random(2)
    # Low ids are mostly single bytes, and high ones added tokens or beyond the vocabulary.
    pools = [range(256), range(256), range(size), range(size - 20, size + 5)]
    noise = [[rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 12))] for _ in range(count // 4)]
    if file_has_pieces(tokenizer):
        spellings = {i: token for token, i in vocab.items()}
        special = {token["content"] for token in file["added_tokens"] if token["special"]}

        def comparable(ids: list[int]) -> bool:
            tokens = [spellings[i] for i in ids if i in spellings]
            unskipped = [token for token in tokens if token not in special]
            return not pieces.loses_characters(tokens) and not pieces.loses_characters(unskipped)

        noise = list(filter(comparable, noise))
    return {
        "name": name,
        "file": file,
        "vocab": vocab,
        "words": [stages_before_merging(tokenizer, text) for text in cases],
        "encodings": encodings,
        "decodings": [
            {"ids": ids, "text": tokenizer.decode(ids, False), "skipped": tokenizer.decode(ids, True)}
            for ids in [*(e["ids"] for e in encodings), *noise]
        ],
    }


def option_suites() -> Iterator[Json]:
    """Covers the options that no family above uses."""
    tokens = [
        added("<l>", "lstrip", "special"),
        added("<r>", "rstrip"),
        added("<lr>", "lstrip", "rstrip", "normalized"),
        added("<l>>"),
        added("word", "single_word"),
        added("wordy", "single_word", "normalized"),
        added("ord"),
        added("e\u0301t", "normalized", "special"),
        added("ﬁn", "normalized"),
        added("café"),
        added("<｜end▁here｜>", "special"),
        added("\t\t"),
        added("q"),
        added("<r>", "rstrip"),
    ]
    model = train(pipeline(byte_level(regex=True)))["model"]
    model["vocab"]["<｜end▁here｜>"] = len(model["vocab"])
    cased = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}]+(?i:'s|'[dm])?|\d{1,3}|\s+(?!\S)"
    both = {"type": "Sequence", "normalizers": [{"type": "NFKD"}, {"type": "NFC"}]}
    files = {
        "prefix space": pipeline(byte_level(prefix_space=True, regex=True), normalizer="NFC"),
        "no split": pipeline(normalizer="NFKC"),
        "digit runs": pipeline(digits(individual=False), byte_level(prefix_space=True), normalizer="NFD"),
        "matches kept": pipeline(split(cased, behavior="Removed", invert=True), normalizer="NFKD"),
        "matches removed": pipeline(split(". ", kind="String", behavior="Removed")) | {"normalizer": both},
        "several splits": pipeline(split(r"\p{N}{1,3}"), split("[一-龥]+", invert=True), split(r"[\p{P}\p{S}]*")),
    }
    for name, file in files.items():
        file = with_template(file | {"model": model, "added_tokens": tokens}, ["<l>"], ["<r>", "q"])
        yield record_suite(name, file, 1500)


def piece_families(model: Json) -> dict[str, Json]:
    """Returns the published pipelines in SentencePiece's style. Llama 2's is also the first Mistral 7B's."""
    tokens = [added(t, "special") for t in pieces.SPECIAL]
    turns = [added("<start_of_turn>", "special"), added("\n\n"), added("▁▁"), added("<table>")]
    strip, keep = pieces.decoder(strip=True), pieces.decoder(strip=False)
    files = {
        "llama2": pieces.file(model, tokens, pieces.PREPEND, None, strip),
        "mistral": pieces.file(model, [*tokens, added("[INST]", "special")], None, pieces.metaspace("first"), strip),
        "gemma": pieces.file(model, tokens + turns, pieces.MARK_SPACES, pieces.SPLIT_AFTER_SPACES, keep),
    }
    return {name: with_template(file, ["<s>"]) for name, file in files.items()}


def piece_suites(count: int) -> Iterator[Json]:
    """Covers the families in SentencePiece's style with count texts each, and then the other options."""
    model = pieces.train()
    for name, file in piece_families(model).items():
        yield record_suite(name, file, count)

    tokens = [added("<s>", "special"), added("</s>", "special", "normalized"), added("<n>", "normalized")]
    tokens += [added("<l>", "lstrip"), added("<r>", "rstrip"), added("a b")]
    strip = pieces.decoder(strip=True)
    few_bytes = model | {"vocab": {token.replace("<0xE", "<0yE"): i for token, i in model["vocab"].items()}}
    no_bytes = model | {"byte_fallback": False}
    old = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    never = pieces.metaspace("never")
    files = {
        "normalized tokens": pieces.file(model, tokens, pieces.PREPEND, None, strip),
        "always": pieces.file(model, tokens, None, pieces.metaspace("always"), strip),
        "first, split": pieces.file(few_bytes, tokens, {"type": "NFKC"}, pieces.metaspace("first", split=True), strip),
        "never, not fused": pieces.file(few_bytes | {"fuse_unk": False}, tokens, None, never, never),
        "old Metaspace": pieces.file(no_bytes | {"ignore_merges": True}, tokens, None, old, old),
        "no unknown": pieces.file(no_bytes | {"unk_token": None}, tokens, None, pieces.SPLIT_AFTER_SPACES, strip),
    }
    for name, file in files.items():
        yield record_suite(name, file, count // 5)


def piece_megabyte_suites() -> Iterator[Json]:
    file = piece_families(pieces.train())["llama2"]
    cases = [texts.megabyte(kind) for kind in ["word", "letter", "spaces", "marks"]]
    encodings = [{"text": text, "special": True, "ids": load(file).encode(text).ids} for text in cases]
    yield {"name": "llama2", "file": file, "encodings": encodings}


def pattern_suites(count: int) -> Iterator[Json]:
    """Checks only the words of families whose other stages are like those above. GLM-4.5 has Llama 3's pattern."""
    files = {
        "deepseek v3": pipeline(*map(split, DEEPSEEK)) | {"normalizer": {"type": "Sequence", "normalizers": []}},
        "gpt-oss": pipeline(split(O200K)),
        "minimax m2": pipeline(split(O200K, behavior="Removed", invert=True), normalizer="NFC"),
    }
    cases = texts.varied(1, count, ["<｜User｜>", "a/\n/b", "HTTPServer'S"])
    for name, file in files.items():
        tokenizer = load(file)
        yield {"name": name, "file": file, "words": [stages_before_merging(tokenizer, text) for text in cases]}


def unicode_suites() -> Iterator[Json]:
    """Checks the category and the normal forms of every character."""
    everything = texts.code_points()
    classes = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp"
    # Five splits tell all the categories apart: each joins those whose number has one bit set.
    steps = {"digits": digits(individual=True), "spaces": split(r"\s+")}
    for bit in range(5):
        members = "".join(rf"\p{{{c}}}" for i, c in enumerate(classes.split(), 1) if i >> bit & 1)
        steps[f"categories {bit}"] = split(f"[{members}]+")
    for name, step in steps.items():
        file = pipeline(step)
        yield {"name": name, "file": file, "words": [stages_before_merging(load(file), everything)]}

    # Each character by itself, decomposed, and between marks that it may reorder or compose with.
    probes = [
        f"{c} {unicodedata.normalize('NFD', c)} \u0345{c}\u0334\u0301"
        if unicodedata.decomposition(c) or unicodedata.category(c)[0] == "M" or "가" <= c <= "힣"
        else f"{c}\u0301"
        for c in everything
        if c < "\U00020000" or unicodedata.decomposition(c)
    ]
    lines = [" ".join(probes[i : i + 16]) for i in range(0, len(probes), 16)]
    for form in ["NFC", "NFD", "NFKC", "NFKD"]:
        file = pipeline(normalizer=form)
        tokenizer = load(file)
        yield {"name": form, "file": file, "words": [stages_before_merging(tokenizer, line) for line in lines]}


def megabyte_suites() -> Iterator[Json]:
    """Encodes each awkward megabyte only with the family that finds it hardest, as each takes a second."""
    kinds = {
        "qwen3.5": ["marks", "blank lines"],
        "llama3": ["spaces", "newlines"],
        "gpt2": ["word", "letter", "digits"],
    }
    for name in kinds:
        file = family_file(name)
        tokenizer = load(file)
        cases = [texts.megabyte(kind) for kind in kinds[name]]
        encodings = [{"text": text, "special": True, "ids": tokenizer.encode(text).ids} for text in cases]
        yield {"name": name, "file": file, "encodings": encodings}


def main() -> None:
    groups = {"options": option_suites, "unicode": unicode_suites, "megabytes": megabyte_suites}
    groups["piece-megabytes"] = piece_megabyte_suites
    counted = {"pieces": piece_suites, "patterns": pattern_suites}
    families = ["qwen2", "qwen3.5", "glm", "llama3", *PUBLISHED]
    match sys.argv[1:]:
        case [name] if name in groups:
            suites = list(groups[name]())
        case [name, count] if name in counted:
            suites = list(counted[name](int(count)))
        case [name] if name in families:
            suites = [record_suite(name, family_file(name), 10_000)]
        case ["file", name] if name in families:
            suites = [{"name": name, "file": family_file(name)}]
        case _:
            forms = [*groups, *(f"{name} COUNT" for name in counted)]
            sys.exit(f"usage: {sys.argv[0]} {' | '.join(forms)} | [file] {{{','.join(families)}}}")
    sys.stdout.buffer.write(json.dumps(suites, ensure_ascii=False).encode())


if __name__ == "__main__":
    main()
