"""Temporary replacement of a module's `forward`. The module itself stays, as optimizers and DDP hold its parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn


def is_unpatched_module(module: nn.Module, module_type: type) -> bool:
    """Return whether `module` is exactly a `module_type` with its class's `forward`.

    Subclasses (quantized layers) and instances with a replaced `forward` (device hooks) must keep their behavior.
    """
    return type(module) is module_type and "forward" not in vars(module)


def patch_forwards(forwards: Mapping[nn.Module, Callable]) -> AbstractContextManager[None]:
    return set_attributes({module: {"forward": forward} for module, forward in forwards.items()})


@contextmanager
def set_attributes(attributes: Mapping[nn.Module, Mapping[str, Any]]) -> Iterator[None]:
    """Give each module its instance `attributes` inside this context, and then restore the previous ones."""
    previous = {
        module: {name: vars(module)[name] for name in values if name in vars(module)}
        for module, values in attributes.items()
    }
    try:
        for module, values in attributes.items():
            vars(module).update(values)
        yield
    finally:
        for module, values in attributes.items():
            for name in values:
                vars(module).pop(name, None)
            vars(module).update(previous[module])
