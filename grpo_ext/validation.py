"""Bounded value types, user-facing errors, and checks whose errors name the cause and the remedy."""

import difflib
import os
import re
import sysconfig
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

# pydantic would read True as 1.
_REJECT_BOOL = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)

Count = Annotated[int, Field(ge=1), _REJECT_BOOL]
Index = Annotated[int, Field(ge=0), _REJECT_BOOL]
Seed = Annotated[int, Field(ge=0, lt=2**31), _REJECT_BOOL]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _REJECT_BOOL]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _REJECT_BOOL]
NonPositive = Annotated[float, Field(le=0, allow_inf_nan=False), _REJECT_BOOL]
Finite = Annotated[float, Field(allow_inf_nan=False), _REJECT_BOOL]
Share = Annotated[float, Field(ge=0, le=1), _REJECT_BOOL]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NEWLINE_ESCAPE = re.compile(r"(?<!\\)\\n(?!(?:e|eq|eg|u|i|ot|otin|abla|leq|geq|mid|ewline|exists)(?![A-Za-z]))")


class InputError(ValueError):
    """A setting or a data file that the user has to change. The command line prints it without a traceback."""


class TrainingStoppedError(RuntimeError):
    """Training cannot continue. Every process raises it at the same point, and the command line prints it."""


class DivergenceError(FloatingPointError):
    """The model's weights produce NaN logits, so they are not saved."""

    def __str__(self) -> str:
        return "The model's logits are NaN: it has diverged. Try a lower learning_rate."


def make_unknown_name_error(kind: str, name: str, valid_names: Collection[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, with the closest valid name as a suggestion."""
    # `lr_scheduler_type` should find `trainer.lr_scheduler_type` before any name that is merely spelled alike.
    same_leaf_names = [option for option in valid_names if option.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = difflib.get_close_matches(name, same_leaf_names or valid_names, n=1, cutoff=0)[0]
    choices = f" Choices: {', '.join(sorted(valid_names))}." if len(valid_names) <= 12 else ""
    return InputError(f"Unknown {kind} '{name}'. Did you mean '{nearest}'?{choices}")


def describe_user_error(error: Exception) -> str:
    """Return the type and message of `error`, with the location of its innermost frame in the user's code."""
    library_prefixes = ("<", str(Path(__file__).parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(library_prefixes)
    ]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def escape_control_characters(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not interpret them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def make_hub_token_error() -> InputError:
    return InputError(
        "A Hub token among the settings would be saved with the run; set HF_TOKEN or run `hf auth login`."
    )


def check_no_password(url: str) -> None:
    if re.search(r"://[^/@]*:[^/@]*@|://.*\?.*=", url):
        raise InputError(
            "A password or token in a URL would be saved with the run. Give credentials through the environment, or "
            "fsspec's own configuration."
        )


def check_writable_directory(directory: Path, key: str = "output_dir") -> None:
    absolute_path = directory.expanduser().absolute()
    ancestor = next(path for path in (absolute_path, *absolute_path.parents) if os.path.lexists(path))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise InputError(f"{directory} cannot be used: {ancestor} is not a directory that you can write to. Set {key}.")


def check_choice(kind: str, name: str, valid_names: Collection[str]) -> None:
    if name not in valid_names:
        raise make_unknown_name_error(kind, str(name), valid_names)


def check_source_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise InputError(f"The source name {name!r} is invalid; use only letters, digits, '_' and '-'.")


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`, or raise `InputError` for the setting `name`."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise make_invalid_value_error(name, value, error.errors()[0]["msg"]) from None


def make_invalid_value_error(name: str, value: Any, pydantic_reason: str) -> InputError:
    return InputError(f"{name}={value!r} is invalid: {pydantic_reason.replace('Input', 'it')}.")


def unescape_newlines(text: str) -> str:
    r"""Return `text` with a line break for each `\n`, which a shell passes as two characters. LaTeX's `\neq` stays."""
    return _NEWLINE_ESCAPE.sub("\n", text)
