"""Writes `tests/stored/reference_dinov2.npz` with transformers' DINOv2-small.

Run it from the repository's root, where torch and transformers are installed.
"""

import numpy as np
import torch
import transformers

SIDE = 112
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

pixels = np.random.default_rng(0).integers(256, size=(2, 12, 12, 3), dtype=np.uint8)
model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
x = ((torch.tensor(pixels) / 255 - MEAN) / STD).permute(0, 3, 1, 2)
with torch.no_grad():
    out = model(torch.nn.functional.interpolate(x, SIDE, mode="bilinear"))
np.savez_compressed(
    "tests/stored/reference_dinov2.npz",
    pixels=pixels,
    side=SIDE,
    tokens=out.pooler_output.numpy(),
)
