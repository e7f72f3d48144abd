"""One trainer and one config class for each algorithm, and the parts of the shared step that a new one builds on.

The exports of `registry.py` are loaded on first use, so that lower packages can import `maths/` without the trainers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo_ext.trainers.registry import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Return the export `name`. Python also calls this for a submodule that it has not imported yet."""
        if name[0].isupper() or name in ("__all__", "clone_policy"):
            return getattr(import_module(f"{__name__}.registry"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
