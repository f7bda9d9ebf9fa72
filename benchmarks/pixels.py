"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research), as rows of 784 pixels in 0..1."""

import gzip
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from common import CACHE

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
MNIST = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"

Labelled = tuple[np.ndarray, np.ndarray]


def _labelled(pixels: np.ndarray, labels: np.ndarray) -> Labelled:
    return pixels.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)


def fashion() -> list[Labelled]:
    """The training set and the test set."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    return [_labelled(read(f"{part}-images-idx3", 16), read(f"{part}-labels-idx1", 8)) for part in ("train", "t10k")]


def mnist() -> list[Labelled]:
    """The training set and the test set, from Keras's copy."""
    if not (file := CACHE / "mnist.npz").exists():
        with urlopen(MNIST) as response:
            file.write_bytes(response.read())
    arrays = np.load(file)
    return [_labelled(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
