import json

import pytest
import torch
import transformers

WORDS = ["good", "bad", "day", "night", "the", "a", "very", "was", "it", "rain", "sun", "cold"]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPC_EMBEDDINGS", str(tmp_path / "cache"))
    monkeypatch.setenv("CAPC_DEVICE", "cpu")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=32,
    )
    transformers.BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """A classifier, as most checkpoints are: it lacks the pooler that the bare network has."""
    folder = tmp_path_factory.mktemp("image")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, image_size=32
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 32, "image_mean": [0.5] * 3}))
    return folder


@pytest.fixture
def sentences(rng):
    return list(dict.fromkeys(" ".join(rng.choice(WORDS, rng.integers(3, 9))) for _ in range(600)))
