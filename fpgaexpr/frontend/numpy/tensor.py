"""The array that a user's NumPy code sees, with operators, views and assignment."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from ...ir import Array, Layer, Shape
from ...ir.types import strides
from ..boundary import is_user_code
from ..layers import indexing
from ..layers.complex import Complex, as_complex, as_number, multiply
from ..tracer import Move, Tracer, as_tracer
from ..values import NO_LAYER, Unsupported, current_layer, in_layer
from .functions import FUNCTIONS, VIEWS
from .signals import BILINEAR, COMPLEX, LINEAR, SPECTRAL, Function


def _as_method(function: Function) -> Function:
    """Wrap one of NumPy's functions so that it binds as a method, which a builtin does not."""
    return lambda *args, **options: function(*args, **options)


class Tensor(Tracer, NDArrayOperatorsMixin):
    """A traced array. Python's operators and NumPy's functions work on it.

    `Tensor(3.4, "a")` is a recording number: an input that also holds a value, so that whatever is
    computed from it has both a `value` and a `program`.

    Recorded values never change, so an assignment points the tensor at a new value. Views behave
    as in NumPy: each remembers how it was taken from its base, and is taken again after a write.
    """

    base: tuple[Tensor, Move] | None = None  # what this is a view of, and how it was taken
    _views: tuple[weakref.ref[Tensor], ...] = ()

    def __init__(self, value: ArrayLike, name: str = "x") -> None:
        known = np.array(value, np.float64)
        super().__init__(Tracer.input(name, known.shape).source, known.shape, np.float64)
        self.as_value().known = known

    def view_by(self, move: Move) -> Self:
        """Return `move(self)` as a view, which follows later assignments to this tensor."""
        view = self.copy_of(move(Tracer.copy_of(self)))
        view.base = self, move
        self._views = (*(ref for ref in self._views if ref() is not None), weakref.ref(view))
        return view

    def _overwrite(self, elements: Tracer) -> None:
        """Replace this tensor's elements, and refresh every view of it."""
        self.source = elements.source
        for view in (ref() for ref in self._views):
            if view is not None and view.base is not None:
                view._overwrite(view.base[1](elements))

    def __getitem__(self, key: object) -> Tensor:
        """Return `self[key]`. As in NumPy, basic indexing gives a view, unless of one number."""
        with _in_operation("part"):
            result = self.view_by(lambda base: indexing.subscript(base, key))
        parts = key if isinstance(key, tuple) else (key,)
        basic = all(p is None or p is ... or isinstance(p, int | np.integer | slice) for p in parts)
        return result if basic and result.shape else Tensor.copy_of(result)

    def __setitem__(self, key: object, update: Any) -> None:
        """Assign to `self[key]`, so that this tensor's base and all its views see the change."""
        if _holds_complex(update):
            raise Unsupported("stores complex values in a real array", "give it dtype=complex")
        x = self
        with _in_operation("assign"):
            changed = indexing.scatter(x, key, as_tracer(update))
            while x.base is not None:
                # Applied to the base's positions, the move tells where each element came from.
                x, move = x.base
                positions = move(Tracer.constant(indexing.flat_positions(x))).value
                changed = indexing.scatter(x.reshape(-1), positions, changed).reshape(x.shape)
            x._overwrite(Tracer.copy_of(changed))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), args, options)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return _call(function, args, options)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        if np.issubdtype(dtype, np.complexfloating):
            return call_layer("astype", as_complex, [self], {})
        return _call(np.astype, (self, dtype), {})

    @property
    def strides(self) -> Shape:
        """Return the strides in bytes that the elements would have in row-major order."""
        return tuple(stride * self.itemsize for stride in strides(self.shape))

    itemsize = property(attrgetter("dtype.itemsize"))
    real, imag = property(lambda self: self), property(np.imag)
    conj = conjugate = _as_method(np.conjugate)

    all, any = _as_method(np.all), _as_method(np.any)
    argmax, argmin = _as_method(np.argmax), _as_method(np.argmin)
    clip, round = _as_method(np.clip), _as_method(np.round)
    copy, dot = _as_method(np.copy), _as_method(np.dot)
    cumsum, sum, prod = _as_method(np.cumsum), _as_method(np.sum), _as_method(np.prod)
    flatten, ravel = _as_method(lambda x: np.copy(x).ravel()), _as_method(np.ravel)
    max, min = _as_method(np.max), _as_method(np.min)
    mean, std, var = _as_method(np.mean), _as_method(np.std), _as_method(np.var)
    repeat, take = _as_method(np.repeat), _as_method(np.take)
    squeeze, swapaxes = _as_method(np.squeeze), _as_method(np.swapaxes)


class ComplexTensor(NDArrayOperatorsMixin):
    """A traced complex array. Its parts are tensors, so its views behave as theirs do."""

    dtype = np.dtype(np.complex128)

    def __init__(self, real: Tensor, imag: Tensor, origin: Complex | None = None) -> None:
        self._real, self._imag, self._origin = real, imag, origin

    real, imag = property(lambda self: self._real), property(lambda self: self._imag)
    shape, ndim, size = (property(attrgetter(f"_real.{n}")) for n in ("shape", "ndim", "size"))
    T = property(np.transpose)

    def as_number(self) -> Complex:
        """Return the elements for the layers, in the form that they came in if still unchanged."""
        origin, sources = self._origin, (self._real.source, self._imag.source)
        if origin is not None and (origin.real.source, origin.imag.source) == sources:
            return origin
        return Complex(Tracer.copy_of(self._real), Tracer.copy_of(self._imag))

    def __getitem__(self, key: object) -> ComplexTensor:
        return ComplexTensor(self._real[key], self._imag[key])

    def __setitem__(self, key: object, update: Any) -> None:
        self._real[key], self._imag[key] = np.copy(np.real(update)), np.copy(np.imag(update))

    def __len__(self) -> int:
        return len(self._real)

    def __iter__(self) -> Iterator[ComplexTensor]:
        return map(ComplexTensor, self._real, self._imag)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(np.asarray(self._real) + 1j * np.asarray(self._imag), dtype)

    def __complex__(self) -> complex:
        return complex(float(self._real), float(self._imag))

    def __bool__(self) -> bool:
        return bool(self._real) or bool(self._imag)

    def reshape(self, *shape: Any) -> ComplexTensor:
        return ComplexTensor(self._real.reshape(*shape), self._imag.reshape(*shape))

    def transpose(self, *order: Any) -> ComplexTensor:
        return ComplexTensor(self._real.transpose(*order), self._imag.transpose(*order))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return (
            np.copy(self) if np.issubdtype(dtype, np.complexfloating) else self._real.astype(dtype)
        )

    __array_ufunc__, __array_function__ = Tensor.__array_ufunc__, Tensor.__array_function__
    conj, conjugate, copy, dot = Tensor.conj, Tensor.conj, Tensor.copy, Tensor.dot
    flatten, ravel, mean, sum = Tensor.flatten, Tensor.ravel, Tensor.mean, Tensor.sum
    squeeze, swapaxes = Tensor.squeeze, Tensor.swapaxes


def _call(function: Function, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Trace a call of one of NumPy's functions, by its entry in `FUNCTIONS` or `VIEWS`."""
    name = function.__name__
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        name = f"{owner.__name__}.{name}"
    elif getattr(function, "__module__", None) == "numpy.linalg":
        name = f"linalg.{name}"
    if name not in FUNCTIONS and name not in VIEWS:
        help = "docs/operators.md lists the functions that can be traced"
        raise Unsupported(f"calls {name}, which is not supported", help)
    options = dict(options)
    out, dtype = options.pop("out", None), options.pop("dtype", None)
    if name in ("real", "imag") and isinstance(args[0], ComplexTensor):
        return getattr(args[0], name)
    if name not in SPECTRAL and _holds_complex([*args, *options.values()]):
        result = _call_on_complex(name, args, options)
    else:
        result = _call_on_reals(name, args, options)
    if not isinstance(result, Tensor | ComplexTensor):  # a size, a shape or a list of views
        return result
    if dtype is not None:
        result = result.astype(dtype)
    (target,) = out if isinstance(out, tuple) else (out,)
    if isinstance(target, Tensor | ComplexTensor) and target.shape:
        target[...] = result
        return target
    # `total += x` on a plain array passes it as `out`, and is sound: Python rebinds the name.
    if target is not None and target is not args[0]:
        raise Unsupported("writes a traced value into a plain array", "drop `out`")
    return result


def _call_on_reals(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if name not in VIEWS:
        return call_layer(name, FUNCTIONS[name], args, options)
    with _in_operation(name):
        return args[0].view_by(lambda x: VIEWS[name](x, *args[1:], **options))


def _call_on_complex(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Trace a call of which some operand is complex."""
    if name in COMPLEX or name in BILINEAR:
        layer = COMPLEX.get(name) or partial(multiply, product=partial(FUNCTIONS[name], **options))
        return call_layer(name, lambda *xs: layer(*map(as_number, xs)), args, {})
    if name in ("ndim", "shape", "size"):
        return _call_on_reals(name, [args[0].real, *args[1:]], options)
    if not (name in LINEAR or name in VIEWS) or np.any(options.get("constant_values", 0)):
        raise Unsupported(f"calls {name} on complex values", "take np.abs, .real or .imag first")
    count = 2 if name == "append" else 1  # of the arguments that hold elements

    def on_part(part: Function) -> Any:
        parts = [
            list(map(part, x)) if isinstance(x, list | tuple) else part(x) for x in args[:count]
        ]
        return _call_on_reals(name, [*parts, *args[count:]], options)

    real, imag = on_part(np.real), on_part(np.imag)
    return (
        [*map(ComplexTensor, real, imag)] if isinstance(real, list) else ComplexTensor(real, imag)
    )


def _holds_complex(value: Any) -> bool:
    """Return whether an argument is complex, or is a sequence with a complex member."""
    if isinstance(value, list | tuple):
        return any(map(_holds_complex, value))
    is_array = isinstance(value, np.ndarray | np.generic | ComplexTensor)
    return (
        np.issubdtype(value.dtype, np.complexfloating) if is_array else isinstance(value, complex)
    )


def call_layer(name: str, layer: Function, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a layer in place of the user's function `name`, and return its results as tensors."""

    def for_layer(value: Any) -> Any:
        return value.as_number() if isinstance(value, ComplexTensor) else value

    def for_user(value: Any) -> Any:
        if isinstance(value, Complex):
            return ComplexTensor(Tensor.copy_of(value.real), Tensor.copy_of(value.imag), value)
        return Tensor.copy_of(value) if isinstance(value, Tracer) else value

    try:
        inspect.signature(layer).bind(*args, **options)
    except TypeError as error:
        raise Unsupported(f"calls {name} in a form that is not supported ({error})") from None
    with _in_operation(name):
        result = layer(*map(for_layer, args), **{k: for_layer(v) for k, v in options.items()})
    return tuple(map(for_user, result)) if isinstance(result, tuple) else for_user(result)


def _in_operation(name: str) -> AbstractContextManager[None]:
    """Return a context that labels new stages with an operation and the user's line that calls it.

    A plain function has no layers, so each operation counts as one, unless a layer is already open.
    """
    layer, frame = current_layer(), inspect.currentframe()
    while layer is NO_LAYER and frame is not None:
        if is_user_code(path := PurePath(frame.f_code.co_filename)):
            layer = Layer(f"{name}_{frame.f_lineno}", name, f"{path.name}:{frame.f_lineno}")
        frame = frame.f_back
    return in_layer(layer)
