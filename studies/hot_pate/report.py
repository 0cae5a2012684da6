"""Tables and plots of what measure.py found: python studies/hot_pate/report.py DOLLY.jsonl OUT"""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from measure import DRAWS, MAX_TOKENS, MODEL, agreement, random, split
from scipy.stats import mannwhitneyu
from transformers import AutoTokenizer

import capc

COLOURS = {"hot": "#d55e00", "cold": "#0072b2"}
WORD_PAIRS = 200
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def made_up_logits(teachers: int = 10_000, common: int = 20, rare: int = 980) -> np.ndarray:
    """Each teacher has 90% of its mass evenly on the same tokens, and 10% on a rare one."""
    chances = np.zeros((teachers, common + rare), np.float32)
    chances[:, :common] = 0.9 / common
    chances[np.arange(teachers), common + random.integers(rare, size=teachers)] = 0.1
    with np.errstate(divide="ignore"):
        return np.log(chances)


def draw(supported: dict, path: Path) -> None:
    logits = made_up_logits()
    made_up = {name: agreement(logits, hot=name == "hot", count=200) for name in COLOURS}
    cases = {
        f"512 teachers, after “{prefix}”" if prefix else "512 teachers, first token": found
        for prefix, found in supported.items()
    }
    cases["10,000 made-up teachers"] = made_up
    figure = Figure(figsize=(10.5, 6), layout="constrained")
    for (top, bottom), (title, found) in zip(figure.subplots(2, 3).T, cases.items(), strict=True):
        for name, each in found.items():
            top.plot(np.arange(len(each["coverage"])) + 1, each["coverage"], color=COLOURS[name], label=name)
            for shape in each["shapes"]:
                voted = [count for count in shape if count]
                bottom.plot(
                    np.arange(len(voted)) + 1,
                    voted,
                    ".-",
                    color=COLOURS[name],
                    alpha=0.4,
                    linewidth=1,
                    markersize=3,
                )
        top.set(xlabel="threshold T", ylim=(-0.02, 1.02))
        top.set_title(title, fontsize=10)
        bottom.set(xlabel="token's rank, in each of ten draws", xscale="log", yscale="log")
    figure.axes[0].set_ylabel("coverage: share of votes that reach T")
    figure.axes[3].set_ylabel("votes")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def likeness(found: dict, held_out: list[str]) -> None:
    """Likeness is a text's cosine with the nearest of 1,000 held-out records, in a sentence encoder."""
    encoder = capc.Backbone(ENCODER)

    def unit(texts: list[str]) -> np.ndarray:
        vectors = encoder.embed(texts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    arms = {name: [r["text"] for r in found[name]["records"] if r["text"]] for name in COLOURS}
    # Real records are cut as short as the others were.
    cut = AutoTokenizer.from_pretrained(MODEL)
    real = [cut.decode(cut.encode(text)[:MAX_TOKENS]) for text in held_out[1000:1100]]
    arms |= {"public model": list(filter(None, found["public"])), "other held-out records": real}
    reference, nearest = unit(held_out[:1000]), {}
    print("| texts | how many | likeness ± s.e. | p against hot | cosine among them | distinct pairs |")
    for name, texts in arms.items():
        vectors = unit(texts)
        each = nearest[name] = (vectors @ reference.T).max(1)
        among = (vectors @ vectors.T)[np.triu_indices(len(texts), 1)].mean()
        pairs = [pair for text in texts for pair in pairwise(text.lower().split())][:WORD_PAIRS]
        p = mannwhitneyu(nearest["hot"], each).pvalue
        error = each.std(ddof=1) / len(each) ** 0.5
        print(
            f"| {name} | {len(texts)} | {each.mean():.3f} ± {error:.3f} | {p:.2g} "
            f"| {among:.3f} | {len(set(pairs)) / len(pairs):.0%} |"
        )
    for name in COLOURS:
        run = found[name]
        public = sum(r["public_tokens"] for r in run["records"]) / sum(r["tokens"] for r in run["records"])
        print(
            f"{name}: ε = {run['epsilon']:.3g}, σ = {run['sigma']:.3g}, "
            f"{run['attempts']} attempts, {public:.0%} public"
        )
    for name, texts in arms.items():
        print(name, *texts[:5], sep="\n  ")


def main(dolly: str, out: str) -> None:
    found = {path.stem: json.loads(path.read_text()) for path in Path(out).glob("*.json")}
    if "supported" in found:
        for prefix, arms in found["supported"].items():
            for name, each in arms.items():
                half = len(each["coverage"]) // 2 - 1
                print(
                    f"{prefix!r} {name}: {each['supported'][half]} tokens in {DRAWS} draws, "
                    f"coverage {each['coverage'][half]:.3f}",
                    each["tokens"],
                )
        draw(found["supported"], Path(out, "hot-pate.png"))
    if "planted" in found:
        print(json.dumps(found["planted"]))
    if {"hot", "cold", "public"} <= found.keys():
        likeness(found, split(Path(dolly))[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
