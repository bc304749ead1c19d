"""Token embeddings for the examples."""

import numpy as np


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name)


def load_token_vectors() -> np.ndarray:
    """Return MiniLM's 30,522 token embeddings of 384 dimensions. The first call downloads 90 MB."""
    from safetensors.numpy import load_file

    return load_file(_download("model.safetensors"))["embeddings.word_embeddings.weight"]


def load_tokens() -> list[str]:
    with open(_download("vocab.txt"), encoding="utf-8") as lines:
        return [line.rstrip("\n") for line in lines]
