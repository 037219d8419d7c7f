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
    # Libraries import this package in case they need it, so importing loads nothing.
    _SHARING = ("GroupViews", "SharedEvent")  # these bring sockets, which few programs need
    _MODULES = ("cuda", "experimental", "limits", "options", "peers", "testing")

    def __getattr__(name: str) -> object:
        from importlib import import_module

        names = globals()
        # `from ucx_md import _core` asks here first, while _api may be on its way.
        if name == "__all__" or not (name.startswith("_") or name in _MODULES):
            api = import_module("ucx_md._api")
            names.update({each: getattr(api, each) for each in api.__all__})
            names["__all__"] = sorted([*api.__all__, *_SHARING])
        if name in _SHARING:
            names[name] = getattr(import_module("ucx_md._share"), name)
        if name in _MODULES:
            return import_module(f"ucx_md.{name}")
        if name not in names:
            raise AttributeError(f"module 'ucx_md' has no attribute {name!r}")
        return names[name]

    def _is_loading(frame: object) -> bool:
        """Tell whether a thread is in one of our imports, or is starting CUDA for us."""
        importing = False
        while frame is not None:
            module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            importing |= function in ("<module>", "_find_and_load")
            if (importing and module.startswith("ucx_md")) or (module, function) == _CUDA_START:
                return True
            frame = frame.f_back
        return False

    def _before_fork() -> None:
        """A child would wait for ever for an import that another thread had begun."""
        import _thread
        import gc
        import sys
        import time

        deadline = time.monotonic() + 10  # that thread may be waiting for this one
        while time.monotonic() < deadline:
            collecting = gc.isenabled()
            try:
                gc.disable()  # before 3.11.8, a collection inside this call can deadlock
                frames = sys._current_frames()
            finally:
                if collecting:
                    gc.enable()
            del frames[_thread.get_ident()]
            if not any(map(_is_loading, frames.values())):
                return
            time.sleep(0.002)

    _CUDA_START = ("ucx_md.cuda", "_start")
    __import__("os").register_at_fork(before=_before_fork)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
