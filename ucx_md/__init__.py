"""UCX-style memory domains: register any buffer for GPU copies and RDMA."""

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

    # Libraries import this package in case they need it, so importing loads no more than that.
    _SHARING = ("GroupViews", "SharedEvent")  # these bring sockets, which few programs need
    _MODULES = ("cuda", "experimental", "limits", "options", "peers", "testing")

    # Pickles of version 0.1.0 name the private modules that defined the public names then.
    _FORMER = (
        "blocks buffer discovery domain errors inspect pool ranges registration transfer types"
    )
    _sys.modules.update({f"ucx_md._{name}": _sys.modules[__name__] for name in _FORMER.split()})

    def __getattr__(name: str) -> object:
        names = globals()
        # `from ucx_md import _cuda` asks here first, while _api may be on its way.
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
