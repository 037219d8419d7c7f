"""The cache against a model that knows only when each page was last replaced."""

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ucx_md
from support.fake_domain import READ, READ_WRITE, Fake
from support.pages import PAGE, Pages, host
from support.waiting import eventually
from support.watcher import need_watcher

PAGES = 12
UNIT = PAGE // 2
RANGES = st.tuples(st.integers(0, 2 * PAGES - 1), st.integers(1, 8)).map(
    lambda pair: (pair[0] * UNIT, min(sum(pair), 2 * PAGES) * UNIT)
)
pytestmark = pytest.mark.filterwarnings("ignore:remote rights have no effect")

RIGHTS = st.sampled_from([READ, READ_WRITE, READ_WRITE | ucx_md.Access.REMOTE_WRITE])
INDEX = st.integers(0, 100)


class Cache(RuleBasedStateMachine):
    exclusive = False

    @initialize(
        max_regions=st.sampled_from([0, 1, 3, 100]),
        max_pages=st.sampled_from([2, 5, 100]),
        alignment=st.sampled_from([1, PAGE, 2 * PAGE]),
        max_reg=st.sampled_from([2 * PAGE, 1 << 40]),
    )
    def start(self, max_regions, max_pages, alignment, max_reg):
        self.pages = Pages(PAGES, alignment=2 * PAGE)
        self.domain = Fake(exclusive=self.exclusive, reg_alignment=alignment, max_reg=max_reg)
        self.domain.on_pin = self.on_pin
        self.limits = max_regions, max_pages * PAGE
        self.contexts = [
            ucx_md.Context(domains=self.domain, max_regions=max_regions, max_bytes=self.limits[1])
            for _ in range(2)
        ]
        self.versions = [0] * PAGES
        self.saw: dict[int, list[int]] = {}  # the versions that each pin got
        self.failures: list[Exception | None] = []
        self.held = []

    def on_pin(self, pin):
        if self.failures and (failure := self.failures.pop()):
            raise failure
        self.saw[pin.number] = self.versions.copy()

    def is_fresh(self, pin, start, end):
        first, last = (max(start, pin.start), min(end, pin.end) - 1)
        pages = range((first - self.pages.address) // PAGE, (last - self.pages.address) // PAGE + 1)
        return all(self.saw[pin.number][page] == self.versions[page] for page in pages)

    def open(self, context, ranges, access):
        spans = [host(self.pages.address + start, end - start) for start, end in ranges]
        try:
            held = self.contexts[context].register_many(spans, access=access)
        except (ucx_md.DriverError, ucx_md.OutOfMemoryError) as error:
            assert error.args == ("injected",)
            return None
        except ucx_md.UnsupportedError:
            assert self.exclusive and self.held  # an open pin has fewer rights
            return None
        pins = [region.handle for region in held.regions(self.domain)]
        for span in spans:
            cursor, end = span.address, span.address + span.length
            for pin in pins:
                if pin.start <= cursor < pin.end and self.is_fresh(pin, cursor, end):
                    cursor = pin.end
            assert cursor >= end, "a byte is unpinned or stale"
        assert all(access in pin.access for pin in pins)
        return held, spans, pins

    @rule(context=st.integers(0, 1), ranges=st.lists(RANGES, min_size=1, max_size=3), access=RIGHTS)
    def register(self, context, ranges, access):
        if opened := self.open(context, ranges, access):
            self.held.append(opened)

    @rule(context=st.integers(0, 1), where=RANGES, access=RIGHTS)
    def touch(self, context, where, access):
        if opened := self.open(context, [where], access):
            opened[0].close()

    @rule(where=RANGES)
    def a_twin_of_an_open_registration_costs_no_pin(self, where):
        if first := self.open(0, [where], READ):
            count = len(self.domain.pins)
            self.open(0, [where], READ)[0].close()
            assert len(self.domain.pins) == count
            first[0].close()

    @precondition(lambda self: self.held)
    @rule(index=INDEX)
    def close(self, index):
        self.held.pop(index % len(self.held))[0].close()

    @rule(page=st.integers(0, PAGES - 1))
    def replace(self, page):
        self.pages.replace(page, page + 1)
        self.versions[page] += 1
        start, end = self.pages.at(page), self.pages.at(page + 1)
        for entry in self.held.copy():
            held, spans, pins = entry
            used = any(each.address < end and start < each.address + each.length for each in spans)
            pinned = any(pin.start < end and start < pin.end for pin in pins)
            if used or (pinned and self.exclusive):
                assert not held.valid
            # A set also holds the gaps that alignment closes between its views.
            elif not pinned or len(spans) == 1:
                assert held.valid
            if not held.valid:
                self.held.remove(entry)
                held.close()

    @rule(kind=st.sampled_from([ucx_md.DriverError, ucx_md.OutOfMemoryError]), after=st.booleans())
    def fail_a_pin(self, kind, after):
        self.failures = [kind("injected"), *[None] * after]

    @rule(context=st.integers(0, 1))
    def flush(self, context):
        self.contexts[context].flush()
        assert not any(region.idle for region in self.contexts[context].regions())

    @invariant()
    def the_books_agree_with_the_domain(self):
        listed = []
        for context in self.contexts:
            regions, stats = context.regions(), context.stats()
            idle = [region.length for region in regions if region.idle]
            assert len(idle) <= self.limits[0] and sum(idle) <= self.limits[1]
            assert stats.regions == len(regions)
            assert stats.registered_bytes == sum(region.length for region in regions)
            listed += [(region.address, region.address + region.length) for region in regions]

        def pinned():
            return sorted((pin.start, pin.end) for pin in self.domain.live.copy().values())

        assert eventually(lambda: pinned() == sorted(listed), 5)
        assert not self.domain.faults

    @invariant()
    def what_is_open_stays_pinned_and_fresh(self):
        for held, _, pins in self.held:
            assert held.valid and all(pin.number in self.domain.live for pin in pins)

    def teardown(self):
        if hasattr(self, "held"):
            for held, *_ in self.held:
                held.close()
            for context in self.contexts:
                context.flush()
            assert not self.domain.live


class ExclusiveCache(Cache):
    exclusive = True


@pytest.mark.parametrize("machine", [Cache, ExclusiveCache])
def test_the_cache_agrees_with_the_model(machine):
    need_watcher()
    limits = settings(
        max_examples=60,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(9840)(machine), settings=limits)
