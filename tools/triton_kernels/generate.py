"""Compile the Triton kernels to the PTX that Lathe embeds. No GPU is needed.

    .tools/triton/bin/python -m tools.triton_kernels.generate FOLDER

A test of internal/backend/cuda/kernel runs this, after it has written host.py from the Go types:

    go test ./internal/backend/cuda/kernel -run TritonKernelsAreCurrent -update
"""

import gzip
import hashlib
import json
import re
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from .variants import VARIANTS, Variant

TARGET = GPUTarget("cuda", 100, 32)
# CUDA 12.8 was the first with a driver for these cards.
PTX_VERSION = 87


def source_hash() -> str:
    """Hashes all that decides the output, as the Go test does."""
    folder = Path(__file__).parent
    files = sorted({*folder.glob("*.py"), folder / "requirements.txt"} - {folder / "interpret.py"})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def without_comments(ptx: str) -> str:
    lines = (" ".join(re.sub(r"//.*", "", line).split()) for line in ptx.splitlines())
    return "".join(line + "\n" for line in lines if line)


def build(variant: Variant, folder: Path) -> dict[str, object]:
    """Writes a variant's PTX, and returns its entry in the manifest."""
    parameters = variant.parameters
    signature = {p.name: p.type for p in parameters} | dict.fromkeys(variant.constants, "constexpr")
    hints = {(i,): [["tt.divisibility", p.multiple]] for i, p in enumerate(parameters) if p.multiple > 1}
    source = triton.compiler.ASTSource(variant.kernel, signature, variant.constants, hints)
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "ptx_version": PTX_VERSION,
        "enable_fp_fusion": False,
        "ptx_options": "-warn-spills -Werror",
    }
    compiled = triton.compile(source, TARGET, options)
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        sys.exit(f"{variant.name} ({variant.macros}) needs scratch memory, but Lathe passes null pointers for it")

    ptx = without_comments(compiled.asm["ptx"]).encode()
    file = "-".join([variant.name, *map(str, variant.constants.values())]) + ".ptx.gz"
    (folder / file).write_bytes(gzip.compress(ptx, mtime=0))
    return {
        "name": variant.name,
        "macros": variant.macros,
        "file": file,
        "sha256": hashlib.sha256(ptx).hexdigest(),
        "threads": TARGET.warp_size * metadata.num_warps,
        "shared": metadata.shared,
        "parameters": " ".join(f"{p.name}:{p.type}" for p in parameters),
    }


def main() -> None:
    (folder,) = map(Path, sys.argv[1:])
    if f"triton=={triton.__version__}\n" not in Path(__file__).with_name("requirements.txt").read_text():
        sys.exit(f"Triton {triton.__version__} is not the pinned version; run scripts/test to install that")
    triton.knobs.compilation.disable_line_info = True  # it would name this machine's folders
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.ptx.gz"):
        stale.unlink()
    with tempfile.TemporaryDirectory() as cache:
        triton.knobs.cache.dir = cache
        kernels = [build(variant, folder) for variant in VARIANTS]
    manifest = {"triton": triton.__version__, "source": source_hash(), "kernels": kernels}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
