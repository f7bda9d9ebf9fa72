"""Trains the sample models on scikit-learn's digits (8 × 8 pixels), and saves their inputs.

python sample_models/make.py
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent


def save(name: str, signature: str, body: str, weights: dict[str, np.ndarray]) -> None:
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(
        f"{header} {name} (float[N,{signature}] pixels) => (float[N,10] logits) {{ {body} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), key) for key, w in weights.items())
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, HERE / f"{name}.onnx")


def save_dense(name: str, net: MLPClassifier, activation: str) -> None:
    body = f"""[hidden1] h1 = Gemm(pixels, w0, b0) a1 = {activation}(h1)
        [hidden2] h2 = Gemm(a1, w1, b1) a2 = {activation}(h2) [classes] logits = Gemm(a2, w2, b2)"""
    weights = {f"w{n}": w for n, w in enumerate(net.coefs_)} | {f"b{n}": b for n, b in enumerate(net.intercepts_)}
    save(name, "64", body, weights)


def patches(x: np.ndarray) -> np.ndarray:
    """`[N, 8, 8, channels × 9]` from `[N, 8, 8, channels]`, zero-padded."""
    return sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)).reshape(*x.shape[:3], -1)


def train_cnn(x: np.ndarray, labels: np.ndarray, epochs: int = 25) -> dict[str, np.ndarray]:
    """Conv(24) → Relu → Conv(32) → Relu → 2 × 2 average → Gemm, by SGD with momentum."""
    rng = np.random.default_rng(0)
    shapes = {"w0": (24, 1, 3, 3), "w1": (32, 24, 3, 3), "w2": (10, 512)}
    w = {key: rng.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5 for key, shape in shapes.items()}
    w |= {f"b{key[1]}": np.zeros(shape[0]) for key, shape in shapes.items()}
    speed = {key: 0 * value for key, value in w.items()}
    for epoch in range(epochs):
        for batch in np.array_split(rng.permutation(len(x)), len(x) // 32):
            p0 = patches(x[batch].reshape(-1, 8, 8, 1))
            a0 = np.maximum(p0 @ w["w0"].reshape(24, -1).T + w["b0"], 0)
            p1 = patches(a0)
            a1 = np.maximum(p1 @ w["w1"].reshape(32, -1).T + w["b1"], 0)
            flat = a1.reshape(-1, 4, 2, 4, 2, 32).mean((2, 4)).transpose(0, 3, 1, 2).reshape(len(batch), -1)
            odds = np.exp(flat @ w["w2"].T + w["b2"])
            g2 = (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels[batch]]) / len(batch)
            g1 = (g2 @ w["w2"]).reshape(-1, 32, 4, 4).transpose(0, 2, 3, 1).repeat(2, 1).repeat(2, 2) / 4 * (a1 > 0)
            g0 = patches(g1) @ w["w1"][:, :, ::-1, ::-1].transpose(0, 2, 3, 1).reshape(-1, 24) * (a0 > 0)
            for n, (g, inputs) in enumerate([(g0, p0), (g1, p1), (g2, flat)]):
                rows = g.reshape(-1, g.shape[-1])
                for key, gradient in ((f"w{n}", rows.T @ inputs.reshape(len(rows), -1)), (f"b{n}", rows.sum(0))):
                    speed[key] = 0.9 * speed[key] + gradient.reshape(w[key].shape) + 1e-3 * w[key]
                    w[key] -= 0.05 * (1 - epoch / epochs) * speed[key]
    return w


def main() -> None:
    digits = load_digits()
    pixels = (digits.data / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(pixels, digits.target, test_size=500, random_state=0)
    np.save(HERE / "digits_inputs.npy", x)
    np.savez_compressed(HERE / "digits_test.npz", pixels=x_test, labels=y_test)

    save_dense(
        "digits_sigmoid", MLPClassifier((256, 128), "logistic", max_iter=400, random_state=0).fit(x, y), "Sigmoid"
    )

    sparse = MLPClassifier((128, 64), alpha=0.3, max_iter=600, random_state=0).fit(x, y)
    threshold = np.quantile(np.abs(np.concatenate([w.ravel() for w in sparse.coefs_])), 0.7)
    for w in sparse.coefs_:
        w[np.abs(w) < threshold] = 0
    save_dense("digits_sparse", sparse, "Relu")

    body = """[conv1] h1 = Conv<pads=[1,1,1,1]>(pixels, w0, b0) a1 = Relu(h1)
        [conv2] h2 = Conv<pads=[1,1,1,1]>(a1, w1, b1) a2 = Relu(h2)
        pooled = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a2) flat = Flatten(pooled)
        [classes] logits = Gemm<transB=1>(flat, w2, b2)"""
    save("digits_cnn", "1,8,8", body, train_cnn(x, y))


if __name__ == "__main__":
    main()
