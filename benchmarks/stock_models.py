"""Pretrained models as teachers in real rounds, vote for vote beside the originals.

    pip install timm
    python benchmarks/stock_models.py [MODEL ...] [--protocol dealer] [--queries 2]

It fails if a vote differs where the original's logit is 0.03 or more from zero. A vote is the sign of one
logit. Every model has hundreds of outputs, so that a few queries give many logits near zero.
"""

import argparse
import math
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from noiseless import Signs
from sklearn.datasets import load_sample_images
from torch import nn

import capc

MARGIN = 0.03
CALIBRATION, OUTPUTS, TOKENS = 4, 1000, 32
IMAGE_BOUND = 3.0
SENTENCES = [
    "A warm and funny film that never talks down to its audience.",
    "Two hours that I will not get back.",
    "The plot is thin, the jokes are old, and yet the cast is so plainly enjoying itself that by the last "
    "reel, against my better judgement, so was I, and so was everybody around me.",
    "It opens on Friday.",
    "Neither good nor bad, it is simply there.",
    "The second half drags, but the music is lovely, the two leads are never less than watchable, and the "
    "last scene very nearly makes up for all the waiting that came before it.",
    "Dull.",
    "I would see it again tomorrow.",
]

Stock = tuple[nn.Module, Callable[[torch.Tensor], torch.Tensor], np.ndarray, float]
"""A module, its logits as its library computes them, inputs for it, and their bound."""


def photographs(count: int, side: int = 224) -> np.ndarray:
    """Crops of scikit-learn's two photographs, normalised as for ImageNet."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    corners = rng.integers(np.subtract(images[0].shape[:2], side), size=(count, 2))
    crops = np.stack([images[i % 2][y : y + side, x : x + side] for i, (y, x) in enumerate(corners)])
    normalised = (crops / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return normalised.transpose(0, 3, 1, 2).astype(np.float32)


def x_rays(count: int) -> Stock:
    """It has no published weights, so they are random."""
    net = runpy.run_path(str(Path(__file__).parents[1] / "examples/xrays/cnn.py"))["XrayNet"]
    module = net((1, 64, 64), OUTPUTS)
    module[-1].weight.data *= 16
    return module, module, photographs(count, 64)[:, :1], IMAGE_BOUND


def from_timm(name: str) -> Callable[[int], Stock]:
    def load(count: int) -> Stock:
        import timm

        module = timm.create_model(name, pretrained=True)
        return module, module, photographs(count), IMAGE_BOUND

    return load


def dinov2(count: int) -> Stock:
    """With a linear head of random weights."""
    from transformers import Dinov2ForImageClassification

    module = Dinov2ForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=OUTPUTS)
    return module, lambda x: module(x).logits, photographs(count), IMAGE_BOUND


def distilbert(count: int) -> Stock:
    """Its own two logits, and more of random weights of the same size. Short sentences are padded."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = AutoModelForSequenceClassification.from_pretrained(name)
    own, module.classifier = module.classifier, nn.Linear(module.config.dim, OUTPUTS)
    module.classifier.weight.data.normal_(0, own.weight.data.std().item())
    module.classifier.weight.data[:2], module.classifier.bias.data[:2] = own.weight.data, own.bias.data
    if count > len(SENTENCES):
        sys.exit(f"there are sentences for {len(SENTENCES) - CALIBRATION} queries")
    text = AutoTokenizer.from_pretrained(name)(
        SENTENCES[:count], padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    masks = text["attention_mask"][CALIBRATION:]
    ids = text["input_ids"].numpy()
    return module, lambda x: module(x, attention_mask=masks).logits, ids, module.config.vocab_size


MODELS = {
    "xrays": x_rays,
    "mobilenetv3": from_timm("mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": from_timm("efficientnet_b0.ra_in1k"),
    "dinov2": dinov2,
    "distilbert": distilbert,
}


def holds(name: str, protocols: list[str], queries: int) -> bool:
    torch.manual_seed(0)
    module, original, inputs, bound = MODELS[name](CALIBRATION + queries)
    public, x = inputs[:CALIBRATION], inputs[CALIBRATION:]
    module.eval()
    with torch.no_grad():
        logits = original(torch.tensor(x)).numpy()
    task = {"input_shape": x.shape[1:], "input_bound": bound, "labels": list(map(str, range(OUTPUTS)))}
    teacher = capc.import_model(module, shard="all", calibration=public, **task)
    right = True
    for protocol in protocols:
        options = {"epsilon": math.inf, "protocol": protocol, "mechanisms": [Signs], "trusting": [Signs.name]}
        try:
            with capc.LocalConsortium([[teacher]], **task, **options) as consortium:
                answer = consortium.ask(x, Signs(1.0))
        except capc.InputError as error:
            print(f"| {name} | {protocol} | refused: {error} |", flush=True)
            # Only attention without the dealer may be refused.
            right &= protocol == "pairwise" and "matmul" in teacher.as_dict()["layers"]
            continue
        flipped, cost = np.abs(logits[answer.labels != (logits > 0)]), answer.costs["vote"]
        right &= not (flipped >= MARGIN).any()
        cells = (
            f"{logits.size:,} ({(np.abs(logits) < 10 * MARGIN).sum()})",
            f"{len(flipped)} ({flipped.max(initial=0):.2g})",
            f"{teacher.logit_error:.2g}",
            f"{cost.seconds / queries:.1f}",
            f"{cost.bytes / queries / 1e6:,.0f}",
        )
        print(f"| {name} | {protocol} | {' | '.join(cells)} |", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--protocol", choices=["dealer", "pairwise"], help="by default both")
    parser.add_argument("--queries", type=int, default=2)
    given = parser.parse_args()
    if unknown := set(given.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    columns = (
        *("model", "protocol", f"votes (logit within {10 * MARGIN:g})", "differ (largest logit)"),
        *("logit error at import", "seconds a query", "MB a query"),
    )
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    protocols = [given.protocol] if given.protocol else ["dealer", "pairwise"]
    if wrong := [name for name in given.models or MODELS if not holds(name, protocols, given.queries)]:
        sys.exit(f"refused, or votes differ beyond {MARGIN}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
