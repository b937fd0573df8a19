"""jaxuq tells you when not to trust your network."""

from jaxuq import extend, metrics
from jaxuq._active.selection import select
from jaxuq._baselines.confidence import (
    confidence_uncertainty,
    confidence_uncertainty_from_logits,
)
from jaxuq._baselines.sampling import Votes, ensemble, init_ensemble, mc_dropout
from jaxuq._capture import capture, list_layers, pool, tap
from jaxuq._core.checks import OTHER
from jaxuq._core.types import Activations, InputError, InputWarning
from jaxuq._detector.accuracy import AccuracyEstimate
from jaxuq._detector.assessment import Assessment, Reason, assess, label_set
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Verdict
from jaxuq._detector.fitting import fit, fit_batches
from jaxuq._detector.intervals.ends import interval
from jaxuq._detector.scoring import (
    accept,
    explain,
    guard,
    log_density,
    p_value,
    score,
)
from jaxuq._detector.splitting import fit_and_calibrate
from jaxuq._io.loading import ActivationFile, load_activations, load_arrays
from jaxuq._io.storage import load, load_metadata, save
from jaxuq._methods import (
    FDBD,
    GEN,
    SIRC,
    Combined,
    Energy,
    Entropy,
    GaussianMixture,
    LatentDistances,
    LatentGaussian,
    LatentMultiLabel,
    LatentNeighbors,
    LatentRegression,
    LatentSubspaces,
    Mahalanobis,
    Margin,
    MaxSoftmax,
    NearestNeighbors,
    NNGuide,
    Probe,
    TrustScore,
    ViM,
)
from jaxuq._monitor.observing import judge, observe
from jaxuq._monitor.watching import Monitor, watch
from jaxuq._numerics.ramp import smoothstep
from jaxuq._review.estimation import estimate_accuracy
from jaxuq._review.reviewing import Review, review
from jaxuq._review.updating import update
from jaxuq._traffic.adapting import adapt
from jaxuq._traffic.clusters import Cluster, discover
from jaxuq._traffic.similar import nearest

__version__ = "0.4.0"

__all__ = [
    "FDBD",
    "GEN",
    "OTHER",
    "SIRC",
    "AccuracyEstimate",
    "ActivationFile",
    "Activations",
    "Assessment",
    "Cluster",
    "Combined",
    "Detector",
    "Energy",
    "Entropy",
    "GaussianMixture",
    "InputError",
    "InputWarning",
    "LatentDistances",
    "LatentGaussian",
    "LatentMultiLabel",
    "LatentNeighbors",
    "LatentRegression",
    "LatentSubspaces",
    "Mahalanobis",
    "Margin",
    "MaxSoftmax",
    "Monitor",
    "NNGuide",
    "NearestNeighbors",
    "Probe",
    "Reason",
    "Review",
    "TrustScore",
    "Verdict",
    "ViM",
    "Votes",
    "accept",
    "adapt",
    "assess",
    "calibrate",
    "capture",
    "confidence_uncertainty",
    "confidence_uncertainty_from_logits",
    "discover",
    "ensemble",
    "estimate_accuracy",
    "explain",
    "extend",
    "fit",
    "fit_and_calibrate",
    "fit_batches",
    "guard",
    "init_ensemble",
    "interval",
    "judge",
    "label_set",
    "list_layers",
    "load",
    "load_activations",
    "load_arrays",
    "load_metadata",
    "log_density",
    "mc_dropout",
    "metrics",
    "nearest",
    "observe",
    "p_value",
    "pool",
    "review",
    "save",
    "score",
    "select",
    "smoothstep",
    "tap",
    "update",
    "watch",
]
