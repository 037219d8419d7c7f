"""A memory domain that only records its pins, and a context that checks it for leaks."""

import itertools
from dataclasses import dataclass

import ucx_md
from support.pages import PAGE, Pages
from ucx_md import Access, MdAttr, MdFlag

READ, WRITE, READ_WRITE = Access.READ, Access.WRITE, Access.READ | Access.WRITE


@dataclass(frozen=True)
class Pin:
    number: int
    start: int
    end: int
    access: Access


class Fake(ucx_md.MemoryDomain):
    """A domain that numbers its pins, keeps them in `live`, and lists misuse in `faults`.

    If a test sets `on_pin` or `on_unpin`, it is called before the pin is made or released.
    """

    _names = itertools.count()
    on_pin = on_unpin = None

    def __init__(self, *, types=("host",), cached=True, capacity=None, **attributes):
        # Each instance gets its own name, because exclusive domains of one name share their pins.
        self.name = f"fake{next(self._names)}"
        self.live: dict[int, Pin] = {}
        self.pins: list[Pin] = []
        self.faults: list[str] = []
        self.shutdowns = 0
        self._numbers = itertools.count()
        self._capacity = capacity
        self._attributes = {
            "flags": MdFlag.REG,
            "reg_mem_types": types,
            "cache_mem_types": types if cached else (),
            "reg_alignment": PAGE,
        } | attributes

    def describe(self):
        return MdAttr(**self._attributes)

    def pin(self, span, access):
        pin = Pin(next(self._numbers), span.address, span.address + span.length, access)
        if self.on_pin:
            self.on_pin(pin)
        if (pin.start | pin.end) % self.attr.reg_alignment or span.length > self.attr.max_reg:
            self.faults.append(f"{pin} is unaligned or too long")
        if self.attr.exclusive and any(
            other.start < pin.end and pin.start < other.end for other in self.live.copy().values()
        ):
            self.faults.append(f"{pin} overlaps another")
        if self._capacity is not None and len(self.live) >= self._capacity:
            raise ucx_md.OutOfMemoryError("the fake domain is full")
        self.pins.append(pin)
        self.live[pin.number] = pin  # No signal handler can run between this and the return.
        return pin

    def unpin(self, handle):
        known = handle.number in self.live
        if self.on_unpin:
            self.on_unpin(handle)
        if known:
            del self.live[handle.number]
        else:
            self.faults.append(f"{handle} is unpinned twice")

    def shutdown(self):
        self.shutdowns += 1

    def ranges(self, pages: Pages) -> list[tuple[int, int]]:
        """List the pinned ranges as page numbers within `pages`."""
        return sorted(
            ((pin.start - pages.address) // PAGE, (pin.end - pages.address) // PAGE)
            for pin in self.live.copy().values()
        )


class Rig:
    """A context that uses one fake domain. Leaving its `with` block checks for leaked pins."""

    def __init__(self, domain: Fake | None = None, **options):
        self.domain = domain or Fake()
        self.context = ucx_md.Context(domains=[self.domain], **options)
        self.register, self.register_many = self.context.register, self.context.register_many
        self.stats = self.context.stats

    def pin_of(self, registration) -> Pin:
        (region,) = registration.regions(self.domain)
        return region.handle

    def touch(self, buffer, **options) -> Pin:
        """Register `buffer`, close the registration, and return the pin that it used."""
        with self.register(buffer, **options) as registration:
            return self.pin_of(registration)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.context.flush()
        self.context.close()
        if kind is None:
            assert not self.domain.faults, self.domain.faults
            assert not self.domain.live, self.domain.live
