"""The way to the language models, which need an extra."""

from collections.abc import Sequence

from capc.errors import InputError
from capc.extras import require
from capc.hot_pate.language import Language, PublicModel
from capc.hot_pate.prompting import Prompting
from capc.mechanisms.tokens import TokenTeachers
from capc.progress import Progress, silent


def load_model(name: str, prompting: Prompting) -> Language:
    require("transformers", extra="generate", purpose="A language model")
    from capc.hot_pate.transformer import Transformer

    return Transformer(name, prompting)


def prompt_teachers(
    model: Language, shards: Sequence[Sequence[str]], progress: Progress = silent
) -> TokenTeachers:
    if isinstance(model, PublicModel):
        raise InputError("a PublicModel cannot be prompted with records; pass teachers as callables")
    from capc.hot_pate.transformer import Prompted, Transformer

    assert isinstance(model, Transformer)
    return Prompted(model, shards, progress)
