"""A language model from transformers: the public model, and teachers that are the same model, prompted."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import Cache, DynamicLayer

from capc.backbones.network import LOCAL_DATA_ONLY, load_network, quietly
from capc.backbones.source import locate
from capc.device import choose_device
from capc.errors import CapcError, InputError, Refused
from capc.hot_pate.language import Language
from capc.hot_pate.prompting import Prompting
from capc.hot_pate.teachers import Sampling
from capc.mechanisms.tokens import Prompt
from capc.progress import Progress, silent

_BATCH = 128


class Transformer(Language):
    def __init__(self, name: str, prompting: Prompting) -> None:
        source, self.prompting = locate(name, flag="--model"), prompting
        if not any(
            "CausalLM" in kind or "LMHead" in kind
            for kind in source.read("config.json").get("architectures") or ["CausalLM"]
        ):
            raise source.unusable("it does not continue a text", "Choose a causal language model.")
        if re.search(r'experts?\w*": [1-9]', json.dumps(source.read("config.json"))):
            raise source.unusable("its experts mix the teachers of a batch, which ε does not allow for")
        try:
            self.network = load_network(source, AutoModelForCausalLM, "sdpa").to(choose_device())
            with quietly():
                self._tokenizer = AutoTokenizer.from_pretrained(source.folder, **LOCAL_DATA_ONLY)
            size = min(len(self._tokenizer), self.network.get_output_embeddings().out_features)
            self.tokens = self._tokenizer.batch_decode([[token] for token in range(size)])
            self._special = set(self._tokenizer.all_special_ids)
            self._check_length()
            self._public = _Batch(self, [self.prompt([])])
        except CapcError:
            raise
        except Exception as error:  # transformers raises many kinds, for files that anyone may have written
            cause = str(error).strip().partition("\n")[0][:200]
            raise source.unusable(f"it does not run ({type(error).__name__}: {cause})") from None

    def _check_length(self) -> None:
        most = getattr(self.network.config, "max_position_embeddings", None)
        if most and self.prompting.context + self.prompting.max_tokens > most:
            raise InputError(f"this model reads at most {most:,} tokens; lower context or max_tokens")

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _markup(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def ends(self, token: int) -> bool:
        return token in self._special or "\n" in self.tokens[token]

    @cached_property
    def endings(self) -> list[int]:
        return list(filter(self.ends, range(len(self.tokens))))

    def prompt(self, shard: Sequence[str]) -> list[int]:
        """A model needs a token to start from, and some need a certain one."""
        tokens = self.prompting.prompt(shard, self._markup, self.encode)
        start = self._tokenizer.bos_token_id
        wanted = not tokens or self._tokenizer.encode("")[:1] == [start]
        return [start or 0] * wanted + tokens

    def public_logits(self, prefix: tuple[int, ...]) -> np.ndarray:
        return self._public.logits(prefix)[0]


class Prompted(Sampling):
    """One teacher for each shard. Reading the prompts takes as long as `context` tokens of writing do."""

    def __init__(
        self, model: Transformer, shards: Sequence[Sequence[str]], progress: Progress = silent
    ) -> None:
        super().__init__(model)
        self._count, self._longest, self._batches = len(shards), model.prompting.max_tokens, []
        for at in range(0, len(shards), _BATCH):
            progress("reading of the prompts", at, len(shards))
            self._batches.append(_Batch(model, list(map(model.prompt, shards[at : at + _BATCH]))))
        progress("reading of the prompts", len(shards), len(shards))

    def __len__(self) -> int:
        return self._count

    def votes(self, prompt: Prompt, *, hot: bool) -> np.ndarray:
        # Else the querier would pay for votes on an earlier place in its text.
        if len(prompt.prefix) >= self._longest:
            raise Refused(f"this site writes records of up to {self._longest} tokens; lower max_tokens")
        return super().votes(prompt, hot=hot)

    def logits(self, prefix: tuple[int, ...]) -> Iterator[np.ndarray]:
        return (batch.logits(prefix) for batch in self._batches)


class _Batch:
    """Prompts of one length, their key-value cache, and the latest prefix's logits."""

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]]) -> None:
        # Each row keeps a pad: transformers takes another path, which rounds otherwise, if none has one.
        self._model, self._width = model, model.prompting.context + 1
        length, device = self._width + model.prompting.max_tokens, model.network.device
        self._tokens = torch.tensor(
            [[0] * (self._width - len(each)) + [*each] for each in prompts], device=device
        )
        pads = torch.tensor([self._width - len(each) for each in prompts], device=device)[:, None]
        self._positions = torch.arange(length, device=device) - pads
        layers = model.network.config.get_text_config().num_hidden_layers
        self._layers = [_ReservedLayer(length) for _ in range(layers)]
        # transformers is renaming this argument.
        named = "cache" if "cache" in signature(model.network.forward).parameters else "past_key_values"
        self._cache = {named: Cache(layers=[*self._layers])}
        self._prefix: tuple[int, ...] = ()
        self._logits = self._first = self._feed(self._tokens, 0)
        # A record is never empty.
        self._first[:, model.endings] = -np.inf

    def logits(self, prefix: tuple[int, ...]) -> np.ndarray:
        prefix = prefix[: self._model.prompting.max_tokens]
        if not prefix:
            return self._first
        if prefix != self._prefix:
            pairs = enumerate(zip(prefix[:-1], self._prefix, strict=False))
            kept = next(
                (at for at, (new, old) in pairs if new != old), min(len(prefix) - 1, len(self._prefix))
            )
            fresh = self._tokens.new_tensor(prefix[kept:]).expand(len(self._tokens), -1)
            # Should the run be cut off, the cache holds no more than this.
            self._prefix = ()
            self._logits, self._prefix = self._feed(fresh, self._width + kept), prefix
        return self._logits

    def _feed(self, tokens: torch.Tensor, at: int) -> np.ndarray:
        for layer in self._layers:
            layer.rewind(at)
        positions = self._positions[:, : at + tokens.shape[1]]
        with torch.inference_mode():
            logits = self._model.network(
                input_ids=tokens,
                attention_mask=(positions >= 0).long(),
                position_ids=positions[:, at:].clamp(min=0),
                **self._cache,
                use_cache=True,
                logits_to_keep=1,
            ).logits[:, -1, : len(self._model.tokens)]
            return logits.div_(self._model.prompting.temperature).cpu().numpy()


class _ReservedLayer(DynamicLayer):
    """It grows within room set aside. The library's own copies its whole content for every token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._filled = length, 0
        self._room: list[torch.Tensor] = []

    def rewind(self, length: int) -> None:
        self._filled = length

    def get_seq_length(self) -> int:
        return self._filled

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self._room:
            self._room = [new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)]
        start, self._filled, self.is_initialized = self._filled, self._filled + keys.shape[2], True
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start : self._filled] = new
        self.keys, self.values = (room[:, :, : self._filled] for room in self._room)
        return self.keys, self.values
