"""Sending a Buffer through `multiprocessing`: its queues, pipes and arguments.

Each message has an export of its own, which ends when every process that has attached it has
detached or died. A receiver that sends the Buffer on passes that same export. The next receiver
then has its lease from the memory's owner, and does not depend on the process in between.
"""

import functools

from ucx_md._base import loading
from ucx_md._base.errors import StaleError, UnreachableError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._cache import context
from ucx_md._memory.buffer import Buffer
from ucx_md._native import core
from ucx_md._share import attaching, exporting, fork_arguments, keys, mappings, offers
from ucx_md._share.links import ExportLease
from ucx_md._share.tickets import Ticket


def send(buffer: Buffer) -> tuple[bytes, ...]:
    """Offer a Buffer as it is pickled, and return the arguments for `receive`."""
    buffer._check()
    claim = buffer._allocation
    if isinstance(claim, mappings.Claim) and claim.received_by:
        received: tuple[bytes, int] | None = claim.received_by, claim.mapping.address
    else:
        received = fork_arguments.inherited_key(buffer)
    if received:
        key = _key_of_view(*received, buffer)
        # This offer keeps a view, and with it the owner's export, until the receiver has attached.
        relay = offers.Entry(kept=exporting.twin(buffer))
        _end_with_receiver(relay)
        return key, relay.ticket.pack()
    export = exporting.Export(buffer)
    try:
        export.synchronize()
        assert export._entry is not None
        _end_with_receiver(export._entry)
        return (export.key,)
    except BaseException:
        export.close()
        raise


def _key_of_view(key: bytes, start: int, view: Buffer) -> bytes:
    """Turn a Buffer's key into that of a view of it. `start` is where its segment is mapped."""
    layout = view.shape, view.strides, view._dlpack_dtype, view.readonly
    item = keys.ITEM.pack(0, 0, view._first - start)
    return keys.encode(keys.decode(key)._replace(layouts=[layout], items=item))


def _end_with_receiver(entry: offers.Entry) -> None:
    entry.ends_with_leases = True
    # A new process may die before it has read its arguments. Then end the offer when the parent's
    # record of that process is collected.
    child = loading.import_module("multiprocessing.context").get_spawning_popen()
    if child is not None:
        ending = vars(child).setdefault("_ucx_md_offers", core.UndoStack())
        ending.push(functools.partial(_end_if_unleased, entry.ticket))


def _end_if_unleased(ticket: Ticket) -> None:
    if (entry := offers.find(ticket)) is not None:
        entry.end_if_unleased()


def receive(key: bytes, relay: bytes = b"") -> Buffer:
    """Attach a Buffer as it is unpickled. `relay` is the ticket of a process that sent it on."""
    try:
        buffer = attaching.attach(context.default(), key, None, ())
    except (StaleError, UnreachableError) as error:
        reraise_interrupt(error)
        error.add_note("A process that sends a Buffer must live until it has been received.")
        raise
    finally:
        if relay:
            _acknowledge(Ticket.unpack(relay))
    if buffer.length:
        buffer._allocation.received_by = key
    return buffer


def _acknowledge(relay: Ticket) -> None:
    """End a relay's offer, by taking a lease on it and giving that back."""
    lease = ExportLease(relay, lambda _: None)
    try:
        lease.acquire()
    except (StaleError, UnreachableError) as error:
        reraise_interrupt(error)  # otherwise that process has gone, and keeps nothing
    finally:
        lease.release()
