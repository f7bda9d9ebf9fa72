"""Reads samples from a folder of feeds or of images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError
from ...graph.core.inputs import Input
from . import images
from .array_files import load_arrays
from .folder import FolderContents, list_contents
from .input_shapes import Extent, as_named_arrays, fit_to_inputs
from .preprocessor_config import ImageOverrides, find_recipe
from .reservoir import Reservoir
from .source import Source


def read_folder(
    folder: Path,
    labels: Any,
    inputs: list[Input],
    limit: int,
    rng: np.random.Generator,
    model_folder: Path | None,
    overrides: ImageOverrides,
) -> Source:
    """Return at least `limit` samples, if there are so many, from the folder's feeds or else its images.

    `labels` is the value of `--labels`. Images are prepared as the model's sidecar files and `overrides` say.
    """
    contents = _usable_contents(folder, labels, inputs)
    source = Source(files=contents.feeds or contents.images)
    if contents.others:
        more = f" and {len(contents.others) - 1:,} more" if len(contents.others) > 1 else ""
        kind = "feeds" if contents.feeds else "images"
        source.skipped.append(f"'{contents.others[0]}'{more} (not among the folder's {kind})")

    shuffled = [source.files[index] for index in rng.permutation(len(source.files))]
    reservoir = Reservoir(inputs, limit, rng.spawn(1)[0])
    if contents.feeds:
        for file in shuffled:
            reservoir.add(load_arrays(file, inputs), f"'{file}'")
            # With labels every file is read, since a label's place depends on the sizes of all files before it.
            if labels is None and reservoir.has_seen_enough:
                break
    else:
        recipe = find_recipe(overrides, model_folder, images.fixed_size(inputs), source.used)
        for file in shuffled[:limit]:
            reservoir.add(as_named_arrays(images.load_image(file, inputs, recipe)), f"'{file}'")

    part_by_file = dict(zip(shuffled, reservoir.parts))
    source.parts = [part_by_file.get(file, Extent()) for file in source.files]
    return source


def _usable_contents(folder: Path, labels: Any, inputs: list[Input]) -> FolderContents:
    """Return the folder's contents with either feeds or images, and all that will not be read among the `others`."""
    contents = list_contents(folder)
    if isinstance(labels, str | os.PathLike):
        label_file = Path(labels).resolve()
        contents = replace(
            contents,
            feeds=[file for file in contents.feeds if file.resolve() != label_file],
            others=[file for file in contents.others if file.resolve() != label_file],
        )
    if not contents.feeds and not contents.images:
        raise DataError(f"the folder '{folder}' holds no .npy or .npz files, test_data_set_N folders or images")
    if contents.images and not any(_fits(file, inputs) for file in contents.feeds):
        # Arrays among images that do not fit the model are something else, such as labels.
        return FolderContents(feeds=[], images=contents.images, others=contents.feeds + contents.others)
    return FolderContents(feeds=contents.feeds, images=[], others=contents.others + contents.images)


def _fits(file: Path, inputs: list[Input]) -> bool:
    """Return whether a file is a feed for these inputs."""
    try:
        fit_to_inputs(load_arrays(file, inputs), inputs, "", is_feed=True)
    except DataError:
        return False
    return True
