"""The signatures of users' functions and classes."""

import inspect
import sys
from typing import Any


def get_signature(function: Any, follow_wrapped: bool = True) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # an annotation may use a name imported under TYPE_CHECKING
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def get_keyword_parameters(function: Any) -> dict[str, inspect.Parameter]:
    parameters = get_signature(function).parameters
    return {
        name: each for name, each in parameters.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def list_required_keywords(function: Any) -> list[str]:
    return [name for name, each in get_keyword_parameters(function).items() if each.default is each.empty]


def accepts_any_keyword(function: Any, follow_wrapped: bool = True) -> bool:
    return any(each.kind == each.VAR_KEYWORD for each in get_signature(function, follow_wrapped).parameters.values())
