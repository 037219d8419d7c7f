"""This package has the groups of `ucx-md bench`.

Each group is a module with a function `rows(quick: bool) -> Iterator[Row]`.
"""

GROUPS = (
    "startup",
    "registration",
    "copies",
    "layouts",
    "serving",
    "queueing",
    "allocation",
    "gdr",
    "sharing",
    "first",
    "nixl",
    "mooncake",
    "growth",
)
