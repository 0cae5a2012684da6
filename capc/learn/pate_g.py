"""PATE-G's student (Papernot et al. 2017): the discriminator of a GAN, after Salimans et al. 2016."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from capc.learn.networks import augment
from capc.learn.networks.supervised import batches, label_loss, optimiser_for
from capc.learn.settings import check_count, check_positive

_SEEDS, _HIDDEN = 64, 256
_MOMENTUM = 0.5  # each player's target moves, so old gradients mislead
_GENERATED_LOGIT = 2.0


def pate_g(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    pool: Tensor,
    steps: int = 1000,
    batch_size: int = 64,
    learning_rate: float = 0.003,
    l2: float = 1.0,
    noise: float = 0.3,
    flip: bool = False,
) -> None:
    """Train `model`, in place, to tell K classes and "generated" apart.

    Labelled cases train their class, pool cases "any real class", and a generator's cases "generated". The
    generator matches the pool's mean features: the inputs of the model's last linear layer.

    Args:
        model, x, y, pool, steps, learning_rate, l2, flip: As for `fixmatch`.
        batch_size: Labelled cases in a step, which takes as many of the pool and as many generated ones.
        noise: Gaussian noise on every case, in units of the pool's spread.
    """
    check_count("steps", steps, least=1)
    check_count("batch_size", batch_size, least=2)
    check_positive("learning_rate", learning_rate)
    check_positive("noise", noise)
    trained = [each for each in model.parameters() if each.requires_grad]
    if not len(x) or not trained:
        return
    pool = pool if len(pool) else x
    generator, spread = _Generator(pool), noise * pool.var(0, correction=0).mean().sqrt()
    players = [
        optimiser_for(model, learning_rate, steps, decay=l2 / (len(x) + len(pool)), momentum=_MOMENTUM),
        optimiser_for(generator, learning_rate, steps, decay=0, momentum=_MOMENTUM),
    ]
    labelled, unlabelled = (batches(len(each), batch_size, steps, x.device) for each in (x, pool))
    model.train()
    with _features_of(model) as seen:
        for rows, others in zip(labelled, unlabelled, strict=True):
            sizes = [len(rows), len(others), batch_size]
            cases = torch.cat(
                [augment.weak(torch.cat([x[rows], pool[others]]), flip=flip), generator(batch_size)]
            )
            # One batch, or batch normalisation would tell the two kinds apart.
            logits = model(cases + spread * torch.randn_like(cases)).reshape(len(cases), -1)
            own, real, made = logits.split(sizes)
            loss = label_loss(own, y[rows])
            loss = loss + functional.softplus(-_log_odds_real(real, y)).sum(1).mean() / 2
            loss = loss + functional.softplus(_log_odds_real(made, y)).sum(1).mean() / 2
            _, real, made = (seen.pop() if seen else logits).reshape(len(cases), -1).split(sizes)
            mismatch = (real.mean(0).detach() - made.mean(0)).square().mean()
            for optimiser, _ in players:
                optimiser.zero_grad()
            mismatch.backward(inputs=list(generator.parameters()), retain_graph=True)
            loss.backward(inputs=trained)
            for optimiser, schedule in players:
                optimiser.step()
                schedule.step()


def _log_odds_real(logits: Tensor, y: Tensor) -> Tensor:
    """(rows, 1) for classes, where "generated" takes the logit that a softmax has to spare, 0.

    (rows, labels) for labels. Each is three classes of its own, with the logits l/2, -l/2 and a constant.
    So l is still the log odds of yes. It moves away from 0 on real cases, and towards 0 on generated ones.
    """
    if y.ndim == 1:
        return logits.logsumexp(1, keepdim=True)
    return torch.logaddexp(logits / 2, -logits / 2) - _GENERATED_LOGIT


class _Generator(nn.Module):
    """Each value stays within the range that it has in the pool."""

    def __init__(self, pool: Tensor) -> None:
        super().__init__()
        self._low, self._range = pool.amin(0), pool.amax(0) - pool.amin(0)
        last = nn.Linear(_HIDDEN, pool[0].numel())
        self._layers = nn.Sequential(
            *(nn.Linear(_SEEDS, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.ReLU()),
            *(nn.Linear(_HIDDEN, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.ReLU()),
            *(last, nn.Sigmoid()),
        ).to(pool)
        with torch.no_grad():
            last.bias.copy_(((pool.mean(0) - self._low) / (self._range + 1e-12)).flatten().logit(0.02))

    def forward(self, count: int) -> Tensor:
        shares = self._layers(torch.randn(count, _SEEDS, device=self._low.device, dtype=self._low.dtype))
        return self._low + self._range * shares.reshape(count, *self._low.shape)


@contextmanager
def _features_of(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that holds the input of the linear layer that ran last."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = inputs[:1]

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield seen
