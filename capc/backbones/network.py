"""Load a network through transformers, with none of the model's own code and none of its weights left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModel
from transformers.utils import logging

from capc.backbones.source import OWN_CODE, Source

LOCAL_DATA_ONLY = {"local_files_only": True, "trust_remote_code": False}
UNUSED_POOLER = ("pooler.dense.",)


@contextmanager
def quietly() -> Iterator[None]:
    """transformers reports at length on a classifier's head, which a backbone drops on purpose."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_network(
    source: Source,
    kind: Any = AutoModel,
    attention: str = "eager",
    may_lack: tuple[str, ...] = UNUSED_POOLER,
    **options: Any,
) -> Any:
    if "auto_map" in source.read("config.json"):
        raise source.unusable(OWN_CODE)
    with quietly():
        network, report = kind.from_pretrained(
            source.folder,
            use_safetensors=True,
            output_loading_info=True,
            attn_implementation=attention,  # a config may name a kernel to download
            **LOCAL_DATA_ONLY,
            **options,
        )
    # Missing weights are drawn at random, so the parties would disagree.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith(may_lack))
    if missing := [key for key in missing if not key.endswith("num_batches_tracked")]:
        raise source.unusable(f"{len(missing):,} of its weights are missing, such as {missing[0]}")
    return network.to(torch.float32).eval()
