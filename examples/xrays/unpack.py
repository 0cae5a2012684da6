"""Writes PneumoniaMNIST out as a hospital might keep it: xrays/*.png and labels.csv, in this folder.

python unpack.py pneumoniamnist.npz
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
    sys.exit("Give the path of pneumoniamnist.npz, which https://medmnist.com links to.")

Path("xrays").mkdir(exist_ok=True)
lines = ["file,pneumonia"]
with np.load(sys.argv[1]) as archive:
    for part in ("train", "val", "test"):
        for pixels, (label,) in zip(archive[f"{part}_images"], archive[f"{part}_labels"], strict=True):
            name = f"{len(lines):05}.png"
            Image.fromarray(pixels).save(Path("xrays", name))
            lines.append(f"{name},{'yes' if label else 'no'}")
Path("labels.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
print(f"Wrote {len(lines) - 1:,} X-rays to xrays/, and labels.csv")
