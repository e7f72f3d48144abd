"""The grouping of runs that differ only in their seed, and the labels that distinguish the groups."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from grpo_ext.config.fields import JUDGE_CONNECTION_KEYS, get_field_spec
from grpo_ext.report.results import RunResults

UNSET = "–"
_MAX_VALUE_LENGTH = 40
# Keys of config.yaml, outside the trainer's config, that do not affect the results.
_RUNTIME_ONLY_KEYS = ("processes", "packed", "held_out_sample", "distributed.name")
_RUNTIME_ONLY_PREFIXES = ("versions.", "logger.")
_DIGEST_KEYS = ("data_sample", "reward_code", "trainer_code")
_REPEATED_SEED_NOTE = "{} repeats {} with the same seed, and is excluded."
_SHARED_PARENT_NOTE = (
    "{} shares its first steps with {}, so it is not an independent seed, and is excluded. Branch once from each of "
    "several seeds, or compare only one run's branches."
)


@dataclass
class RunGroup:
    """Runs with the same settings and different seeds. A report calls them an arm."""

    runs: list[RunResults]
    label: str = ""

    def format_setting(self, key: str) -> str:
        return " / ".join(dict.fromkeys(run.settings.get(key, UNSET) for run in self.runs))


def group_by_key[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def find_run_groups(runs: list[RunResults], notes: list[str]) -> list[RunGroup]:
    """Group `runs` by their settings. A run that is not independent of another in its group is excluded, with a note.

    Ancestors that all of `runs` share are their common starting point, and do not make them dependent.
    """
    groups = []
    common_count = sum(len(set(ids)) == 1 for ids in zip(*(run.lineage for run in runs), strict=False))
    for algo_runs in group_by_key(runs, lambda run: run.settings["algo"]):
        # A trainer field or a digest that only some of the runs have comes from another version, and is not compared.
        keys = {key for run in algo_runs for key in run.settings if not key.startswith(("args.", *_DIGEST_KEYS))}
        keys |= set.intersection(*(set(run.settings) for run in algo_runs))
        result_keys = {key for key in keys if not _is_runtime_only_setting(key)}
        for similar_runs in _group_by_settings(algo_runs, result_keys):
            has_repeated_seed = len({run.seed for run in similar_runs}) < len(similar_runs)
            for group_runs in _group_by_settings(similar_runs, keys) if has_repeated_seed else [similar_runs]:
                seeds = _select_one_run_per_key(group_runs, lambda run: run.seed, _REPEATED_SEED_NOTE, notes)
                independent_runs = _select_one_run_per_key(
                    seeds, lambda run: tuple(run.lineage[: common_count + 1]), _SHARED_PARENT_NOTE, notes
                )
                groups.append(RunGroup(independent_runs))
    return groups


def _select_one_run_per_key(
    runs: list[RunResults], key: Callable[[RunResults], Hashable], note_template: str, notes: list[str]
) -> list[RunResults]:
    """Return the first of `runs` for each `key`, a finished one if possible, and add the others to `notes`."""
    selected = []
    for equivalent_runs in group_by_key(runs, key):
        first, *duplicates = sorted(equivalent_runs, key=lambda run: not run.is_finished)
        selected.append(first)
        notes += [note_template.format(run.directory.path, first.directory.path) for run in duplicates]
    return selected


def _group_by_settings(runs: list[RunResults], keys: set[str]) -> list[list[RunResults]]:
    return group_by_key(runs, lambda run: tuple(run.settings.get(key, "null") for key in keys))


def _is_runtime_only_setting(key: str) -> bool:
    """Return whether runs that differ in `key` still form one group. The report lists the difference."""
    if key.startswith("args."):
        return not get_field_spec(format_setting_key(key)).affects_results
    return key in _RUNTIME_ONLY_KEYS or key.startswith(_RUNTIME_ONLY_PREFIXES) or key.endswith(JUDGE_CONNECTION_KEYS)


def find_differing_settings(groups: list[RunGroup]) -> list[str]:
    """Return the keys whose values differ between the runs of `groups`, with the runtime-only keys last."""
    runs = [run for group in groups for run in group.runs]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing_keys = [key for key in keys if len({run.settings.get(key, "null") for run in runs}) > 1]
    return sorted(
        differing_keys, key=lambda key: (_is_runtime_only_setting(key), key in _DIGEST_KEYS, key.startswith("args."))
    )


def label_run_groups(groups: list[RunGroup], differing_keys: list[str]) -> list[str]:
    """Set the label of each of `groups`, and return the keys that the labels use.

    One of `differing_keys` is used if it distinguishes more groups than the keys before it do.
    """
    label_keys: list[str] = []

    def count_distinct_values(keys: list[str]) -> int:
        return len({tuple(group.format_setting(key) for key in keys) for group in groups})

    for key in differing_keys:
        if count_distinct_values([*label_keys, key]) > count_distinct_values(label_keys):
            label_keys.append(key)
    for group in groups:
        values = {key: group.format_setting(key) for key in label_keys or ["algo"]}
        parts = [
            shorten_value(value) if key == "algo" else f"{format_setting_key(key)}={shorten_value(value)}"
            for key, value in values.items()
            if value != UNSET
        ]
        group.label = ", ".join(parts or [f"{format_setting_key(key)}=unset" for key in values])
    for same_label_groups in group_by_key(groups, lambda group: group.label):
        if len(same_label_groups) > 1:
            for number, group in enumerate(same_label_groups, 1):
                group.label += f" #{number}"
    return label_keys


def format_setting_key(key: str) -> str:
    return key.removeprefix("args.")


def shorten_value(value: str) -> str:
    value = " ".join(value.split())
    return value if len(value) <= _MAX_VALUE_LENGTH else f"{value[:15]}…{value[16 - _MAX_VALUE_LENGTH :]}"
