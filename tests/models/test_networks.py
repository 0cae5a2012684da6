"""The papers' teachers at 224×224, in real rounds over gRPC. CAPC_ALL_PHOTOGRAPHS=1 takes them all."""

import os

import networks
import numpy as np
import pytest
import torch
from harness import cluster, watch_logits
from huggingface_hub.errors import LocalEntryNotFoundError

import capc
from capc.models.fixed_point import calibrate, fit, probes
from capc.models.importers.from_torch import from_torch

SHAPE = (3, 224, 224)


def pretrained_resnet(depth):
    try:
        return networks.pretrained(networks.resnet(depth), f"timm/resnet{depth}.a1_in1k")
    except LocalEntryNotFoundError:
        pytest.skip("needs huggingface.co")


def densenet(photographs):
    """Random weights, with every batch normalisation fitted to real images as training would."""
    torch.manual_seed(0)
    module = networks.densenet121()
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
            torch.nn.init.uniform_(part.weight, 0.5, 1.5)
            torch.nn.init.normal_(part.bias, 0, 0.3)
    with torch.no_grad():
        module(torch.tensor(photographs[-4:]))
        module.classifier.weight *= 8
    return module.eval()


@pytest.mark.skipif(not networks.VOC.exists(), reason="needs Pascal VOC's photographs")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "protocol"),
    [("resnet18", "pairwise"), ("resnet18", "dealer"), ("resnet50", "dealer"), ("densenet121", "dealer")],
)
async def test_logits_and_decisions_are_torchs(name, protocol, tmp_path):
    x = networks.photographs()
    module = densenet(x) if name == "densenet121" else pretrained_resnet(int(name[-2:]))
    x = x if os.environ.get("CAPC_ALL_PHOTOGRAPHS") else x[:2]
    with torch.no_grad():
        expected = module(torch.tensor(x)).numpy()
    teacher = calibrate(from_torch(module, SHAPE), probes(SHAPE, 4)[:1])
    scale, worst = fit(teacher, 4, lattice=protocol == "pairwise").scale, 0
    async with cluster(tmp_path, [teacher], protocol=protocol) as parties:
        for photograph, wanted in zip(x, expected, strict=True):
            with watch_logits() as logits:
                answer = await parties.querier.ask(photograph.reshape(1, -1), capc.GNMax(1e-3))
            worst = max(worst, np.abs(logits()[0, 0] / scale - wanted).max())
            assert answer.labels[0] == wanted.argmax()
    print(f"{name}: {len(x)} photographs, logits within {worst:.2g}")
    assert worst < 1e-2
