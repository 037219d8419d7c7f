"""The groups of `ucx-md bench`. Each is a module with `rows(quick: bool) -> Iterator[Row]`."""

GROUPS = ("startup", "registration", "copies", "allocation", "gdr", "sharing", "nixl")
