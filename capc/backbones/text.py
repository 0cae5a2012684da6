"""Embed one text, pooled as the model's sentence-transformers files say, or else by its tokens' mean."""

from collections.abc import Callable

import torch
from transformers import AutoTokenizer

from capc.backbones.network import LOCAL_DATA_ONLY, load_network, quietly
from capc.backbones.source import Source

_USUAL_TOKENS, _NO_LIMIT = 512, 1_000_000


def _weighted_mean(tokens: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(tokens) + 1, device=tokens.device, dtype=tokens.dtype)
    return weights @ tokens / weights.sum()


# By name: the older flag's ending, and the pooling. Several are joined in this order.
_POOLINGS: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", lambda tokens: tokens[0]),
    "max": ("max_tokens", lambda tokens: tokens.amax(0)),
    "mean": ("mean_tokens", lambda tokens: tokens.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens: tokens.sum(0) / len(tokens) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens: tokens[-1]),
}


class TextEncoder:
    def __init__(self, source: Source) -> None:
        steps = {step["type"].rsplit(".")[-1]: step["path"] for step in source.read("modules.json", list)}
        if others := sorted(steps.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise source.unusable(f"capc cannot run its {others[0]} module")
        self._poolings = _poolings(source, steps["Pooling"]) if "Pooling" in steps else ["mean"]
        self._normalise = "Normalize" in steps

        network = load_network(source)
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        with quietly():
            self._tokenizer = AutoTokenizer.from_pretrained(source.folder, **LOCAL_DATA_ONLY)
        options = source.read("sentence_bert_config.json")
        self._lower = options.get("do_lower_case", False)
        limits = (
            options.get("max_seq_length"),
            self._tokenizer.model_max_length,
            getattr(network.config, "max_position_embeddings", None),
        )
        self._most_tokens = min((n for n in limits if n and 0 < n < _NO_LIMIT), default=_USUAL_TOKENS)

    def __call__(self, text: str, device: str) -> torch.Tensor:
        text = text.lower() if self._lower else text
        # A tokenizer that adds no marks of its own makes nothing of an empty text.
        inputs = self._tokenizer(text or " ", truncation=True, max_length=self._most_tokens)
        tokens = self.network(input_ids=torch.tensor([inputs["input_ids"]], device=device))[0][0]
        vector = torch.cat([_POOLINGS[name][1](tokens) for name in self._poolings])
        return torch.nn.functional.normalize(vector, dim=0) if self._normalise else vector


def _poolings(source: Source, folder: str) -> list[str]:
    config = source.read(f"{folder}/config.json")
    flagged = [name for name, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    names = config.get("pooling_mode") or flagged
    names = [names] if isinstance(names, str) else names
    if not names or set(names) - _POOLINGS.keys():
        raise source.unusable(f"{folder}/config.json names no pooling that capc knows")
    return names
