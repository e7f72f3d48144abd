"""The `schedule` setting: its validation, and its values at a step.

Each key has a list of [step, value] points. The value is linear between two points and constant after the last.
Before the first point, the setting keeps its configured value.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from grpo_ext.validation import Finite, Index, InputError, validate_value

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

SCHEDULED_FIELDS = ("beta", "epsilon", "epsilon_high", "temperature", "max_completion_length")
_EVALUATED_FIELDS = ("temperature", "max_completion_length")  # evaluations use their configured values
WEIGHTS_KEY = "reward_weights"  # its value maps the name of a reward function to that function's points


def validate_schedule(config: "StepConfig") -> dict[str, Any] | None:
    """Return `config.schedule` in canonical form, so that equal schedules are equal in config.yaml."""
    schedule: dict[str, Any] = {}
    for key, points in _select_set_entries("schedule", config.schedule).items():
        if key == WEIGHTS_KEY:
            weights = _select_set_entries(f"schedule.{key}", points).items()
            schedule[key] = {name: _validate_points(f"{key}.{name}", each, Finite) for name, each in weights}
        elif key not in SCHEDULED_FIELDS:
            raise InputError(
                f"schedule.{key} is not supported. The keys of a schedule are {', '.join(SCHEDULED_FIELDS)} and "
                f"{WEIGHTS_KEY}.FUNCTION, such as {WEIGHTS_KEY}.format_reward. The learning rate follows "
                "lr_scheduler_type."
            )
        elif reason := config.get_unused_fields(config.loss_type).get(key):
            raise InputError(f"schedule.{key} is invalid: {reason}. Leave it unset.")
        else:
            schedule[key] = _validate_points(key, points, config.bounds[key])
    length = max((value for _, value in schedule.get("max_completion_length", ())), default=0)
    if length > config.max_completion_length:
        raise InputError(
            f"schedule.max_completion_length reaches {length}, which is above max_completion_length="
            f"{config.max_completion_length}. Raise that to {length}, since memory and evaluation are sized by it."
        )
    return {key: value for key, value in schedule.items() if value} or None


def _select_set_entries(name: str, section: Any) -> dict[str, Any]:
    if section is not None and not isinstance(section, Mapping):
        raise InputError(f"{name}={section!r} is invalid: it must map each name to a list of [step, value] pairs.")
    entries = {str(key): value for key, value in (section or {}).items() if value is not None}
    return dict(sorted(entries.items()))


def _validate_points(key: str, points: Any, bounds: Any) -> list[list[Any]]:
    name = f"schedule.{key}"
    is_list = isinstance(points, list | tuple) and len(points) > 0
    if not (is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 and None not in pair for pair in points)):
        raise InputError(f"{name}={points!r} is invalid: give a list of [step, value] pairs, as in [[1,0],[100,0.5]].")
    pairs = [[validate_value(f"{name}'s step", step, Index), validate_value(name, y, bounds)] for step, y in points]
    if any(first[0] >= second[0] for first, second in pairwise(pairs)):
        raise InputError(f"{name}={points!r} is invalid: its steps must increase.")
    return pairs


def describe_unused_values(config: "StepConfig") -> list[str]:
    """Return a note for each schedule that starts after the last step, and each configured value that no step uses."""
    field_points = get_field_points(config)
    weight_points = {f"{WEIGHTS_KEY}.{name}": points for name, points in get_weight_points(config).items()}
    notes = [
        f"schedule.{key} has no effect, because it starts at step {points[0][0]} of a run of {config.max_steps} steps."
        for key, points in (field_points | weight_points).items()
        if 0 < config.max_steps < points[0][0]
    ]
    for key, ((first_step, first_value), *_) in field_points.items():
        is_changed = getattr(config, key) not in (getattr(type(config), key), first_value)
        if key not in _EVALUATED_FIELDS and first_step <= 1 and is_changed:
            notes.append(f"{key}={getattr(config, key)} has no effect, because schedule.{key} sets it in every step.")
    return notes


def interpolate_points(points_by_key: Mapping[str, Any], step: int) -> dict[str, float]:
    """Return the value at `step` of each key whose first point is not after `step`."""
    return {
        key: float(np.interp(step, [point[0] for point in points], [point[1] for point in points]))
        for key, points in points_by_key.items()
        if points[0][0] <= step
    }


def get_field_points(config: "StepConfig") -> dict[str, Any]:
    return {key: points for key, points in (config.schedule or {}).items() if key != WEIGHTS_KEY}


def get_weight_points(config: "StepConfig") -> dict[str, Any]:
    return (config.schedule or {}).get(WEIGHTS_KEY, {})


def list_field_values(config: "StepConfig", name: str) -> list[Any]:
    """Return the configured value of the field `name`, followed by the values of its scheduled points."""
    return [getattr(config, name), *(value for _, value in get_field_points(config).get(name, ()))]
