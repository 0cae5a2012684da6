import pytest
from hot_pate.tiny import save_model


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    pytest.importorskip("transformers")
    return {family: save_model(tmp_path_factory.mktemp(family), family) for family in ("llama", "gpt2")}
