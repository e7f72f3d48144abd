"""Redaction of credentials in a run's records, which preserves the settings that are read back from them."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

REDACTED = "<REDACTED>"
_MIN_VALUE_LENGTH = 8

_CREDENTIAL_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD)(_|$)|^PGPASSWORD$", re.IGNORECASE)
_REFERENCE_VARIABLE = re.compile(r"_(PATH|FILE|DIR|NAME)$", re.IGNORECASE)  # such as HF_TOKEN_PATH
# Settings that identify a file, model, column or tracker run. `evaluate` and a resumed run look these up again.
_IDENTIFIER_KEY = re.compile(
    r"(.*_)?(path|dir|name|id|column|group|class|model|function|funcs|subset|project|revision)|from_hub"
)
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,19}|[A-Z]{1,19}|\d{1,15}")
_RANDOM_SEGMENT = re.compile(r"(?=[A-Za-z]{0,15}\d)[A-Za-z0-9]{16}|[A-Za-z0-9]{24}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")
_URL_PASSWORD = re.compile(r"(://[^\s/@:]*:)[^\s/@]+(?=@)")
# Each token format starts with one of these. Searching for them is much faster than matching the formats.
_TOKEN_PREFIXES = "hf_ api_org_ sk- ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ AKIA ASIA AIza xox -----BEGIN".split()  # noqa: SIM905
_TOKEN_FORMATS = re.compile(
    r"\b(?:hf_|api_org_)[A-Za-z0-9]{30,}"
    r"|\bsk-(?=[A-Za-z0-9_-]*[A-Za-z0-9]{16})[A-Za-z0-9_-]{20,}"
    r"|\b(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9_]{22,})"
    r"|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b"
    r"|\bAIza[0-9A-Za-z_-]{35}"
    r"|\bxox[baprs]-[A-Za-z0-9-]{10,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)"
)


def redact_secrets(data: Any) -> Any:
    """Return a copy of `data` with the credentials in its strings, lists and dicts replaced by `<REDACTED>`.

    Known token formats and passwords in URLs are replaced anywhere. The value of an environment variable such as
    `DB_PASSWORD` is replaced after that variable's name, and elsewhere only where a match cannot be a coincidence:
    a plain word or number is kept, and in an identifier such as `data.path` only a random-looking value is replaced.
    """
    credentials = _get_environment_credentials()
    assignments = [
        re.compile(rf"({re.escape(name)}\W{{1,5}}){re.escape(value)}(?!\w)") for name, value in credentials.items()
    ]
    # Longer values come first, so that a value which contains another is replaced in full.
    values = sorted(set(credentials.values()), key=len, reverse=True)
    text_values = [value for value in values if not _WORD_OR_NUMBER.fullmatch(value)]
    random_values = [value for value in text_values if _RANDOM_SEGMENT.search(value)]

    is_identifier_key = cache(lambda key: bool(_IDENTIFIER_KEY.fullmatch(str(key))))

    def redact_value(value: Any, is_identifier: bool) -> Any:
        if isinstance(value, dict):
            return {key: redact_value(item, is_identifier_key(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [redact_value(item, is_identifier) for item in value]
        return redact_text(value, is_identifier) if isinstance(value, str) else value

    @cache  # the completions of a group repeat their prompt
    def redact_text(value: str, is_identifier: bool) -> str:
        if is_identifier and _is_existing_path(value):
            return value
        for secret in random_values if is_identifier else text_values:
            value = value.replace(secret, REDACTED)
        for pattern in (*assignments, _URL_PASSWORD):
            value = pattern.sub(rf"\1{REDACTED}", value)
        return _TOKEN_FORMATS.sub(REDACTED, value) if any(map(value.__contains__, _TOKEN_PREFIXES)) else value

    return redact_value(data, is_identifier=False)


def is_equal_after_redaction(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are equal, where `<REDACTED>` in either matches any text.

    Redaction depends on the environment, which can differ between a run and its resumption.
    """
    if isinstance(first, str) and isinstance(second, str):
        return any(
            re.fullmatch(".+".join(map(re.escape, redacted.split(REDACTED))), other, re.DOTALL)
            for redacted, other in ((first, second), (second, first))
        )
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_equal_after_redaction, first, second))
    return first == second


def _get_environment_credentials() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if len(value) >= _MIN_VALUE_LENGTH
        and _CREDENTIAL_VARIABLE.search(name)
        and not _REFERENCE_VARIABLE.search(name)
    }


def _is_existing_path(text: str) -> bool:
    with suppress(OSError, ValueError, RuntimeError):  # the path is too long, or `~user` is unknown
        return Path(text).expanduser().exists()
    return False
