"""Check, on made-up prompts, that a way of running a model keeps teachers apart and gives its true logits."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from torch.overrides import TorchFunctionMode

from capc.hot_pate.prompting import Prompting

# Rounding moves a logit by far less than this share of the logits' standard deviation.
_TOLERANCE = 1e-3
_CHOICES = ("topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "multinomial")


class Group(Protocol):
    """Some teachers' prompts, ready to be continued."""

    def logits(self, prefix: tuple[int, ...]) -> np.ndarray: ...


def find_fault(
    read: Callable[[Sequence[Sequence[int]]], Group],
    plain: Callable[[Sequence[int]], np.ndarray],
    tokens: Sequence[int],
    prompting: Prompting,
) -> str | None:
    """What is wrong with the groups that `read` makes, if anything. `plain` is an ordinary forward pass."""
    context, max_tokens = prompting.context, prompting.max_tokens
    random = np.random.default_rng(0)
    short, other_short, long, other_long, third_long, text = (
        tuple(random.choice(tokens, length).tolist())
        for length in (1, 2, context, context, context, max_tokens - 1)
    )
    # From each pair to the next, one prompt stays. Its neighbour changes in length beside a short
    # prompt, then beside a long one, and then in content alone. Equality holds both ways, so this covers
    # shrinking as well as growing.
    pairs = [(short, other_short), (short, long), (other_long, long), (other_long, third_long)]
    groups = [read(pair) for pair in pairs]
    # The longest prefix, one token at a time at its end, and then back to the start of another record.
    for prefix in dict.fromkeys([(), text[:-1], text, text[-1:]]):
        # The groups take turns, as they do in a run, which shows any state that the network keeps.
        found = [group.logits(prefix) for group in groups]
        for (old, before), (new, after) in pairwise(zip(pairs, found, strict=True)):
            stayed = 0 if old[0] == new[0] else 1
            if not np.array_equal(before[stayed], after[stayed], equal_nan=True):
                return "one teacher's logits depend on another's prompt, or on chance"
        for prompt, logits in zip(pairs[1], found[1], strict=True):
            expected, allowed = plain([*prompt, *prefix]), logits != -np.inf
            if not (abs(logits[allowed] - expected[allowed]) <= _TOLERANCE * expected[allowed].std()).all():
                return "its logits differ from those of a plain forward pass"
    return None


class Routing(TorchFunctionMode):
    """Notes whether a network ranks its own values, as it does to send each token to a few experts.

    Tokens then compete for an expert's room, or share its rounding, in ways that a few prompts may not show.
    """

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # Along an axis, max and min give the winners' places too.
        if name in _CHOICES or (name in ("max", "min") and isinstance(result, tuple)):
            self.seen |= not args or args[0].is_floating_point()
        return result
