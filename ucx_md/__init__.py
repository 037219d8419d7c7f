"""UCX-style memory domains: register any buffer for GPU copies and RDMA.

Sizes, offsets and strides are in bytes. A size may also be text, such as "512M" or "1.5 GiB". Any
thread may make any call. An object of this module that has `close()` works in `with`, may be closed
any number of times, and, unless it is exported, releases itself when it is collected.
"""

TYPE_CHECKING = False

if TYPE_CHECKING:
    from ucx_md import cuda as cuda
    from ucx_md import experimental as experimental
    from ucx_md import limits as limits
    from ucx_md import options as options
    from ucx_md import peers as peers
    from ucx_md._api import *  # noqa: F403
    from ucx_md._share import GroupViews as GroupViews
    from ucx_md._share import SharedEvent as SharedEvent
else:
    import sys as _sys

    from ucx_md._base.loading import import_module as _import

    # Importing the package loads nothing else, because libraries import it in case they need it.
    # `__getattr__` loads the rest when a name is first used.
    _SHARING = ("GroupViews", "SharedEvent")  # these bring sockets, which few programs need
    _MODULES = ("cuda", "experimental", "limits", "options", "peers", "testing")

    # Pickles made by version 0.1.0 name the private modules that defined the public names then.
    # Each of those module names stands for the package, so that such pickles still load.
    _FORMER = (
        "blocks buffer calls discovery domain errors inspect pool ranges registration transfer "
        "types"
    )
    _sys.modules.update({f"ucx_md._{name}": _sys.modules[__name__] for name in _FORMER.split()})

    def __getattr__(name: str) -> object:
        names = globals()
        # A private name must not load `_api`. An import such as `from ucx_md import _cuda` asks
        # here first, and may do so while `_api` is itself being imported.
        if name == "__all__" or not (name.startswith("_") or name in _MODULES):
            public = _import("ucx_md._api")._PUBLIC
            names.update(public, __all__=sorted([*public, *_SHARING]))
        if name in _SHARING:
            names[name] = getattr(_import("ucx_md._share"), name)
        if name in _MODULES:
            return _import(f"ucx_md.{name}")
        if name not in names:
            raise AttributeError(f"module 'ucx_md' has no attribute {name!r}")
        return names[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
