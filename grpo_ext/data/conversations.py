"""Operations on columns of chat messages, vectorized in Arrow so that a million rows need no Python loop."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grpo_ext.validation import InputError

_STRING_TYPE = pa.large_string()


def build_from_questions(questions: pd.Series) -> pa.Array:
    contents = _convert_to_arrow_array(questions).cast(_STRING_TYPE)
    return _build_conversations(
        np.arange(len(contents) + 1), _build_messages(pa.repeat("user", len(contents)), contents)
    )


def parse_column(column: pd.Series, source: str) -> pa.Array:
    """Validate the conversations in `column`, and return them with only each message's role and content.

    A missing cell becomes a conversation with no messages. `source` names the column in errors.
    """
    try:
        lists = _convert_to_arrow_array(column)
        flattened = pc.list_flatten(lists)
        messages = _build_messages(
            pc.struct_field(flattened, "role"), pc.struct_field(flattened, "content").fill_null("")
        )
    except (pa.ArrowException, TypeError) as error:
        raise InputError(
            f"{source} holds lists or objects that are not chat messages. Use a string in every row, or in every row "
            'a list such as [{"role": "user", "content": "..."}] whose contents are strings.'
        ) from error
    if _has_role(messages, "tool").any():
        raise InputError(f"{source} has tool calls, which are not supported; remove the messages with role 'tool'.")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    ends = lengths.cumsum()
    rows = np.flatnonzero(lengths)
    if len(invalid_rows := rows[~_has_role(messages, "user")[ends[rows] - 1]]):
        raise InputError(
            f"{source} does not end with a user message in {len(invalid_rows):,} rows, "
            f"first in row {invalid_rows[0] + 1}. Remove the final assistant message, which the model generates."
        )
    return _build_conversations(np.append(0, ends), messages)


def extract_questions(conversations: pa.Array) -> pd.Series:
    """Return the text of each of `conversations`, without any system message."""
    messages = conversations.values
    contents = pc.if_else(_has_role(messages, "system"), pa.scalar("", _STRING_TYPE), messages.field("content"))
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays(conversations.offsets, contents), pa.scalar("\n", _STRING_TYPE)
    )
    return joined.to_pandas()


def has_system_message(conversations: pa.Array) -> np.ndarray:
    return _has_role(conversations.values, "system")[conversations.offsets.to_numpy()[:-1]]


def add_system_message(conversations: pa.Array, text: str) -> pa.Array:
    """Prepend a system message with `text` to each of `conversations` that has none."""
    offsets, messages = conversations.offsets.to_numpy(), conversations.values
    needs_system_message = ~has_system_message(conversations)
    order = np.insert(np.arange(len(messages)), offsets[:-1][needs_system_message], len(messages))
    system = _build_messages(pa.array(["system"]), pa.array([text]))
    return _build_conversations(
        offsets + np.append(0, needs_system_message.cumsum()), pa.concat_arrays([messages, system]).take(order)
    )


def compute_byte_sizes(conversations: pa.Array | pa.ChunkedArray, bytes_per_message: int) -> np.ndarray:
    """Return the content size in bytes of each of `conversations`, plus `bytes_per_message` for each message."""
    lengths = pc.binary_length(pc.struct_field(pc.list_flatten(conversations), "content")).to_numpy()
    return np.bincount(pc.list_parent_indices(conversations).to_numpy(), weights=lengths + bytes_per_message)


def _convert_to_arrow_array(column: pd.Series) -> pa.Array:
    array = pa.array(column, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _has_role(messages: pa.Array, role: str) -> np.ndarray:
    return pc.equal(messages.field("role"), role).fill_null(False).to_numpy(zero_copy_only=False)


def _build_messages(roles: pa.Array, contents: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([roles.cast(_STRING_TYPE), contents.cast(_STRING_TYPE)], ["role", "content"])


def _build_conversations(offsets: np.ndarray, messages: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, messages)
