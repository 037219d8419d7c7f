"""The suite on a sound plugin and on broken ones. test_broken_plugins.py runs this apart."""

import ctypes
import dataclasses
import os

import ucx_md
import ucx_md.testing
from support.npu import NPU, NpuDomain

BROKEN = {}
"""By name, each broken plugin and a part of the name of a case that must fail it."""


def caught_by(case):
    def note(plugin):
        plugin.name = plugin.__name__
        BROKEN[plugin.name] = plugin, case
        return plugin

    return note


@caught_by("holds_a_pin")
class PinsNothing(NpuDomain):
    def pin(self, span, access):
        return None


@caught_by("holds_a_pin")
class UnpinsNothing(NpuDomain):
    def unpin(self, handle):
        pass


@caught_by("holds_a_pin")
class UnpinsOneOfABatch(NpuDomain):
    def unpin_many(self, handles):
        self.unpin(handles[0])


@caught_by("holds_an_allocation")
class FreesNothing(NpuDomain):
    def free(self, handle):
        pass


@caught_by("mem_type_detect")
class BaseIsTheAddress(NpuDomain):
    def identify(self, address, length):
        info = super().identify(address, length)
        return info and dataclasses.replace(info, base_address=address)


@caught_by("mem_type_detect")
class BaseIsTooLow(NpuDomain):
    def identify(self, address, length):
        info = super().identify(address, length)
        return info and dataclasses.replace(
            info, base_address=info.base_address - 512, alloc_length=info.alloc_length + 512
        )


@caught_by("only_the_aligned_request")
class PinsTooLittle(NpuDomain):
    def pin(self, span, access):
        return self.driver.pin(span.address, 512)


@caught_by("overlapping_one_goes")
class DoesNotCountPins(NpuDomain):
    def unpin(self, handle):
        pins = self.driver.pins
        for number in [n for n, pin in pins.items() if pin == pins.get(handle)]:
            self.driver.unpin(number)


@caught_by("a_batch_gives")
class ReversesABatch(NpuDomain):
    def pin_many(self, requests):
        return [self.pin(*request) for request in reversed(requests)]


@caught_by("new_buffer_id")
class IdIsConstant(NpuDomain):
    def buffer_id(self, address):
        return super().buffer_id(address) and 1


@caught_by("aligned_and_apart")
class Misaligns(NpuDomain):
    def allocate(self, length, mem_type, device, alignment):
        region = super().allocate(length + 8, mem_type, device, alignment)
        return ucx_md.Region(region.address + 8, length, region.handle)


@caught_by("test_reg[")
class CopiesHalf(NpuDomain):
    def copy(self, dst, src):
        super().copy(dst, dataclasses.replace(src, length=src.length // 2))


@caught_by("rkey_ptr")
class MapsACopy(NpuDomain):
    def unpack(self, data, span):
        region = self.allocate(span.length, span.mem_type, None, 1)
        self.copy(ucx_md.Span(region.address, span.length), span)
        return span.address, region.address


@caught_by("every_descriptor")
class LeaksDescriptors(NpuDomain):
    def pin(self, span, access):
        os.open(os.devnull, os.O_RDONLY)
        return super().pin(span, access)


class Mapping(NpuDomain):
    """The sound plugin, with reads and writes by the CPU."""

    def cpu_read(self, handle, address, into):
        into[:] = self.driver.read(handle, address, len(into))

    def cpu_write(self, handle, address, data):
        ctypes.memmove(address, bytes(data), len(data))


@caught_by("cpu_reads_and_writes")
class WritesAtThePinsStart(Mapping):
    def cpu_write(self, handle, address, data):
        super().cpu_write(handle, self.driver.pins[handle][0], data)


@caught_by("a_copy_moves")
class CopiesWholeWords(NpuDomain):
    def copy(self, dst, src):
        super().copy(dst, dataclasses.replace(src, length=-(-src.length // 4) * 4))


@caught_by("a_copy_moves")
class CopiesOnlyThroughTheHost(NpuDomain):
    def copy(self, dst, src):
        if "host" in (dst.mem_type, src.mem_type):
            super().copy(dst, src)


@caught_by("detection_ends")
class DetectsEverything(NpuDomain):
    def identify(self, address, length):
        bounds = {"base_address": address, "alloc_length": length}
        return super().identify(address, length) or ucx_md.MemInfo(
            address=address, length=length, mem_type=NPU, device=0, **bounds
        )


@caught_by("detection_ends")
class DetectsOneByteTooMany(NpuDomain):
    def identify(self, address, length):
        return super().identify(address - 1, length) or super().identify(address, length)


@caught_by("key_to_a_part")
class MapsAPartAtTheBase(NpuDomain):
    def unpack(self, data, span):
        return span.address, super().unpack(data, span)[1]


@caught_by("gets_a_new_key")
class KeyIsTheAddress(NpuDomain):
    def pack(self, handle, span):
        return span.address.to_bytes(8, "little")


@caught_by("holds_a_mapping")
class ReleasesNothing(NpuDomain):
    def release(self, handle):
        pass


class ReturnsTheOwnersAddress(NpuDomain):
    """Its keys seem to work in the process that made them, so only a peer can tell."""

    def pointer(self, handle, address):
        return address


class PinsOnlyHostMemory(NpuDomain):
    def describe(self):
        return dataclasses.replace(super().describe(), reg_mem_types={NPU, "host"})

    def pin(self, span, access):
        return super().pin(span, access) if span.mem_type == "host" else None


class Witnessed(ucx_md.testing.DomainTests):
    def live_handles(self, domain):
        return len(domain.driver.pins) + len(domain.driver.mappings)

    def read_back(self, domain, registration):
        data, end = b"", registration.address + registration.length
        for region in registration.regions(domain):
            start = registration.address + len(data)
            length = min(region.address + region.length, end) - start
            data += domain.driver.read(region.handle, start, length)
        return data


class Overriding:
    def open_domain(self, name):
        return globals()[name]()


class TestSound(Witnessed):
    domains = ("npu",)


class TestSoundUnwitnessed(ucx_md.testing.DomainTests):
    domains = ("npu",)


class TestInstalled(Witnessed):
    domains = (*BROKEN, "ReturnsTheOwnersAddress")


class TestOverridden(Overriding, Witnessed):
    domains = TestInstalled.domains


class TestUnwitnessed(Overriding, ucx_md.testing.DomainTests):
    domains = ("PinsNothing", "FreesNothing")

    def read_back(self, domain, registration):
        """An override that only hands on the default's result is no witness."""
        return super().read_back(domain, registration)


class TestHalfWitnessed(Overriding, Witnessed):
    domains = ("PinsOnlyHostMemory",)

    def read_back(self, domain, registration):
        witness = Witnessed if registration.mem_type == "host" else ucx_md.testing.DomainTests
        return witness.read_back(self, domain, registration)


def pytest_collection_modifyitems(items):
    """To be quick, run only the cases that must catch each plugin."""

    def wanted(item):
        name = item.callspec.params["domain_name"]
        if name == "npu":
            return True
        if item.cls in (TestUnwitnessed, TestHalfWitnessed):
            return any(part in item.name for part in ("driver", "afresh", "outlive"))
        return BROKEN.get(name, (None, "test_rkey_ptr"))[1] in item.name

    items[:] = filter(wanted, items)
