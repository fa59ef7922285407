"""The zoo's models as PyTorch modules. Weights are seeded, so nothing is downloaded."""

import torch

from benchmarks.zoo import TextModel, VisionModel


class Positional(torch.nn.Module):
    """A transformers model as a function from two tensors to a tuple of outputs."""

    def __init__(self, inner: torch.nn.Module, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.inner, self.outputs = inner, outputs

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        result = self.inner(input_ids=input_ids, attention_mask=attention_mask)
        return tuple(result[name] for name in self.outputs)


def network(model: VisionModel | TextModel) -> torch.nn.Module:
    torch.manual_seed(0)
    module = _vision(model) if isinstance(model, VisionModel) else _text(model)
    return module.eval()


def _vision(model: VisionModel) -> torch.nn.Module:
    import timm

    module = timm.create_model(model.architecture)
    _settle_batch_norms(module)
    return module


def _text(model: TextModel) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model.architecture, use_cache=False, **model.config)
    return Positional(AutoModel.from_config(config), model.outputs)


def _settle_batch_norms(module: torch.nn.Module) -> None:
    """Give random weights activations of ordinary size, with no branch scaled to zero."""
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        torch.nn.init.uniform_(norm.weight, 0.2, 0.6)
        torch.nn.init.normal_(norm.bias, 0.1, 0.1)
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            module.train()(torch.randn(4, 3, 224, 224))
