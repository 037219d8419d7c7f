"""Finding the `UCXMD_` variables that are set, but that nothing reads."""

import os
import warnings

from ucx_md._base.loading import import_module
from ucx_md._base.options import PREFIX, unquote
from ucx_md._domains import discovery

# The package's own variables. A plugin's are UCXMD_<DOMAIN>_<OPTION>.
VARIABLES = (
    "UCXMD_CACHE",
    "UCXMD_COPY_THREADS",
    "UCXMD_DOMAINS",
    "UCXMD_HUGE_PAGES",
    "UCXMD_MAX_BYTES",
    "UCXMD_MAX_REGIONS",
    "UCXMD_SOCKET_DIR",
    "UCXMD_WATCHER",
)


def misspelt_variables() -> list[str]:
    """Describe each variable that looks like ours, but that no part or plugin reads."""
    unknown = [
        name
        for name, value in os.environ.items()
        if name.upper().startswith((PREFIX, "UCX_MD_")) and name not in VARIABLES and unquote(value)
    ]
    if not unknown:
        return []
    known = [*VARIABLES]
    known += [f"{PREFIX}{name}_{option}".upper() for name, option in discovery.plugin_options()]
    messages = []
    for name in sorted(set(unknown) - set(known)):
        close = import_module("difflib").get_close_matches(name.upper(), known, 1)
        guess = f" (did you mean {close[0]}?)" if close else ""
        messages.append(
            f"{name}={os.environ[name]!r} is not an option{guess}; accepted: {', '.join(known)}"
        )
    return messages


def warn_of_misspelt_variables() -> None:
    for message in misspelt_variables():
        warnings.warn(message, RuntimeWarning, stacklevel=1)
