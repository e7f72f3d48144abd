"""The identity of a scorer: a version for a built-in one, and a digest of its code and arguments for any other."""

import ast
import dis
import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import PurePath
from textwrap import dedent
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from grpo_ext.rewards.arguments import ORIGINAL_FUNCTION_ATTRIBUTE
from grpo_ext.rewards.local_modules import digest_imports, digest_module, is_local_file
from grpo_ext.runs.directory import compute_json_digest

# Increment a scorer's version when it can give the same completion a different score. A change in the verifier's
# verdicts increments the versions of `accuracy_reward`, `length_reward` and `cosine_reward`.
SCORER_VERSIONS = {
    "accuracy_reward": 2,
    "format_reward": 1,
    "tag_count_reward": 1,
    "length_reward": 2,
    "cosine_reward": 2,
    "repetition_penalty_reward": 1,
    "code_accuracy_reward": 1,
    "judge_reward": 1,
    "reasoning_gym_reward": 1,
    "environment_reward": 1,
    "environment_success": 1,
    "no_reward": 1,
    "lighteval": 1,
}
# Runs without `reward_history` identify a scorer by the digest of its source. These digests are version 1.
_VERSION_1_DIGESTS: dict[str, str] = {
    "17d8b20d613dca97": "accuracy_reward",
    "7edec716fa085f6e": "format_reward",
    "ed164f06f68483b5": "tag_count_reward",
    "be54aa0f781448e4": "length_reward",
    "85f881da82463c18": "cosine_reward",
    "265faa1ecd316e7c": "lighteval",
}
# Accuracy is compared without the reward settings, so a tolerance must remain in the identity.
_BUILT_IN_ARGUMENTS = re.compile(r"(?<!accuracy_reward)(@\d+)\(\w+\)")
_SOURCE_DIGEST = re.compile(r"[0-9a-f]{16}")
_MAX_DEPTH = 40
# Members of a class that are not its code. The last three change when Python first copies or inspects an instance.
_IGNORED_MEMBERS = ("__firstlineno__", "__doc__", "__slotnames__", "__annotate_func__", "__annotations_cache__")
_ORIGINAL_IDENTITIES: dict[str, str] = {}  # keyed by the identity that a stateful scorer had at the end of a run


def identify_scorer(function: Any) -> str:
    """Return the identity of the scorer `function`.

    A built-in scorer is `NAME@VERSION`, followed by a digest of any arguments. Any other scorer is `user:DIGEST`.
    """
    while hasattr(function, ORIGINAL_FUNCTION_ATTRIBUTE):
        function = getattr(function, ORIGINAL_FUNCTION_ATTRIBUTE)
    if (declared := getattr(function, "scorer_id", None)) is not None:
        return f"user:{compute_json_digest(str(declared))}"
    if (name := _get_built_in_name(function)) is not None:
        arguments = _get_closure(function) if inspect.isfunction(function) else getattr(function, "__dict__", {})
        suffix = f"({compute_json_digest(_ScorerDescriber().describe(arguments))})" if arguments else ""
        return f"{name}@{SCORER_VERSIONS[name]}{suffix}"
    identity = f"user:{compute_json_digest(_ScorerDescriber().describe_scorer(function))}"
    return _ORIGINAL_IDENTITIES.get(identity, identity)


def identify_trainer(trainer_class: type) -> str | None:
    """Return a digest of the code of `trainer_class`, or None if it is built in."""
    is_built_in = trainer_class.__module__.startswith("grpo_ext.")
    return None if is_built_in else compute_json_digest(_ScorerDescriber().describe(trainer_class))


def join_identities(identities: Sequence[str]) -> str:
    return " + ".join(identities)


def ignore_state_changes(functions: Sequence[Any], identities: Sequence[str]) -> None:
    """Make `functions` keep their `identities`, although their caches or counters changed while a run called them."""
    for function, identity in zip(functions, identities, strict=False):
        if (current := identify_scorer(function)) != identity:
            _ORIGINAL_IDENTITIES[current] = identity


def remove_built_in_arguments(identity: str) -> str:
    return _BUILT_IN_ARGUMENTS.sub(r"\1", identity)


def upgrade_identity(stored: str | None, built_in_names: Sequence[str] = ()) -> str | None:
    """Map a source digest of built-in scorers to version 1, and return any other `stored` identity unchanged.

    The digest of a sum cannot be split, so `built_in_names` lists its scorers where all are known to be built in.
    """
    if stored in _VERSION_1_DIGESTS:
        return f"{_VERSION_1_DIGESTS[stored]}@1"
    if built_in_names and (stored is None or _SOURCE_DIGEST.fullmatch(stored)):
        return join_identities([f"{name}@1" for name in built_in_names])
    return stored


def compute_source_digest(functions: Sequence[Any]) -> str | None:
    """Return the `reward_code` that a run without `reward_history` stored for `functions`.

    It covers only the user's functions. Stored runs are compared with it on resume, so the formula must not change.
    """
    sources = []
    for function in functions:
        if str(getattr(inspect.unwrap(function), "__module__", "")).partition(".")[0] not in ("grpo_ext", "trl"):
            is_wrapped = hasattr(function, ORIGINAL_FUNCTION_ATTRIBUTE)
            sources.append(_get_source(function) or ("function" if is_wrapped else type(function).__name__))
    return compute_json_digest(sources) if sources else None


def _get_built_in_name(function: Any) -> str | None:
    if type(function).__module__.startswith("trl.") and type(function).__name__ == "_RepetitionPenalty":
        return "repetition_penalty_reward"
    module = getattr(function, "__globals__", {}).get("__name__", "")  # `functools.wraps` copies `__module__`
    if module == "grpo_ext.evals.lighteval_adapter":
        return "lighteval"
    name = function.__code__.co_name if module.startswith("grpo_ext.") else None
    return name if name in SCORER_VERSIONS else None


class _ScorerDescriber:
    """Converts a scorer and what it refers to into JSON values that hold no path or memory address.

    Code in a local module is described by that module and the local modules that it imports. A script or notebook
    also holds the run's settings, so its code is described by only the functions, classes and values that it uses.
    """

    def __init__(self) -> None:
        self._stack: list[int] = []
        self._digests: dict[int, tuple[Any, str]] = {}  # the object is kept so that its ID is not reused

    def describe_scorer(self, scorer: Any) -> Any:
        """Describe `scorer` and its numeric attributes, which count as arguments even if it is a library object."""
        attributes = getattr(scorer, "__dict__", {})
        return self.describe(scorer), {name: value for name, value in attributes.items() if type(value) in (int, float)}

    def describe(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > 64:  # Python limits the digits that it converts to decimal
            return hex(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | Number | Enum | PurePath | range):
            return str(value)
        if id(value) in self._stack or len(self._stack) > _MAX_DEPTH:
            return "recursive"
        if id(value) not in self._digests:
            self._stack.append(id(value))
            self._digests[id(value)] = value, compute_json_digest(self._describe_object(value))
            self._stack.pop()
        return self._digests[id(value)][1]

    def _describe_object(self, value: Any) -> Any:
        describe = self.describe
        match value:
            case dict():
                return sorted(compute_json_digest([describe(key), describe(item)]) for key, item in list(value.items()))
            case list() | tuple():
                return list(map(describe, value))
            case set() | frozenset():
                return sorted(compute_json_digest(describe(item)) for item in list(value))
            case re.Pattern():
                return value.pattern, value.flags
            case np.ndarray():
                return describe(value.tolist()) if value.dtype == object else xxh3_64_hexdigest(value.tobytes())
            case partial():
                return describe([value.func, value.args, value.keywords])
            case MethodType():
                return describe([value.__func__, value.__self__])
            case staticmethod() | classmethod():
                return describe(value.__func__)
            case property():
                return describe(value.fget)
            case FunctionType():
                return self._describe_function(value)
            case ModuleType():
                return digest_module(vars(value)) if is_local_file(vars(value).get("__file__")) else value.__name__
            case type():
                return self._describe_class(value)
        return self._describe_instance(value)

    def _describe_function(self, function: FunctionType) -> Any:
        if (name := _get_built_in_name(function)) is not None:
            return name, SCORER_VERSIONS[name], self.describe(_get_closure(function))
        namespace, code = function.__globals__, function.__code__
        if str(namespace.get("__name__")).startswith("grpo_ext."):
            return code.co_qualname, self.describe(vars(function).get("__wrapped__"))
        closure = _select_used_values(code, "LOAD_DEREF", _get_closure(function))
        arguments = self.describe([function.__defaults__, function.__kwdefaults__, closure])
        if not _is_script(namespace):
            module = digest_module(namespace) if is_local_file(namespace["__file__"]) else namespace["__name__"]
            return code.co_qualname, _describe_code(code), arguments, module
        used = _select_used_values(code, "LOAD_GLOBAL", namespace)
        imports = digest_imports(_find_imported_names(code))
        return code.co_qualname, _describe_code(code), arguments, self.describe(used), imports

    def _describe_class(self, cls: type) -> Any:
        namespace = _get_class_namespace(cls)
        if _is_script(namespace):
            members = {name: member for name, member in vars(cls).items() if name not in _IGNORED_MEMBERS}
            return self.describe([cls.__bases__, members])
        return cls.__qualname__, digest_module(namespace) if is_local_file(namespace["__file__"]) else cls.__module__

    def _describe_instance(self, value: Any) -> Any:
        cls, attributes = type(value), dict(getattr(value, "__dict__", {}))
        namespace = _get_class_namespace(cls)
        is_record = isinstance(value, Namespace | SimpleNamespace)
        if is_record or _is_script(namespace) or is_local_file(namespace["__file__"]):
            attributes |= {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ())}
            return self.describe([cls, attributes])
        if (contents := _read_table(value)) is not None:
            return compute_json_digest(contents)
        # A library object, such as a model, client or cache, is described by the name of what it loads or wraps.
        model_name = attributes.get("name_or_path") or getattr(attributes.get("config"), "name_or_path", None)
        name = value.__name__ if inspect.isbuiltin(value) else None
        return cls.__qualname__, self.describe([name, model_name, attributes.get("__wrapped__")])


def _read_table(value: Any) -> Any:
    """Return the contents of a tensor, DataFrame, Series or Dataset, whose libraries this module does not import."""
    classes = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}
    if "torch.Tensor" in classes:
        return xxh3_64_hexdigest(value.detach().cpu().double().numpy().tobytes())
    if classes & {"pandas.DataFrame", "pandas.Series"}:
        return value.to_csv()
    return value.with_format(None)[:] if "datasets.Dataset" in classes else None


def _is_script(namespace: Mapping[str, Any]) -> bool:
    return namespace.get("__name__") in ("__main__", "__mp_main__") or "__file__" not in namespace


def _get_class_namespace(cls: type) -> Mapping[str, Any]:
    """Return the globals of the module that defines `cls`, with `__file__` set to None if the module has no file."""
    module = inspect.getmodule(cls)
    namespace = vars(module) if module is not None else {"__name__": cls.__module__}
    return namespace if "__file__" in namespace else {**namespace, "__file__": None}


def _get_closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def _get_source(code: Callable[..., Any] | CodeType) -> str | None:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return None


@cache
def _describe_code(code: CodeType) -> Any:
    """Describe `code` by its source without comments, or by its bytecode if the source is unavailable.

    The source is preferred because bytecode differs between Python versions.
    """
    if code.co_name != "<lambda>" and (source := _get_source(code)):  # a lambda's source is its full line
        with suppress(SyntaxError):
            return ast.unparse(ast.parse(dedent(source)))
    return code.co_code.hex(), code.co_names, list(map(_describe_constant, code.co_consts))


def _describe_constant(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return _describe_code(constant)
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _select_used_values(code: CodeType, operation: str, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `variables` that `code` loads with `operation`, or only the member that it reads from one.

    A scorer that reads `args.threshold` or `config["threshold"]` thus does not depend on the seed next to it.
    """
    used, instructions = (
        {},
        [instruction for instruction in _iterate_instructions(code) if instruction.opname != "EXTENDED_ARG"],
    )
    for load, second, third in zip(instructions, instructions[1:], instructions[2:] + instructions[:1], strict=False):
        if load.opname != operation or load.argval not in variables:
            continue
        value, member = variables[load.argval], second.argval
        is_subscript = second.opname == "LOAD_CONST" and (third.opname == "BINARY_SUBSCR" or third.argrepr == "[]")
        is_attribute = second.opname == "LOAD_ATTR" and not isinstance(value, ModuleType | type)
        if is_subscript and isinstance(value, dict) and isinstance(member, str) and member in value:
            used[f"{load.argval}[{member}]"] = value[member]
        elif is_attribute and member in getattr(value, "__dict__", ()):
            used[f"{load.argval}.{member}"] = vars(value)[member]
        else:
            used[load.argval] = value
    return used


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _find_operands(code: CodeType, operation: str) -> set[str]:
    return {instruction.argval for instruction in _iterate_instructions(code) if instruction.opname == operation}


def _find_imported_names(code: CodeType) -> set[str]:
    modules, members = _find_operands(code, "IMPORT_NAME"), _find_operands(code, "IMPORT_FROM")
    return modules | {f"{module}.{member}" for module in modules for member in members}
