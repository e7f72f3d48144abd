"""The table of field metadata agrees with the config classes."""

import dataclasses
from typing import get_type_hints

import pytest
import transformers
import trl
from packaging.version import Version

from grpo_ext.config.fields import FIELDS, get_sampling_field_names, is_supported_field
from grpo_ext.config.keys import get_supported_fields
from grpo_ext.config.schema import iter_setting_names
from grpo_ext.config.step_config import StepConfig
from grpo_ext.config.unsupported import is_unsupported
from grpo_ext.trainers import TRAINERS

MISSING_FIELDS = (
    {"activation_checkpointing", "activation_checkpointing_kwargs"}
    if Version(transformers.__version__) < Version("5.23")
    else set()
)
CONFIG_CLASSES = {algo: trainer_class.config_class for algo, trainer_class in TRAINERS.items()}


def list_field_names(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def test_every_row_names_a_field():
    field_names = set().union(*map(list_field_names, CONFIG_CLASSES.values()))
    assert FIELDS.keys() - field_names == MISSING_FIELDS


def test_every_field_that_step_config_adds_has_a_supported_row():
    added_names = list_field_names(StepConfig) - list_field_names(trl.GRPOConfig)
    assert added_names
    assert [name for name in added_names if not is_supported_field(name)] == []


@pytest.mark.parametrize("algo", TRAINERS)
def test_the_table_lists_the_supported_fields_of_each_algorithm(algo):
    expected = {name for name in list_field_names(CONFIG_CLASSES[algo]) if not is_unsupported(name)}
    assert set(get_supported_fields(algo)) - MISSING_FIELDS == expected


@pytest.mark.parametrize("algo", TRAINERS)
def test_the_text_flag_matches_the_annotation(algo):
    annotations = get_type_hints(CONFIG_CLASSES[algo])
    names = annotations.keys() & FIELDS.keys()
    assert {name for name in names if FIELDS[name].is_text} == {
        name for name in names if annotations[name] in (str, str | None) or name == "stop_strings"
    }


def test_a_config_records_every_field_except_trls_batch_fields():
    omitted_names = list_field_names(StepConfig) - StepConfig().to_dict().keys()
    assert omitted_names == {name for name, spec in FIELDS.items() if spec.is_batch_size}


def test_every_command_line_key_exists():
    assert {spec.cli_key for spec in FIELDS.values()} - {None} <= set(iter_setting_names())


def test_the_sampling_fields_keep_the_order_that_digests_depend_on():
    assert get_sampling_field_names() == ("temperature", "top_k", "top_p", "min_p")
