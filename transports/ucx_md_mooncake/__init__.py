"""The `mooncake` domain: registrations in a Mooncake transfer engine of the user's."""

from typing import Any

import ucx_md
from ucx_md import Access, MemoryType
from ucx_md_mooncake._table import Pin, table_of

__all__ = ["MooncakeDomain"]

_ENGINE = ("get_engine_ptr", "register_memory", "unregister_memory")


class MooncakeDomain(ucx_md.MemoryDomain):
    """Registers memory with `engine`, an initialised `TransferEngine`, and keeps that alive.

    Buffers may overlap or repeat, which Mooncake itself refuses. CUDA memory is accepted only if
    the engine was built with CUDA.

    A buffer that overlaps no registration, or only touches one, is registered by itself. One that
    lies within the open buffers of a registration changes nothing. For any other overlap, the
    registration is replaced by one that covers the old buffers and the new. If the engine refuses
    that range, the old buffers are registered again and `register` raises. Should it refuse those
    too, a warning is logged, and transfers to them fail.

    Open one domain for each engine. Two work, but a buffer that both have is registered afresh by
    the second. The domain does not see what you register in the engine yourself; an overlap with
    that is an `InvalidParamError`.
    """

    name = "mooncake"
    # A peer can read and write every region, so remote rights are no reason for a private one.
    cache_remote = True

    def __init__(self, *, engine: Any = None) -> None:
        if engine is None:
            raise ucx_md.NoDeviceError(
                'it wraps a TransferEngine of yours: ucx_md.open_domain("mooncake", engine=engine)'
            )
        if not all(hasattr(engine, name) for name in _ENGINE):
            raise ucx_md.InvalidParamError(
                f"engine={engine!r}: use a mooncake.engine.TransferEngine, of 0.3.13 or later"
            )
        # Mooncake crashes if it is asked to register before it is initialised.
        if not engine.get_engine_ptr():
            raise ucx_md.InvalidParamError(
                "the Mooncake engine is not initialised; call engine.initialize(...) first"
            )
        self._table = table_of(engine)

    def describe(self) -> ucx_md.MdAttr:
        types = {MemoryType.HOST}
        # Only a build with CUDA has this method. Any other accepts a GPU address too, and would
        # then read it with the CPU.
        if hasattr(self._table.engine, "transfer_write_on_cuda"):
            types.add(MemoryType.CUDA)
        # No type is kept idle. An idle region would stay open to peers, would make the engine
        # refuse the user's own registrations, and would tie unrelated buffers into one range.
        return ucx_md.MdAttr(
            flags=ucx_md.MdFlag.REG | ucx_md.MdFlag.NEED_MEMH, reg_mem_types=frozenset(types)
        )

    def explain(self, mem_type: MemoryType) -> str | None:
        if mem_type is MemoryType.CUDA:
            return "this Mooncake was built without CUDA; install mooncake-transfer-engine"
        return None

    def pin(self, span: ucx_md.Span, access: Access) -> Pin:
        pin = Pin(span.address, span.address + span.length, id(self))
        try:
            self._table.add(pin)
        except BaseException:
            self._table.remove(pin)
            raise
        return pin

    def unpin(self, handle: Pin) -> None:
        try:
            self._table.remove(handle)
        except BaseException:
            # An interrupt may have stopped the removal half way. Repeating it is harmless.
            self._table.remove(handle)
            raise
