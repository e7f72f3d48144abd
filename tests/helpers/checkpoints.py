"""Helpers that interrupt a run and inspect its checkpoints."""

import pytest
from transformers import TrainerCallback

from grpo_ext.runs.directory import RunDirectory, parse_step
from helpers.tiny import make_trainer

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def list_checkpoint_steps(directory):
    return [parse_step(path.name) for path in RunDirectory(directory).list_checkpoints()]


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class StepActionCallback(TrainerCallback):
    """Calls `action` after the run has completed and saved `step` steps."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def train_until_interrupt(algo, model, directory, step, **settings):
    """Train in `directory`, and raise KeyboardInterrupt after `step` steps."""
    trainer = make_trainer(algo, model, directory, **settings)
    trainer.add_callback(StepActionCallback(step, raise_keyboard_interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
