"""The lookup of a job's trainer class, which is built in or defined by the user."""

import pkgutil

from grpo_ext.config.schema import AlgoConfig
from grpo_ext.trainers import TRAINERS, StepTrainer
from grpo_ext.validation import InputError, make_unknown_name_error


def find_trainer(algo: AlgoConfig) -> type[StepTrainer]:
    if algo.trainer_class is None:
        if algo.name not in TRAINERS:
            error = make_unknown_name_error("algo.name", algo.name, TRAINERS)
            raise InputError(f"{error} For an algorithm of your own, set algo.trainer_class to module:Class.")
        return TRAINERS[algo.name]
    if algo.name in TRAINERS:
        raise InputError(
            f"algo.name={algo.name} is a built-in algorithm; choose another name for "
            f"algo.trainer_class={algo.trainer_class}."
        )
    try:
        trainer_class = pkgutil.resolve_name(algo.trainer_class)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"algo.trainer_class={algo.trainer_class} cannot be imported: {error}. Write it as module:Class, where "
            "module.py is in the --config-dir directory or the working directory, and no installed module has its name."
        ) from error
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, StepTrainer)):
        raise InputError(
            f"algo.trainer_class={algo.trainer_class} is not a trainer; subclass grpo_ext.trainers.StepTrainer."
        )
    return trainer_class
