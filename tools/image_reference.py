"""Draws small images and records the output of transformers' image processors for each.

    python tools/image_reference.py internal/vision/preprocess/testdata

It needs torch, torchvision, pillow and transformers. The tests of internal/vision/preprocess read the
results. For most files the result is a hash of pixel_values. JPEG decoders round differently, so for a JPEG
the result is a PNG of the resized pixels, which the tests compare within a tolerance.
"""

import hashlib
import io
import json
import random
import struct
import sys
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import Glm5NextImageProcessor, Idefics3ImageProcessor, Qwen2VLImageProcessor, SmolVLMImageProcessor
from transformers.image_processing_backends import TorchvisionBackend

Json = dict[str, Any]

WIDTH, HEIGHT = 75, 53  # odd, so that the last chroma samples and blocks are partial
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, **HALVES}
CONFIGS: dict[str, Json] = {
    "qwen": {**QWEN, "size": {"shortest_edge": 1024, "longest_edge": 16384}},
    "qwen-up": {**QWEN, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "qwen-down": {**QWEN, "size": {"shortest_edge": 65536, "longest_edge": 16777216}, "max_pixels": 2048},
    "qwen-fixed": {**QWEN, "min_pixels": 20000, "max_pixels": 20000},
    "qwen-defaults": {},
    "qwen-unnormalized": {"do_normalize": False, "patch_size": 5, "temporal_patch_size": 3, "merge_size": 3},
    "qwen-unscaled": {"do_rescale": False, "image_mean": 100.0, "image_std": 50.0},
    "glm": {"min_image_tokens": 1},
    "glm-up": {},
    "glm-down": {"min_image_tokens": 1, "max_image_tokens": 2},
    "glm-fixed": {"min_image_tokens": 30, "max_image_tokens": 30},
    "glm-expanded": {"patch_expand_factor": 2, "min_image_tokens": 2, "max_image_tokens": 9},
}
TILE = {"max_image_size": {"longest_edge": 24}}
TILED_CONFIGS: dict[str, Json] = {
    "whole-tiles": {**TILE, "size": {"longest_edge": 96}},
    "stretched": {**TILE, "size": {"longest_edge": 61}, "image_mean": [0.2, 0.4, 0.6]},
    "one-tile": {**TILE, "size": {"longest_edge": 17}},
    "unsplit": {**TILE, "size": {"longest_edge": 96}, "do_image_splitting": False},
    "defaults": {},
    "capped": {"size": {"longest_edge": 5000}, "max_image_size": {"longest_edge": 512}},
}


def draw(width: int = WIDTH, height: int = HEIGHT) -> Any:
    """Returns gradients, hard edges and coloured text, with no symmetry."""
    ramp = Image.linear_gradient("L")
    planes = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    image = Image.merge("RGB", planes).resize((width, height))
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, width // 2, height // 3), fill="white")
    pen.ellipse((width // 2, height // 2, width, height), fill="blue", outline="yellow")
    pen.line((0, height, width, 0), fill="black")
    pen.text((2, 2), "Lathe", fill="red")
    return image


def translucent(image: Any) -> Any:
    image = image.copy()
    image.putalpha(Image.radial_gradient("L").point(lambda v: 330 - 2 * v).resize(image.size))
    return image


def encode(image: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png_16_bit(image: Any) -> bytes:
    """Returns a 16-bit PNG. Pillow can write that depth only for grey images."""
    data = bytes(byte for high in image.tobytes() for byte in (high, 255 - high))
    stride = len(data) // image.height
    rows = b"".join(b"\0" + data[at : at + stride] for at in range(0, len(data), stride))
    colour = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}[image.mode]
    header = struct.pack(">IIBBBBB", *image.size, 16, colour, 0, 0, 0)
    chunks = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def inset_gif(gif: bytes) -> bytes:
    """Moves a GIF's frame into the middle of a larger screen."""
    data = bytearray(gif)
    struct.pack_into("<HH", data, 6, WIDTH + 20, HEIGHT + 10)
    struct.pack_into("<HH", data, data.index(b"," + struct.pack("<4H", 0, 0, WIDTH, HEIGHT)) + 1, 7, 4)
    return bytes(data)


def relabel_subsampling(jpeg: bytes, luma: int, size: tuple[int, int]) -> bytes:
    """Relabels a JPEG with a subsampling that Pillow cannot write. This rearranges its blocks."""
    data = bytearray(jpeg)
    frame = data.index(b"\xff\xc0\x00\x11")
    struct.pack_into(">HH", data, frame + 5, size[1], size[0])
    data[frame + 11] = luma
    return bytes(data)


def exif(orientation: int, endian: str = ">") -> bytes:
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "A camera"  # Make
    tags[0x0112] = orientation
    return bytes(tags.tobytes())


def image_files() -> dict[str, bytes]:
    """Returns the contents of each test image, by its file name."""
    rgb = draw()
    small = draw(27, 19)
    rgba = translucent(rgb)
    grey = rgb.convert("L")
    palette = rgb.quantize(32)
    cmyk = Image.merge("CMYK", [*ImageOps.invert(rgb).split(), grey.point(lambda v: v // 3)])
    animation = {"save_all": True, "append_images": [ImageOps.flip(small)]}
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><a tiff:Orientation="6"/></x:xmpmeta>'
    plain = encode(small, "PNG")
    files = {
        "rgb.png": encode(rgb, "PNG"),
        "large.png": encode(draw(500, 333).quantize(16), "PNG"),
        "thin.png": encode(draw(3, 410), "PNG"),
        "dot.png": encode(draw(1, 1), "PNG"),
        "rgba.png": encode(rgba, "PNG"),
        "keyed.png": encode(small, "PNG", transparency=small.getpixel((20, 15))),
        "grey.png": encode(grey, "PNG"),
        "grey-alpha.png": encode(translucent(grey), "PNG"),
        "bilevel.png": encode(rgb.convert("1"), "PNG"),
        "palette.png": encode(palette, "PNG"),
        "palette-alpha.png": encode(palette, "PNG", transparency=bytes(range(0, 256, 8))),
        "deep-grey.png": png_16_bit(small.convert("L")),
        "deep-grey-alpha.png": png_16_bit(translucent(small.convert("L"))),
        "deep-rgb.png": png_16_bit(small),
        "deep-rgba.png": png_16_bit(translucent(small)),
        "animated.png": encode(small, "PNG", **animation),
        "late-exif.png": plain[:-12] + png_chunk(b"eXIf", exif(8)[6:]) + plain[-12:],
        "xmp.png": plain[:33] + png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp) + plain[33:],
        "420.jpg": encode(rgb, "JPEG", subsampling=2),
        "422.jpg": encode(rgb, "JPEG", subsampling=1),
        "444.jpg": encode(rgb, "JPEG", subsampling=0, quality=95),
        "440.jpg": relabel_subsampling(encode(draw(48, 32), "JPEG", subsampling=1), 0x12, (31, 47)),
        "411.jpg": relabel_subsampling(encode(draw(48, 32), "JPEG", subsampling=2), 0x41, (63, 23)),
        "narrow.jpg": encode(draw(4, 30), "JPEG"),
        "progressive.jpg": encode(rgb, "JPEG", progressive=True),
        "restarts.jpg": encode(small, "JPEG", restart_marker_blocks=1),
        "grey.jpg": encode(grey, "JPEG"),
        "rgb.jpg": encode(small, "JPEG", keep_rgb=True),
        "cmyk.jpg": encode(cmyk, "JPEG"),
        "xmp.jpg": encode(small, "JPEG", xmp=xmp),
        "exif-over-xmp.jpg": encode(small, "JPEG", xmp=xmp, exif=exif(1)),
        "lossy.webp": encode(rgb, "WEBP"),
        "lossy-even.webp": encode(draw(48, 32), "WEBP"),
        "lossy-alpha.webp": encode(rgba, "WEBP"),
        "lossless.webp": encode(rgb, "WEBP", lossless=True),
        "lossless-alpha.webp": encode(rgba, "WEBP", lossless=True),
        "still.gif": encode(palette, "GIF"),
        "transparent.gif": encode(palette, "GIF", transparency=3),
        "animated.gif": encode(small, "GIF", **animation),
        "inset.gif": inset_gif(encode(palette, "GIF")),
        "inset-transparent.gif": inset_gif(encode(palette, "GIF", transparency=3)),
    }
    for n in range(1, 9):
        files[f"orientation-{n}.jpg"] = encode(small, "JPEG", exif=exif(n, "<>"[n % 2]))
        files[f"orientation-{n}.png"] = encode(small.quantize(16), "PNG", exif=exif(n))
        files[f"orientation-{n}.webp"] = encode(small, "WEBP", exif=exif(n))
    return files


def load(file: bytes) -> Any:
    """Like load_image, but keeps the alpha channel, so that the processor composites it onto white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # Pillow would clip it to white
        image = Image.frombytes("L", image.size, image.tobytes()[1::2])
    return image


def processor(name: str, **changes: Any) -> Any:
    kind = Qwen2VLImageProcessor if name.startswith("qwen") else Glm5NextImageProcessor
    return kind(**json.loads(json.dumps(CONFIGS[name])), **changes)  # a copy, because it modifies size


def resized_pixels(name: str, image: Any) -> Any:
    """Returns the image after the processor has resized it, and before normalization."""
    p = processor(name, do_rescale=False, do_normalize=False)
    out = p(image, return_tensors="pt")
    merge, side = p.merge_size, p.patch_size
    _, rows, columns = out["image_grid_thw"][0].tolist()
    patches = out["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, 3, -1, side, side)
    whole = patches[:, :, :, :, :, 0].permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * side, columns * side, 3)
    return Image.fromarray(whole.to(torch.uint8).numpy())


def record_case(folder: Path, file: str, name: str) -> Json:
    """Runs one file through the processor that has the config `name`, and records the output."""
    image = load((folder / file).read_bytes())
    p = processor(name)
    out = p(image, return_tensors="pt")
    grid = [n // p.merge_size for n in out["image_grid_thw"][0, 1:].tolist()]
    result = {"file": file, "config": name, "grid": grid}
    if not file.endswith(".jpg"):
        return {**result, "sha256": hashlib.sha256(out["pixel_values"].numpy().tobytes()).hexdigest()}
    resized_pixels(name, image).save(folder / f"{file}.{name}.png", optimize=True)
    return result


def patch_counts(name: str) -> list[list[int]]:
    """Returns widths and heights, each with its number of patches."""
    rng = random.Random(name)
    p = processor(name)
    shapes = [(1920, 1080), (4032, 3024), (4096, 4096), (8000, 6000), (1, 200), (48, 80), (42, 70), (64, 64)]
    while len(shapes) < 60:
        width, height = (int(2 ** rng.uniform(0, 13)) for _ in range(2))
        if max(width, height) <= 200 * min(width, height):
            shapes.append((width, height))
    return [[width, height, p.get_number_of_image_patches(height, width)] for width, height in shapes]


def record_tiles(folder: Path, file: str, name: str) -> Json:
    """Runs one file through Idefics3's processor, and checks that SmolVLM's gives the same."""
    image = load((folder / file).read_bytes())
    out, same = (
        kind(**TILED_CONFIGS[name])(image, return_tensors="pt", return_row_col_info=True)
        for kind in [Idefics3ImageProcessor, SmolVLMImageProcessor]
    )
    assert torch.equal(out["pixel_values"], same["pixel_values"])
    grid = [int(out["rows"][0][0]), int(out["cols"][0][0])]
    digest = hashlib.sha256(out["pixel_values"].numpy().tobytes()).hexdigest()
    return {"file": file, "config": name, "grid": grid, "sha256": digest}


def tile_counts(name: str) -> list[list[int]]:
    """Returns widths and heights, each with its number of tiles before the global image.

    get_number_of_image_patches disagrees with the processor itself on some shapes, so this runs the processor's own
    steps, on tensors that have only a shape.
    """
    p = Idefics3ImageProcessor(**TILED_CONFIGS[name])
    side = p.max_image_size["longest_edge"]
    counts = []
    with mock.patch.object(TorchvisionBackend, "resize", lambda _, __, size, **___: blank(size.width, size.height)):
        for width, height, _ in patch_counts("qwen"):
            canvas = p.resize_for_vision_encoder(p.resize(blank(width, height), p.size), side)
            tiles = canvas.numel() // side**2
            counts.append([width, height, tiles if tiles > 1 else 0])
    return counts


def blank(width: int, height: int) -> Any:
    return torch.empty(height, width, device="meta")


def write_tiles(folder: Path) -> None:
    files = ["rgb.png", "large.png", "thin.png", "dot.png", "grey-alpha.png", "orientation-6.png"]
    cases = [record_tiles(folder, file, name) for file in files for name in list(TILED_CONFIGS)[:4]]
    cases.append(record_tiles(folder, "rgb.png", "defaults"))
    counts = {name: tile_counts(name) for name in ["stretched", "defaults", "capped"]}
    write_reference(folder / "tiles.json", {"configs": TILED_CONFIGS, "cases": cases, "sizes": counts})


def write_reference(path: Path, reference: Json) -> None:
    path.write_text(json.dumps(reference).replace('{"file"', '\n{"file"').replace("]], ", "]],\n") + "\n")


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    for file, data in image_files().items():
        (folder / file).write_bytes(data)
        names = ["glm"] if file.startswith("orientation") else ["qwen", "glm"]
        if file in ("rgb.png", "large.png", "thin.png", "dot.png"):
            names = list(CONFIGS)
        cases += [record_case(folder, file, name) for name in names]
    animation = encode(draw(8, 8), "WEBP", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    (folder / "animated.webp").write_bytes(animation)
    # get_number_of_image_patches ignores patch_expand_factor.
    counts = {name: patch_counts(name) for name in CONFIGS if name != "glm-expanded"}
    write_reference(folder / "reference.json", {"configs": CONFIGS, "cases": cases, "sizes": counts})
    write_tiles(folder)


if __name__ == "__main__":
    main()
