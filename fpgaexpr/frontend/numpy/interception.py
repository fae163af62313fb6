"""Lets a traced function call SciPy or `np.array`, which would turn a tensor into a plain array.

Those do not follow the protocol `__array_function__`. So while a function is traced, each name that
stands for one of them is bound to a wrapper. The wrapper traces a call on tensors and passes any
other on, so other threads see no difference.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import PurePath
from typing import Any

import numpy as np

from ..boundary import is_user_code
from ..tracer import Tracer
from .scipy_functions import UNDISPATCHED
from .signals import Function
from .tensor import ComplexTensor, call_layer


@contextmanager
def intercepting(function: Callable[..., Any]) -> Iterator[None]:
    """Trace those calls in the body of a `with` block, under any name that the user gave them.

    Only modules that are loaded count, so `function` must already have run once.
    """
    wrappers = {id(f): _wrap_constructor(f, copies=f is np.array) for f in (np.array, np.asarray)}
    for module in UNDISPATCHED.keys() & sys.modules.keys():
        for name, layer in UNDISPATCHED[module].items():
            original = getattr(sys.modules[module], name)
            wrappers[id(original)] = _wrap(original, name, layer)
    with ExitStack() as undo:
        for value, rebind in _bindings(function, wrappers):
            rebind(wrappers[id(value)])
            undo.callback(rebind, value)
        yield


def _wrap(original: Function, name: str, layer: Function) -> Function:
    @wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        given = (*args, *options.values())
        if any(isinstance(value, Tracer | ComplexTensor) for value in given):
            return call_layer(name, layer, args, options)
        return original(*args, **options)

    return wrapper


def _wrap_constructor(original: Function, copies: bool) -> Function:
    """Wrap `np.array` or `np.asarray`. A library that calls one still gets a plain array."""

    @wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        is_plain_call = len(args) in (1, 2) and options.keys() <= {"dtype"}
        if not (is_plain_call and _is_users(sys._getframe(1).f_globals) and _is_traced(args[0])):
            return original(*args, **options)
        joined, dtype = _stack_nested(args[0]), args[1] if args[1:] else options.get("dtype")
        if dtype is not None and np.dtype(dtype) != joined.dtype:
            return joined.astype(dtype)
        return np.copy(joined) if copies else joined

    return wrapper


def _is_traced(value: Any) -> bool:
    """Return whether a value depends on an input, or is a nested list with a member that does."""
    if isinstance(value, list | tuple):
        return any(map(_is_traced, value))
    return isinstance(value, ComplexTensor) or (isinstance(value, Tracer) and not value.is_constant)


def _stack_nested(value: Any) -> Any:
    return np.stack([*map(_stack_nested, value)]) if isinstance(value, list | tuple) else value


def _bindings(
    function: Callable[..., Any], wanted: dict[int, Function]
) -> Iterator[tuple[object, Callable[[object], None]]]:
    """Yield each variable that holds a wanted object, as its value and the means to change it.

    The variables are those of the libraries' public modules and of the user's, and those that the
    function closes over, directly or through other functions.
    """
    namespaces = [
        vars(module)
        for name, module in list(sys.modules.items())
        if inspect.ismodule(module)
        and (name in (*UNDISPATCHED, "numpy") or _is_users(vars(module)))
    ]
    functions = [getattr(function, "__func__", function)]
    for inner in functions:  # the list grows as closures are found
        namespaces.append(getattr(inner, "__globals__", {}))
        for cell in getattr(inner, "__closure__", None) or ():
            try:
                value = cell.cell_contents
            except ValueError:  # the variable has not been assigned
                continue
            if id(value) in wanted:
                yield value, partial(setattr, cell, "cell_contents")
            elif inspect.isfunction(value) and value not in functions:
                functions.append(value)
    for namespace in namespaces:
        for name in [name for name, value in list(namespace.items()) if id(value) in wanted]:
            yield namespace[name], partial(namespace.__setitem__, name)


def _is_users(namespace: dict[str, Any]) -> bool:
    """Return whether a module's namespace is that of a notebook or of a file of the user's."""
    return is_user_code(PurePath(str(namespace.get("__file__") or "")))
