"""Records one real call of a model as a module that torch.export accepts.

torch.export runs a model on tensors that hold no data. That rules out TorchScript, quantised
tensors, and code that reads a stored number, as a `FakeQuantize` does. Here the model runs on real
tensors, and every operator that reaches torch's dispatcher is written down. A *traced* tensor is
one that depends on an input, and any read of its values from outside torch is refused.
"""

from __future__ import annotations

import copy
import re
import traceback
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.jit._fuser import optimized_execution
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..values import Unsupported
from .call import bind_arguments
from .failures import stack_text
from .graph import DATA_DEPENDENT_SIZE, tensors_in
from .kernels import PlannedCall, aten, fake_quantiser, float_form, plan, quantiser_of
from .quantised import DYNAMIC, DYNAMIC_HELP

_BRANCH = (
    "branches on a traced value",
    "compute both sides and choose with torch.where, and drop any assert on values",
)
_NUMBER = (
    "turns a traced value into a Python number",
    "drop .item(), float() and int(), and use torch's functions in place of math's",
)
_ARRAY = (
    "takes a traced value out of torch",
    "drop .numpy() and .tolist(); use torch's functions, and torch.stack in place of torch.tensor",
)

# The operators, and the Python functions, that give a tensor's values as something else.
_READING_OPERATORS = {
    **dict.fromkeys(["is_nonzero", "equal", "allclose"], _BRANCH),
    **dict.fromkeys(["item", "_local_scalar_dense"], _NUMBER),
    **dict.fromkeys(
        ["nonzero", "nonzero_numpy", "masked_select", "argwhere", "_unique2"], DATA_DEPENDENT_SIZE
    ),
}
_READING_FUNCTIONS = {"numpy", "tolist", "__array__", "__dlpack__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}  # these read the tensors inside a list
# The results of these lie on their input's grid. Quantising them again changes no value, and lets
# the next layer compute on codes, as it does once the model is converted.
_KEEPS_GRID = re.compile(r"relu_?|max_pool\dd")
# TorchScript fills what these return without the dispatcher, so it is taken as a constant.
_ALLOCATORS = {"empty", "lift_fresh"}
_NUDGE = 1e-3


def record(model: nn.Module, arguments: tuple[Any, ...], names: Sequence[str]) -> fx.GraphModule:
    """Return a module of ATen operators that does what the model does, and leave the model alone.

    It takes the tensors in `arguments`, under the given names, and returns a flat tuple.
    """

    def run(inputs: tuple[Any, ...], states: Collection[str]) -> _Recorder:
        recorder = _Recorder(copy.deepcopy(model), states)
        recorder.run(copy.deepcopy(inputs), names)
        return recorder

    first = run(arguments, ())
    if first.states:  # what is computed from a buffer that changes is no constant after all
        first = run(arguments, first.states)
    # Compiled code can read a tensor unseen. What it read then shows as a constant that differs.
    second = run(pytree.tree_map_only(Tensor, _nudge, arguments), first.states)
    pairs = zip(first.constants.values(), second.constants.values(), strict=True)
    same = partial(torch.allclose, atol=0, equal_nan=True)
    if str(first.graph) != str(second.graph) or not all(same(*pair) for pair in pairs):
        raise Unsupported(f"{_ARRAY[0]}, or draws random numbers outside it", _ARRAY[1])
    return fx.GraphModule(first.constants, first.graph)


def _nudge(x: Tensor) -> Tensor:
    """Move reals a little: well beyond rounding, but not so far that a cast gives another index."""
    return x + (1 + x.abs()) * _NUDGE if x.is_floating_point() else x


def _memory(tensor: Tensor) -> int:
    """Identify the memory that a tensor shares with its views."""
    return int(tensor.untyped_storage()._cdata)


def _view(tensor: Tensor) -> tuple[Any, ...]:
    """Identify a tensor by the elements that it covers, since one may have several objects."""
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Recorder(TorchDispatchMode):
    """Builds the graph of one call. `states` names the buffers that are known to change."""

    def __init__(self, model: nn.Module, states: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.states, self.graph = model, set(states), fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self._failure: Exception | None = None  # the last that an operator raised
        self._parts, self._buffers = dict(model.named_modules()), dict(model.named_buffers())
        stored = {**dict(model.named_parameters()), **self._buffers}
        self._names = {_view(tensor): name for name, tensor in stored.items()}
        self._parameters = {_memory(tensor) for tensor in model.parameters()}
        self._traced = {_memory(self._buffers[name]) for name in states}
        self._nodes: dict[tuple[Any, ...], fx.Node] = {}
        self._alive: list[Tensor] = []  # kept, so that no new tensor reuses their memory
        self._grids: dict[int, PlannedCall] = {}  # by memory, the fake quantiser that last wrote it
        self._modules: list[str] = [""]  # the paths of the modules that are running
        self._name_counts = Counter(list(stored))
        self._origin: dict[str, Any] = {}  # of the operator in hand, as `graph.py` reads it

    def run(self, arguments: tuple[Any, ...], names: Sequence[str]) -> None:
        """Call the model, and complete the graph."""
        for name, tensor in zip(names, tensors_in(arguments), strict=True):
            self._bind(tensor, self.graph.placeholder(name), traced=True)
        for path, part in self._parts.items():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(self._enter, path))
                part.register_forward_hook(self._leave)
        # Inference mode shows operators whole, before autograd would decompose them.
        with torch.inference_mode(), optimized_execution(False):
            try:
                with _ReadGuard(self), self:
                    results = self.model(*arguments)
            except RuntimeError as error:  # TorchScript wraps an exception, and adds its own lines
                if self._failure is None or self._failure is error:
                    raise
                raise self._failure from error
            outputs = [self._graph_form(plan(aten.clone.default, y)) for y in tensors_in(results)]
            for name, now in self.model.named_buffers():
                if name in self._buffers and _view(now) != _view(self._buffers[name]):
                    self.states.add(name)  # it was assigned a new tensor
                    self._graph_form(plan(aten.copy_.default, self._buffers[name], now))
        self.graph.output(tuple(outputs))

    def _enter(self, path: str, *_: Any) -> None:
        self._modules.append(path)

    def _leave(self, *_: Any) -> None:
        self._modules.pop()

    def is_traced(self, tree: Any) -> bool:
        """Return whether any tensor in nested containers depends on an input or a state."""
        return any(_memory(tensor) in self._traced for tensor in tensors_in(tree))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._record(operator, args, kwargs or {})
        except Exception as error:
            self._failure = error
            raise

    def _record(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run one operator, add it to the graph, and return its result."""
        name, call = operator.overloadpacket.__name__, bind_arguments(operator, args, kwargs)
        traced = self.is_traced(call)
        if traced and name in _READING_OPERATORS:
            is_condition = name == "item" and args[0].dtype == torch.bool  # as TorchScript's `if`
            raise Unsupported(*(_BRANCH if is_condition else _READING_OPERATORS[name]))
        if name == "index" and self.is_traced(
            [i for i in tensors_in(args[1]) if i.dtype == torch.bool]
        ):
            raise Unsupported(*DATA_DEPENDENT_SIZE)
        if "quant" in name and self.is_traced([call.get("scale"), call.get("zero_point")]):
            raise Unsupported(DYNAMIC, DYNAMIC_HELP)
        self._note_origin(call)
        if "fake_quant" in name and "quant_min" in call:
            return self._record_fake_quantiser(name, call, operator(*args, **kwargs))
        changes_shape = torch.Tag.inplace_view in operator.tags
        written = [] if changes_shape else _written_by(operator, call)
        if name in _ALLOCATORS or (not traced and self._parameters & {*map(_memory, written)}):
            return self._run_unrecorded(operator, args, kwargs, written)

        # The graph must take the arguments as they are before the operator writes to any.
        if form := float_form(operator, call):
            node = self._graph_form(form)
        else:  # a change of shape in place would also change every other name for those elements
            function = getattr(aten, name.removesuffix("_")) if changes_shape else operator
            node = self._emit(function, *self._graph_form((tuple(args), dict(kwargs))))
        result = operator(*args, **kwargs)
        grid = self._grids.get(_memory(args[0])) if _KEEPS_GRID.fullmatch(name) else None
        for tensor in written:
            self._grids.pop(_memory(tensor), None)
            self._traced.update([_memory(tensor)] if traced else [])
            self.states.update(k for k, v in self._buffers.items() if _memory(v) == _memory(tensor))
        if grid:
            self._grids[_memory(result)] = grid
            rounded = plan(grid.function, node, *grid.arguments[1:])
            self._bind(result, self._graph_form(_stored_in(written, rounded)), traced)
        elif isinstance(result, Tensor):
            self._bind_result(result, node, call, traced, bool(written))
        elif tensors_in(result):
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    item = self._emit(getitem, (node, position), {})
                    self._bind_result(part, item, call, traced, False)
        else:  # such as a size, or a stored number that the model reads
            if not written:
                self.graph.erase_node(node)
        return result

    def _bind_result(
        self, result: Tensor, node: fx.Node, call: dict[str, Any], traced: bool, in_place: bool
    ) -> None:
        """Make `node` stand for a result, after the rounding that a quantised one has had."""
        sources = [tensor for tensor in tensors_in(call) if _memory(tensor) == _memory(result)]
        is_view = bool(sources) and not in_place and "inplace" not in call
        if result.is_quantized and not is_view:
            if not traced:  # a weight, whose codes must be torch's own
                self._nodes.pop(_view(result), None)
                return
            node = self._graph_form(_stored_in(sources, quantiser_of(result, node)))
        self._bind(result, node, traced)

    def _record_fake_quantiser(self, name: str, call: dict[str, Any], result: Any) -> Any:
        """Record any of torch's fake quantisers, which has just run, in its plain form."""
        y, traced = tensors_in(result)[0], self.is_traced(call["self"])
        # Whether a weight rounds up can depend on its last bit, so take what torch made of it.
        x = call["self"] if traced else self._constant(y, "weight")
        quantiser = fake_quantiser(name, call, x)
        if quantiser.function is aten.fake_quantize_per_tensor_affine.default:
            self._grids[_memory(y)] = quantiser
        self._bind(y, self._graph_form(quantiser), traced)
        return result

    def _run_unrecorded(self, operator: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """Run an operator that makes or changes a constant, as when a model clips its weights."""
        result = operator(*args, **kwargs)
        if operator.overloadpacket is aten.empty:
            result.zero_()
        changed = {*map(_memory, written)}
        self._nodes = {view: node for view, node in self._nodes.items() if view[0] not in changed}
        return result

    def _note_origin(self, call: dict[str, Any]) -> None:
        """Note which layer and source line the operator in hand belongs to.

        TorchScript and flattened graphs run no module's hooks, so there a weight gives the layer.
        """
        path = self._modules[-1]
        weights = [self._names.get(_view(tensor), "") for tensor in tensors_in(call)]
        owners = [name.rpartition(".")[0] for name in weights if name.endswith(".weight")]
        part = self._parts[path]
        if owners and isinstance(part, torch.jit.ScriptModule | fx.GraphModule):
            path, part = owners[0], self._parts[owners[0]]
        kind = f"{type(part).__module__}.{getattr(part, 'original_name', type(part).__name__)}"
        inner_first = traceback.walk_stack(None)
        frames = [*takewhile(lambda frame: frame[0].f_code is not self.run.__code__, inner_first)]
        self._origin = {
            "nn_module_stack": {path: (path, kind)},
            "stack_trace": stack_text(frames[::-1]),
        }

    def _bind(self, tensor: Tensor, node: fx.Node, traced: bool) -> None:
        self._nodes[_view(tensor)] = node
        self._alive.append(tensor)
        if traced:
            self._traced.add(_memory(tensor))

    def _emit(self, function: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.call_function(function, args, kwargs)
        node.meta["custom"] = self._origin
        return node

    def _graph_form(self, value: Any) -> Any:
        """Return a value with nodes in place of its tensors and planned calls, adding new ones."""
        if isinstance(value, PlannedCall):
            return self._emit(value.function, self._graph_form(value.arguments), {})
        if not isinstance(value, Tensor):
            return pytree.tree_map_only(Tensor | PlannedCall, self._graph_form, value)
        if _view(value) not in self._nodes:
            if self.is_traced(value) and _view(value) not in self._names:
                raise Unsupported(*_ARRAY)
            self._bind(
                value, self._constant(value, "weight" if value.is_quantized else "table"), False
            )
        return self._nodes[_view(value)]

    def _constant(self, tensor: Tensor, role: str) -> Any:
        """Add a tensor's present values to the graph, under its name in the model if it has one."""
        stored = self._names.get(_view(tensor))
        name = stored or f"{self._modules[-1]}.{role}".lstrip(".")
        if not stored or stored in self.constants:
            self._name_counts[name] += 1
            name = f"{name}_{self._name_counts[name]}"
        with torch.inference_mode(False):
            self.constants[name] = (
                tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().clone()
            )
        node = self.graph.get_attr(name)
        if tensor.is_quantized and tensor.qscheme() != torch.per_channel_affine_float_qparams:
            return self._graph_form(quantiser_of(tensor, node))
        # Only a buffer lasts from call to call, so a write to anything else must go to a copy.
        return node if stored else self._graph_form(plan(aten.clone.default, node))


def _stored_in(targets: Sequence[Tensor], value: PlannedCall) -> PlannedCall:
    """Return the call that also copies a value into an in-place target, if there is one."""
    return plan(aten.copy_.default, targets[0], value) if targets else value


def _written_by(operator: Any, call: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that an operator writes to."""
    marked = [a for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([call[argument.name] for argument in marked])


class _ReadGuard(TorchFunctionMode):
    """Refuses the reads of traced tensors that never reach the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        lists = [x for x in args if isinstance(x, list | tuple)] if name in _CONSTRUCTORS else []
        if self._recorder.is_traced(args[0] if name in _READING_FUNCTIONS else lists):
            raise Unsupported(*_ARRAY)
        return function(*args, **(kwargs or {}))
