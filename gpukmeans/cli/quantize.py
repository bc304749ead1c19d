"""`gpukmeans quantize`: reduce an image's colors, preserving its alpha channel."""

import warnings
from argparse import Namespace

import numpy as np
from PIL import Image, ImageOps

from gpukmeans.atomic import atomic_path

MAX_PIXELS = 100_000_000


def run(args: Namespace) -> None:
    pixels, profile = _read_image(args.file)
    alpha = pixels[..., 3]
    # Cluster each unique color once, weighted by the sum of its pixels' alpha.
    codes, inverse = _find_unique(pixels.view("<u4")[..., 0] & 0xFFFFFF)
    colors = codes.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    weights = np.bincount(inverse.ravel(), weights=alpha.ravel())
    n_visible = int(np.count_nonzero(weights))
    if n_visible <= args.k:
        palette = colors[weights > 0] if n_visible else colors[:1]
        labels = np.maximum(np.cumsum(weights > 0) - 1, 0)
    else:
        palette, labels = _fit_palette(colors.astype(np.float32), weights, args)

    image = _build_image(palette, np.where(alpha > 0, labels[inverse], 0), alpha, args.output)
    with atomic_path(args.output) as temporary:
        image.save(temporary, lossless=True, icc_profile=profile)
    print(f"{args.output}: {image.width} x {image.height} pixels, {n_visible:,} colors to {len(palette):,}")


def _build_image(palette: np.ndarray, labels: np.ndarray, alpha: np.ndarray, path: str) -> Image.Image:
    """Use indexed color, which is much smaller, if the (color, alpha) pairs fit in 256 entries."""
    is_opaque = alpha.min() == 255
    if len(palette) <= 256 and (is_opaque or path.lower().endswith(".png")):
        pairs, entries = _find_unique(labels << 8 | alpha)
        if len(pairs) <= 256:
            image = Image.fromarray(entries.astype(np.uint8))
            table = np.column_stack([palette[pairs >> 8], pairs & 255]).astype(np.uint8)
            mode = "RGB" if is_opaque else "RGBA"
            image.putpalette(table[:, : len(mode)].tobytes(), mode)
            return image
    return Image.fromarray(palette[labels] if is_opaque else np.dstack([palette[labels], alpha]))


def _read_image(path: str) -> tuple[np.ndarray, bytes | None]:
    """Return the RGBA pixels, with the EXIF orientation applied, and the ICC profile."""
    size_error = ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.")
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        with Image.open(path) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise size_error
            if getattr(opened, "n_frames", 1) > 1:
                warnings.warn(f"{path} has several frames; only the first is used.", stacklevel=1)
            image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError:
        raise size_error from None
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        gray = np.asarray(image)
        alpha = 255 * (gray != image.info.get("transparency", -1))
        image = Image.fromarray(np.dstack([gray >> 8, alpha]).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError(f"{path} has no fixed range from black to white. Save it as an 8- or 16-bit PNG.")
    return np.asarray(image.convert("RGBA")), profile


def _find_unique(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Equivalent to `np.unique(codes, return_inverse=True)` for 24-bit codes, without a sort."""
    seen = np.zeros(2**24, dtype=bool)
    seen[codes] = True
    unique = np.flatnonzero(seen)
    index = np.empty(2**24, dtype=np.int32)
    index[unique] = np.arange(len(unique))
    return unique, index[codes]


def _fit_palette(colors: np.ndarray, weights: np.ndarray, args: Namespace) -> tuple[np.ndarray, np.ndarray]:
    from gpukmeans import KMeans

    model = KMeans(args.k, random_state=args.seed, device=args.device, n_jobs=args.threads)
    model.fit(colors, sample_weight=weights)
    return np.rint(model.cluster_centers_).astype(np.uint8), model.labels_
