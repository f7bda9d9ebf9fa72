"""`auto` beside `--method l2` at the same size, on transformers loaded by name from huggingface.co.

    python benchmarks/pretrained.py vit CALIBRATION_IMAGES TEST_IMAGES
    python benchmarks/pretrained.py gpt2|smollm [TEXT_FILE]

Test images are sorted into folders named by ImageNet class number. The default text is Python's own reference
topics: its first part calibrates, and its last part is scored.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from common import CACHE, Model, header, outputs, predictions, row
from PIL import Image, ImageOps
from torch.nn.functional import cross_entropy

from onnx_merge import compress

DECODERS = {"gpt2": "distilbert/distilgpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LENGTH, CALIBRATION_TEXTS, TEST_TEXTS = 64, 128, 32


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def exported(name: str, kind: type, example: torch.Tensor, dynamo: bool) -> Path:
    path = CACHE / f"{name.split('/')[1]}.onnx"
    if not path.exists():
        model = kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
        model.config.use_cache = False
        axes = dict(enumerate(["batch", "tokens"] if example.ndim == 2 else ["batch"]))
        sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}, "opset_version": 17}
        torch.onnx.export(
            Logits(model).eval(), (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **sizes
        )
    return path


def compare(name: str, path: Path, target: dict[str, float], data: np.ndarray, score: Callable[[Model], float]) -> None:
    ((budget, share),), scores, out = target.items(), [score(path)], path.with_name("narrowed.onnx")
    for method in ("l2", "auto"):
        result = compress(
            path, **target, method=method, data=data[: 16 if method == "l2" else None], max_error=float("inf")
        )
        result.save(out)
        scores.append(score(out))
        print(result.report, file=sys.stderr)
    header("Model", "Target", "Original", "l2", "auto")
    row(name, f"`--{budget} {share}`", *scores)


def vit(calibration: str, test: str) -> None:
    def pixels(files: list[Path]) -> np.ndarray:
        x = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (224, 224)) for file in files])
        return x.transpose(0, 3, 1, 2) / np.float32(127.5) - 1

    name, files = "google/vit-base-patch16-224", sorted(Path(test).glob("*/*"))
    path = exported(name, transformers.AutoModelForImageClassification, torch.zeros(1, 3, 224, 224), dynamo=False)
    x, labels = pixels(files), [int(file.parent.name) for file in files]
    data = pixels(sorted(Path(calibration).iterdir()))
    compare(name, path, {"macs": 0.7}, data, lambda model: 100 * float((predictions(model, {"x": x}) == labels).mean()))


def decoder(name: str, text_file: str | None = None) -> None:
    text = (
        Path(text_file).read_text()
        if text_file
        else "\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    )
    ids = np.array(transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split()))["input_ids"])
    texts, rng = ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH), np.random.default_rng(0)
    data, test = (
        rng.permutation(texts[: len(texts) * 4 // 5])[:CALIBRATION_TEXTS],
        rng.permutation(texts[len(texts) * 4 // 5 :])[:TEST_TEXTS],
    )

    def perplexity(model: Model) -> float:
        pairs = zip(outputs(model, {"x": test}, 1), test)
        losses = [cross_entropy(torch.from_numpy(y[0, :-1]), torch.from_numpy(x[1:])).item() for y, x in pairs]
        return float(np.exp(np.mean(losses)))

    path = exported(name, transformers.AutoModelForCausalLM, torch.ones(2, 8, dtype=torch.long), dynamo=True)
    compare(name, path, {"params": 0.85}, data, perplexity)


if __name__ == "__main__":
    vit(*sys.argv[2:]) if sys.argv[1] == "vit" else decoder(DECODERS[sys.argv[1]], *sys.argv[2:])
