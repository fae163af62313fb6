"""Makes the copy of a model that is traced: on the CPU, in eval mode, and with fixed quantisers."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from ..values import Unsupported
from .call import bind_arguments
from .graph import tensors_in

# The buffers that tell a fake quantiser to go on adapting its scale. The second is a learnable's.
_OBSERVING_FLAGS = ("observer_enabled", "static_enabled")


def is_training(module: nn.Module) -> bool:
    """Return whether any part is in training mode. An exported graph's flag means nothing."""
    if _is_exported(module):
        return any(_training_flag(node) for node in module.graph.nodes)  # type: ignore[union-attr]
    return any(getattr(part, "training", False) for part in module.modules())


def is_observing(module: nn.Module) -> bool:
    """Return whether any fake quantiser would change its scale on the next call."""
    return any(flag.any() for part in module.modules() for flag in _observing_flags(part)[-1:])


def take_snapshot(module: nn.Module) -> nn.Module:
    """Return a deep copy of a module that is ready for inference."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise Unsupported("has weights with no values yet", "train it, or load its weights, first")
    # Tensors that a past forward pass left behind, as weight_norm does, refuse a deep copy.
    attributes = pytree.tree_leaves([vars(part) for part in module.modules()])
    copies = {id(t): t.detach().clone() for t in tensors_in(attributes) if not t.is_leaf}
    # torch.export takes no sparse tensor, such as a graph's adjacency matrix.
    copies |= {id(t): t.to_dense() for t in tensors_in(attributes) if t.layout != torch.strided}
    model = copy.deepcopy(module, copies).cpu()
    for part in model.modules():
        if _is_exported(part):
            _leave_training(part)
    model.eval()
    for name, part in model.named_modules():
        _stop_observing(name, part)
    return model


def _is_exported(module: nn.Module) -> bool:
    """Return whether a module came from torch.export, which disables its `train` and `eval`."""
    return isinstance(module, fx.GraphModule) and any(
        hasattr(node.target, "_schema") and "val" in node.meta for node in module.graph.nodes
    )


def _training_flag(node: fx.Node) -> str | None:
    """Return the name of the argument that has a dropout or a batch norm train, if one does."""
    name = getattr(node.target, "__name__", "")
    if not hasattr(node.target, "_schema") or not ("dropout" in name or "batch_norm" in name):
        return None
    call = bind_arguments(node.target, node.args, node.kwargs)
    if call.get("training") and call.get("running_mean") is not None:
        return "training"
    return "train" if call.get("train") else None


def _counts_batches(node: Any) -> bool:
    """Return whether a node is the count that a batch norm keeps while it trains."""
    is_count = node.target is torch.ops.aten.add_.Tensor and not node.users
    return is_count and str(node.args[0].target).endswith("num_batches_tracked")


def _leave_training(module: Any) -> None:
    """Put an exported graph in eval mode. Its mode was baked into the operators' arguments."""
    for node in list(module.graph.nodes):
        if flag := _training_flag(node):
            call = bind_arguments(node.target, node.args, node.kwargs)
            node.args, node.kwargs = tuple((call | {flag: False}).values()), {}
        elif _counts_batches(node):
            module.graph.erase_node(node)
    module.recompile()
    for method in ("train", "eval"):
        vars(module).pop(method, None)


def _observing_flags(part: nn.Module) -> list[torch.Tensor]:
    return [getattr(part, name) for name in _OBSERVING_FLAGS if hasattr(part, name)]


def _stop_observing(name: str, part: Any) -> None:
    """Fix a fake quantiser's scale, or make a bare observer pass its input on and do no more."""
    if flags := _observing_flags(part):
        lowest = getattr(getattr(part, "activation_post_process", None), "min_val", None)
        is_blank = lowest is not None and bool(lowest.isposinf().all())
        if is_blank and flags[-1].any() and part.fake_quant_enabled.any():
            raise Unsupported(
                f"has a quantiser, {name!r}, that has seen no data",
                "train or calibrate the prepared model first",
            )
        for flag in flags:
            flag.zero_()
    elif any(base.__name__ == "ObserverBase" for base in type(part).__mro__):  # or torchao's
        part.forward = nn.Identity().forward
