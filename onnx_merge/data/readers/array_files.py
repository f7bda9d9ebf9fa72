"""Loads the arrays of .npy and .npz files, and of ONNX's test_data_set folders. Nothing is unpickled."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx

from ...arrays import Lazy
from ...errors import DataError
from ...graph.core.inputs import Input
from .file_errors import reading

SUFFIXES = (".npy", ".npz")


def load_arrays(path: Path, inputs: list[Input], label_key: str | None = None) -> dict[str, Lazy]:
    """Return the arrays at `path` by name. That of a .npy file has the name "".

    Of a .npz file, only the arrays that are named for `inputs` are loaded or, if there are none, all but `label_key`.
    """
    with reading(path):
        if path.is_dir():
            return _load_test_data_set(path, inputs)
        if path.suffix.lower() not in SUFFIXES:
            path.stat()  # If the file is missing, that is the fault to report.
            raise DataError(f"cannot read '{path}': --data takes a .npy, .npz, .csv, .tsv or .txt file, or a folder")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            # The file is opened anew for each read, so that the memory map does not stay resident.
            return {"": Lazy(loaded.shape, loaded.dtype, partial(np.load, path, mmap_mode="r"))}
        with loaded:
            input_names = {spec.name for spec in inputs}
            wanted = [name for name in loaded.files if name in input_names]
            if not wanted:
                wanted = [name for name in loaded.files if name != label_key]
            return {name: Lazy.of(np.asarray(loaded[name])) for name in wanted}


def _load_test_data_set(folder: Path, inputs: list[Input]) -> dict[str, Lazy]:
    """Return the tensors in input_0.pb, input_1.pb and so on. One that is not named for an input goes by position."""
    files = [folder / f"input_{number}.pb" for number in range(len(inputs))]
    tensors = [onnx.load_tensor(file) for file in files if file.exists()]
    input_names = {spec.name for spec in inputs}
    arrays = {}
    for tensor, spec in zip(tensors, inputs):
        name = tensor.name if tensor.name in input_names else spec.name
        arrays[name] = Lazy.of(onnx.numpy_helper.to_array(tensor, str(folder.absolute())))
    return arrays
