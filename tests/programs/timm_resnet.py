"""Captures timm's ResNet-18, against timm's own features. Run by test_pytorch."""

import numpy as np
import torch

import jaxuq

if "+cpu" in torch.__version__:
    # PyPI's torchvision cannot load its compiled operators beside this build, but
    # must find these two declared. A ResNet calls neither.
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor"
        )

import timm

model = timm.create_model("resnet18.a1_in1k", pretrained=True)
forward = jaxuq.capture(model)
for shape in ((3, 3, 64, 64), (1, 3, 96, 80)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    rows = forward(x)
    assert model.training
    with torch.no_grad():
        last, maps = model.eval().forward_intermediates(x)
        features = model.forward_head(last, pre_logits=True)
        expected = {
            "maxpool": model.maxpool(maps[0]).mean((2, 3)),
            "layer3": maps[3].mean((2, 3)),
            "global_pool": features,
            "logits:input": features,
        }
        np.testing.assert_allclose(rows.logits, model(x), atol=1e-4)
    model.train()
    assert set(rows.layers) == {*expected, "input"}
    for name, layer in expected.items():
        np.testing.assert_allclose(rows.layers[name], layer, atol=1e-4)
    np.testing.assert_allclose(rows.layers["input"][:, :3], x.mean((2, 3)), atol=1e-5)
assert jaxuq.list_layers(model, inputs=x)["layer2/0/conv1"] == (1, 128, 12, 10)
