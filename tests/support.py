"""Seeded rows, and the paper's method written out in float64 SciPy."""

from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxuq
from jaxuq._kinds.synthetic import blobs, curve  # noqa: F401

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "stored"

METHODS = {
    "latent": jaxuq.LatentGaussian(),
    "shared": jaxuq.LatentGaussian(covariance="shared"),
    "softmax": jaxuq.MaxSoftmax(),
    "subspaces": jaxuq.LatentSubspaces(patches=4, rows=3000),
    "distances": jaxuq.LatentDistances(patches=4, rows=3000),
    "neighbors": jaxuq.LatentNeighbors(rows=1000),
    "margin": jaxuq.Margin(),
    "entropy": jaxuq.Entropy(),
    "energy": jaxuq.Energy(),
    "mahalanobis": jaxuq.Mahalanobis(normalize=True),
    "relative": jaxuq.Mahalanobis(relative=True),
    "knn": jaxuq.NearestNeighbors(5, rows=300),
    "trust": jaxuq.TrustScore(rows=300),
    "vim": jaxuq.ViM(),
    "nnguide": jaxuq.NNGuide(rows=300),
    "fdbd": jaxuq.FDBD(),
    "gen": jaxuq.GEN(),
    "sirc": jaxuq.SIRC(),
    "mixture": jaxuq.GaussianMixture(2, dimensions=8),
    "combined": jaxuq.Combined([jaxuq.Mahalanobis(layers=["a"]), jaxuq.Margin()]),
}
# A method of each way to fit: in two passes, on a sample, and not at all.
KINDS = "latent", "knn", "softmax"


def each_method(*usual):
    """Every name in `METHODS`. All but the `usual` ones are left to the slow set."""
    return [
        pytest.param(name, marks=[] if name in usual else [pytest.mark.slow])
        for name in METHODS
    ]


def guarded(detector):
    """The detector, calibrated if its method has no threshold of its own."""
    if detector.method.bounded:
        return detector
    return jaxuq.calibrate(detector, blobs(seed=3)[0])


def copied(rows):
    return jax.tree.map(np.array, rows)


def joint_score(joint, squared, support):
    """The soft minimum of minus the log `squared` distance and a line in `support`."""
    gains, offsets = np.asarray(joint, np.float64)
    near = offsets[1] - np.log(squared + 1e-3)
    return -np.logaddexp(-near, -gains[2] * np.asarray(support) - offsets[2])


def ramp(t):
    t = np.clip(np.asarray(t, np.float64), 0, 1)
    with np.errstate(divide="ignore"):
        return (1 + np.tanh((np.pi * t - 1) / (2 * np.sqrt(t * (1 - t))))) / 2


class Reference:
    """`normals[layer][k]` and the log-densities `fitted[layer][k]` of its own rows."""

    def __init__(self, train, labels, method):
        self.method, self.normals, self.fitted = method, {}, {}
        right = np.asarray(train.logits).argmax(1) == labels
        for name, layer in train.layers.items():
            groups = [
                np.asarray(layer, np.float64)[right & (labels == k)]
                for k in range(train.logits.shape[1])
            ]
            pooled = np.concatenate([rows - rows.mean(0) for rows in groups])
            self.normals[name] = [
                self._normal(rows, pooled if method.covariance == "shared" else rows)
                for rows in groups
            ]
            pairs = zip(self.normals[name], groups, strict=True)
            self.fitted[name] = [normal.logpdf(rows) for normal, rows in pairs]

    def _normal(self, rows, spread):
        covariance = np.cov(spread, rowvar=False, bias=True)
        variance = np.diag(covariance)
        median = np.quantile(variance[variance > 0], 0.5, method="higher")
        ridge = self.method.ridge * np.where(variance > 0, variance, median)
        return multivariate_normal(rows.mean(0), covariance + np.diag(ridge))

    def log_density(self, rows):
        return {
            name: np.stack([normal.logpdf(rows.layers[name]) for normal in normals], 1)
            for name, normals in self.normals.items()
        }

    def positions(self, rows):
        predicted, found = rows.logits.argmax(1), {}
        pair = self.method.alpha, self.method.beta
        for name, every in self.log_density(rows).items():
            bounds = np.array([np.percentile(x, pair) for x in self.fitted[name]])
            low, high = bounds[predicted].T
            found[name] = (every[np.arange(len(every)), predicted] - low) / (high - low)
        return found

    def score(self, rows):
        return np.prod([ramp(t) for t in self.positions(rows).values()], axis=0)


def pictures(rows, seed, classes=4):
    """Noisy 6 x 6 images of a few fixed patterns, which a tiny network soon learns."""
    patterns = np.random.default_rng(5).random((classes, 6, 6)) > 0.5
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    images = 140 * patterns[labels] + random.normal(50, 70, (rows, 6, 6))
    return images.clip(0, 255).astype(np.uint8), labels.astype(np.uint8)


def tiny_language_model():
    """Random parameters for `smollm`: 2 blocks, 16 wide, and 512 tokens."""
    random = np.random.default_rng(0)
    shapes = {
        "query": (16, 256),
        "key": (16, 128),
        "value": (16, 128),
        "mix": (256, 16),
    }
    shapes |= dict.fromkeys(["gate", "expand", "contract"], (16, 16))
    blocks = {k: random.normal(size=(2, *x)) / x[0] ** 0.5 for k, x in shapes.items()}
    blocks |= dict.fromkeys(["norm1", "norm2"], np.ones((2, 16)))
    words = random.normal(size=(512, 16)) / 4
    params = {"words": words, "blocks": blocks, "norm": np.ones(16)}
    return jax.tree.map(jax.numpy.float32, params)
