"""Embed one text, as the model's sentence-transformers files say, or else by its tokens' mean."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoTokenizer

from capc.backbones.network import LOCAL_DATA_ONLY, load_network, quietly
from capc.backbones.source import Source
from capc.backbones.text_steps import read_steps
from capc.schema import Recipe

_USUAL_TOKENS, _NO_LIMIT = 512, 1_000_000


def _weighted_mean(tokens: torch.Tensor, skipped: int) -> torch.Tensor:
    weights = torch.arange(skipped + 1, skipped + len(tokens) + 1, device=tokens.device, dtype=tokens.dtype)
    return weights @ tokens / weights.sum()


# Each takes the tokens' states, and how many tokens of a prompt were left out before them.
_POOLINGS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.amax(0),
    "mean": lambda tokens, _: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens, _: tokens[-1],
}


class TextEncoder:
    samples = ("a very good day " * 256, "it was a cold night")
    """Made-up records, a long one and a short one."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._steps = steps = read_steps(source, recipe)
        network = load_network(source)
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        self._attention = getattr(self.network, "attention_type", None)
        with quietly():
            self._tokenizer = AutoTokenizer.from_pretrained(source.folder, **LOCAL_DATA_ONLY)
        own_limit = None if steps.beyond_tokenizer else self._tokenizer.model_max_length
        limits = (steps.max_tokens, own_limit, _positions(network))
        self._max_tokens = min((n for n in limits if n and 0 < n < _NO_LIMIT), default=_USUAL_TOKENS)
        self._skipped = 0
        if not steps.pool_prompt:
            ids = self._tokenize(steps.prompt)["input_ids"]
            self._skipped = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def __call__(self, text: str, device: str) -> torch.Tensor:
        steps = self._steps
        inputs = self._tokenize(steps.prompt + text)
        if not inputs["input_ids"]:
            # A tokenizer that adds no marks of its own makes nothing of an empty text.
            inputs = self._tokenize(" ")
        names = ["input_ids"] if steps.only_ids else list(inputs)
        with quietly():
            # After one short text, BigBird would keep another kind of attention for all the later ones.
            if hasattr(self.network, "set_attention_type"):
                self.network.set_attention_type(self._attention)
            tokens = self.network(**{name: torch.tensor([inputs[name]], device=device) for name in names})[0][
                0
            ]
        skipped = min(self._skipped, len(tokens) - 1)
        vector = torch.cat([_POOLINGS[name](tokens[skipped:], skipped) for name in steps.poolings])
        return (torch.nn.functional.normalize(vector, dim=0) if steps.normalise else vector)[: steps.width]

    def _tokenize(self, text: str) -> Any:
        text = text.lower() if self._steps.lower else text
        return self._tokenizer(text, truncation=True, max_length=self._max_tokens)


def _positions(network: Any) -> int | None:
    """How many tokens the network has positions for. RoBERTa and its kin start theirs after the pad's."""
    count = getattr(network.config, "max_position_embeddings", None)
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    pad = getattr(table, "padding_idx", None)
    return count if count is None or pad is None else count - pad - 1
