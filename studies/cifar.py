"""Embed CIFAR-10 once: python studies/cifar.py ARCHIVE FOLDER/cifar10-resnet18.npz

ARCHIVE is a tar file of train/CLASS/ and test/CLASS/ folders of images. `capc.Backbone` embeds one record at
a time, so that none can sway another's rounding. These images are public, and batches are faster.
"""

import sys
import tarfile
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from PIL import Image

import capc

SIDE = 64


def embed(archive: str, out: str) -> None:
    from capc.backbones.source import locate
    from capc.backbones.timm_resnet import load_timm_resnet

    places, images = [], []
    with tarfile.open(archive) as files:
        for each in files:
            if each.isfile() and each.name.endswith((".jpg", ".png")):
                places.append(each.name.split("/")[-3:-1])
                images.append(np.asarray(Image.open(files.extractfile(each)).convert("RGB")))
    network = load_timm_resnet(locate("timm/resnet18.a1_in1k")).to(memory_format=torch.channels_last)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    vectors = []
    with torch.no_grad():
        for batch in torch.from_numpy(np.stack(images)).split(64):
            pixels = ((batch / 255 - mean) / deviation).permute(0, 3, 1, 2)
            larger = torch.nn.functional.interpolate(pixels, SIDE, mode="bicubic")
            vectors.append(network(larger).pooler_output.flatten(1))
    part, label = np.array(places).T
    np.savez(out, x=torch.cat(vectors).numpy(), part=part, label=label)


def read(path: str):
    with np.load(path) as saved:
        frame = pd.DataFrame(saved["x"]).add_prefix("x").assign(label=saved["label"])
        return replace(capc.load(frame, labels="label", classes=True), part=saved["part"])


if __name__ == "__main__":
    embed(*sys.argv[1:])
