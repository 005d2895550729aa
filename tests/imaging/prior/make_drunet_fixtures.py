"""Write `data/deepinv_*.npz`: the weights, input and output of narrow DeepInverse 0.5.0 models."""

from pathlib import Path

import deepinv
import numpy as np
import torch

SIGMA = 0.1
MODELS = {
    "DRUNet": (deepinv.models.DRUNet, 3, {}),
    "GSDRUNet": (deepinv.models.GSDRUNet, 3, {}),
    "DRUNet_gray": (deepinv.models.DRUNet, 1, {}),
    "GSDRUNet_gray_softplus": (deepinv.models.GSDRUNet, 1, {"act_mode": "s"}),
}

for name, (make_model, channel_count, options) in MODELS.items():
    torch.manual_seed(0)
    sizes = {"in_channels": channel_count, "out_channels": channel_count, "nc": (3, 4, 5, 6)}
    model = make_model(**sizes, nb=2, pretrained=None, **options).eval()
    # DeepInverse's initial weights are so small that the deep layers would not affect the output.
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.6 * weight[0].numel() ** -0.5)
    x = torch.rand(1, channel_count, 32, 40)
    y = model(x.clone(), SIGMA).detach()
    images = {"x": x[0].permute(1, 2, 0).numpy(), "y": y[0].permute(1, 2, 0).numpy()}
    path = Path(__file__).parent / "data" / f"deepinv_{name}.npz"
    np.savez_compressed(path, **images, **model.state_dict())
