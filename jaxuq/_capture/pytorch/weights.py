"""The fingerprint of a module's weights, which may change between its passes."""

from collections.abc import Collection, Hashable

import torch

from jaxuq._capture import provenance
from jaxuq._core.types import native
from jaxuq._data.origin import weights
from jaxuq._data.origin.weights import Fingerprint

_SPOT_CHECKS = 4


def named(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, each once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _stamp(x: torch.Tensor) -> Hashable:
    """A cheap sign of change. It has a few values, since `.data` keeps the version."""
    version = None if x.is_inference() else x._version
    flat = x.detach().reshape(-1)
    spots = flat[:: max(len(flat) // _SPOT_CHECKS - 1, 1)]
    return x.data_ptr(), x.shape, x.dtype, version, native(spots).tobytes()


class Fingerprinter:
    """Fingerprints a module, and reads again only the tensors that have changed."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._known: dict[str, tuple[Hashable, Fingerprint | None]] = {}

    def __call__(self, used: Collection[str]) -> Fingerprint | None:
        """`used` names the tensors that the pass reads. None if there are no such."""
        saved, parts = self._module.state_dict(keep_vars=True), []
        for name, x in named(self._module).items():
            if x.layout != torch.strided or x.is_meta or x.is_quantized:
                continue
            stamp, known = _stamp(x), self._known.get(name)
            if known is None or known[0] != stamp:
                self._known[name] = known = stamp, provenance.of_weights([native(x)])
            if (found := known[1]) is not None:
                # A buffer that is not saved may be a table for one length of input.
                role = weights.USED if name in saved else weights.CONSTANT
                role = role if name in used else weights.UNUSED
                parts.append(found._replace(roles=found.roles * 0 + role))
        if not any((x.roles != weights.UNUSED).any() for x in parts):
            return None
        return weights.concatenated(parts)
