"""FixMatch (Sohn et al. 2020): what a model is sure of in a pool case, it must also see in a distorted one."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from capc.errors import InputError
from capc.learn import augment
from capc.learn.settings import check_count, check_positive
from capc.learn.supervised import batches, label_loss


def fixmatch(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    pool: Tensor,
    steps: int = 1000,
    batch_size: int = 32,
    learning_rate: float = 0.005,
    pool_ratio: int = 3,
    confidence: float = 0.9,
    strength: float = 1.0,
    flip: bool = False,
    even_classes: bool = False,
    distrust: float = 0.0,
    weight_decay: float = 0.05,
) -> None:
    """Train in place. `y` holds class indices, or 0, 1 and NaN (unknown) for each label.

    A step takes `batch_size` labelled cases and `pool_ratio` times as many of the pool. A guess on a pool
    case counts from `confidence` on; with several labels, each label's does so by itself.
    `strength` scales the distortions, and `flip` mirrors images too. `even_classes` says that the classes
    are about equally common. `distrust` is the share of the labels that may be wrong.
    """
    check_count("steps", steps, least=1)
    check_count("batch_size", batch_size, least=1)
    check_count("pool_ratio", pool_ratio, least=1)
    check_positive("learning_rate", learning_rate)
    check_positive("strength", strength)
    if not (0 <= confidence <= 1 and 0 <= distrust < 1):
        raise InputError(f"confidence and distrust must lie from 0 to 1, got {confidence!r} and {distrust!r}")
    trained = [each for each in model.parameters() if each.requires_grad]
    if not len(x) or not trained:
        return
    pool = pool if len(pool) else x
    optimiser = torch.optim.AdamW(
        trained, lr=learning_rate, weight_decay=weight_decay, fused=x.device.type in ("cpu", "cuda")
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    labelled = batches(len(x), batch_size, steps, x.device)
    unlabelled = batches(len(pool), pool_ratio * batch_size, steps, x.device)
    tilt = None
    model.train()
    for step, (rows, others) in enumerate(zip(labelled, unlabelled, strict=True)):
        with torch.no_grad():
            seen = model(augment.weak(pool[others], flip=flip)).reshape(len(others), -1)
            if y.ndim == 1:
                tilt = torch.zeros_like(seen[0]) if tilt is None else tilt
                chances = (seen + tilt).softmax(1)
                if even_classes:
                    tilt -= 0.1 * (chances.mean(0) * len(tilt) - 1)
                sure, guess = chances.max(1)
                guess = torch.where(sure >= confidence, guess, -100)
            else:
                guess = torch.where(seen.abs().sigmoid() >= confidence, (seen > 0).float(), torch.nan)
        both = augment.strong(torch.cat([x[rows], pool[others]]), strength=strength, flip=flip)
        own, distorted = model(both).reshape(len(both), -1).split([len(rows), len(others)])
        if y.ndim == 1:
            each = functional.cross_entropy(own, y[rows], reduction="none")
            kept = len(rows) - int(len(rows) * distrust * min(1, 10 * step / steps))
            loss = each.topk(kept, largest=False).values.mean()
            loss = loss + functional.cross_entropy(distorted, guess, reduction="sum") / len(others)
        else:
            loss = label_loss(own, y[rows]) + label_loss(distorted, guess)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
