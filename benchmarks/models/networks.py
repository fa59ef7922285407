"""The models as PyTorch modules. Weights are seeded, so nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.models.model import Model


def network(model: Model) -> nn.Module:
    torch.manual_seed(0)
    return globals()[model.network](**model.options).eval()


class Adapter(nn.Module):
    """`function(inner, *inputs)` as a module, with only tensors going in and out."""

    def __init__(self, inner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(self.inner, *inputs)


def from_timm(architecture: str, side: int = 224) -> nn.Module:
    import timm

    return _with_settled_norms(timm.create_model(architecture), 4, side)


def from_torchvision(architecture: str, **options: Any) -> nn.Module:
    from torchvision.models import get_model

    return get_model(architecture, weights=None, **options)


def from_transformers(architecture: str, **config: Any) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    return AutoModel.from_config(AutoConfig.for_model(architecture, **config), dtype=torch.float32)


def masked_transformer(architecture: str, outputs: tuple[str, ...], **config: int) -> nn.Module:
    def call(inner: nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = inner(input_ids=ids, attention_mask=mask)
        return tuple(result[name] for name in outputs)

    return Adapter(from_transformers(architecture, use_cache=False, **config), call)


def whisper_encoder() -> nn.Module:
    """That of whisper-small."""
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12}
    sizes |= {"encoder_ffn_dim": 3072, "decoder_layers": 1, "decoder_attention_heads": 12}
    return Adapter(from_transformers("whisper", **sizes).encoder, _hidden_state)


def llama_prefill() -> nn.Module:
    """Half the layers of Llama-3.2-1B, without its output layer."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    return Adapter(from_transformers("llama", use_cache=False, **sizes), _hidden_state)


def diffusion_unet() -> nn.Module:
    """That of Stable Diffusion 1.5."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Adapter(unet, lambda inner, x, step, text: inner(x, step[:, 0], text).sample)


def diffusion_decoder() -> nn.Module:
    """Stable Diffusion's VAE, from latents to a 512 by 512 image."""
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    ).decoder


def segmenter(architecture: str) -> nn.Module:
    module = from_torchvision(architecture, weights_backbone=None)
    return _with_settled_norms(Adapter(module, lambda inner, x: inner(x)["out"]), 4, 128)


def detector(architecture: str, outputs: tuple[str, ...], **options: int) -> nn.Module:
    def call(inner: nn.Module, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (found,) = inner([images[0]])
        return tuple(found[name] for name in outputs)

    module = from_torchvision(architecture, weights_backbone=None, **options)
    _with_settled_norms(module.backbone, 2, 320)
    return Adapter(module, call)


def optical_flow() -> nn.Module:
    return Adapter(from_torchvision("raft_small"), lambda inner, a, b: inner(a, b)[-1])


class TextLines(nn.Module):
    """A text-line recognizer: convolutions, then two bidirectional LSTM layers over 80 columns."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after, pool in (1, 64, 2), (64, 128, 2), (128, 256, (2, 1)), (256, 512, (4, 1)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)]
        self.features = nn.Sequential(*layers)
        self.recurrent = nn.LSTM(512, 256, 2, bidirectional=True)
        self.letters = nn.Linear(512, 97)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        columns = self.features(image)[:, :, 0].permute(2, 0, 1)
        return self.letters(self.recurrent(columns)[0]).log_softmax(-1)


class UNet3d(nn.Module):
    """A 3-D U-Net of three levels."""

    def __init__(self) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            layers: list[nn.Module] = []
            for channels in before, after:
                layers.append(nn.Conv3d(channels, after, 3, padding=1))
                layers += [nn.InstanceNorm3d(after), nn.LeakyReLU()]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(block(a, b) for a, b in [(1, 16), (16, 32), (32, 64)])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (32, 16))
        self.up = nn.ModuleList(block(2 * n, n) for n in (32, 16))
        self.classes = nn.Conv3d(16, 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool3d(x, 2) if skips else x))
        for widen, block, skip in zip(self.widen, self.up, skips[1::-1], strict=True):
            x = block(torch.cat([skip, widen(x)], 1))
        return self.classes(x)


def _hidden_state(inner: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return inner(x).last_hidden_state


def _with_settled_norms(module: nn.Module, batch: int, side: int) -> nn.Module:
    """Give random weights activations of ordinary size, with no branch scaled to zero."""
    norms = [layer for layer in module.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.2, 0.6)
        nn.init.normal_(norm.bias, 0.1, 0.1)
        norm.momentum = 1.0
        norm.train()
    if norms:
        with torch.no_grad():
            module(torch.randn(batch, 3, side, side))
    return module.eval()
