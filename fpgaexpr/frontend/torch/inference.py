"""Makes torch.export see a module as it runs in inference, where the two differ.

Under `no_grad`, a `TransformerEncoder` skips the positions that its padding mask hides, and gives
zeros there. torch.export takes the path of training, which computes them like any other.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

_MASK = "src_key_padding_mask"


def as_in_inference(model: nn.Module, arguments: tuple[Any, ...]) -> nn.Module:
    """Return the module, or a copy of it whose encoders zero their padding as torch would."""
    if not any(isinstance(part, nn.TransformerEncoder) for part in model.modules()):
        return model
    skipping = _encoders_that_skip_padding(copy.deepcopy(model), copy.deepcopy(arguments))
    model = copy.deepcopy(model)
    for name in skipping:
        encoder = model.get_submodule(name)
        assert isinstance(encoder, nn.TransformerEncoder)
        hook = partial(_zero_padding, getattr(encoder, "mask_check", True))
        encoder.layers[-1].register_forward_hook(hook, with_kwargs=True)
    return model


def _encoders_that_skip_padding(model: nn.Module, arguments: tuple[Any, ...]) -> set[str]:
    """Return the names of the encoders that take torch's fast path on these arguments.

    That path has a dozen conditions, so this runs the model and watches. It alters the model.
    """
    found: set[str] = set()

    def unpadded(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        # The fast path also depends on the mask's values, and one that hides nothing suits it.
        if options.get(_MASK) is not None:
            options = options | {_MASK: torch.zeros_like(options[_MASK])}
        elif len(args) > 2 and args[2] is not None:
            args = (*args[:2], torch.zeros_like(args[2]), *args[3:])
        return args, options

    for name, part in model.named_modules():
        if isinstance(part, nn.TransformerEncoder):
            part.register_forward_pre_hook(unpadded, with_kwargs=True)
            part.layers[0].forward = partial(_note_if_nested, part.layers[0].forward, found, name)
    with torch.no_grad():
        model(*arguments)
    return found


def _note_if_nested(
    forward: Any, found: set[str], name: str, x: torch.Tensor, **options: Any
) -> Any:
    """Call a layer's `forward`, and add `name` to `found` if its input shows the fast path."""
    if x.is_nested:
        found.add(name)
    return forward(x, **options)


def _zero_padding(
    checks_mask: bool, _: nn.Module, __: Any, options: dict[str, Any], output: torch.Tensor
) -> torch.Tensor:
    """Zero an encoder layer's output at the padded positions. This is a forward hook."""
    if options.get(_MASK) is None or options.get("src_mask") is not None:
        return output
    hidden = options[_MASK] != 0
    if checks_mask:  # torch skips nothing unless all the padding is at the end
        has_gap = hidden[:, :-1] & ~hidden[:, 1:]
        hidden = hidden & ~has_gap.any(1, keepdim=True)
    return torch.where(hidden[..., None], 0.0, output)
