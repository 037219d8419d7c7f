"""`ucx-md doctor`: check the machine, try each domain, and say what to change."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import ucx_md
from ucx_md._base.types import DomainInfo
from ucx_md._cli import device_checks, host_checks, machine, output, round_trip, worker
from ucx_md._cli.finding import Finding
from ucx_md._domains import discovery

_log = logging.getLogger("ucx_md")
_MACHINE_CHECKS = {**host_checks.CHECKS, **device_checks.CHECKS}


def _check_machine() -> Iterator[Finding]:
    for name, check in _MACHINE_CHECKS.items():
        try:
            yield from check()
        except ucx_md.InvalidParamError as error:
            yield Finding(name, "fail", str(error), "correct the variable, or unset it")
        except Exception as error:
            _log.info("the check of %s failed", name, exc_info=True)
            yield Finding(
                name, "fail", discovery.explain_error(error), "run with -v for the traceback"
            )


def _try(domain: DomainInfo, size: int) -> Finding:
    if not domain.available:
        return Finding(domain.name, "note", f"unavailable: {domain.reason}")
    _log.info("trying %s", domain.name)
    try:
        done = "; ".join(worker.results(round_trip.__name__, "steps", domain.name, size))
    except worker.WorkerError as error:
        return Finding(domain.name, "fail", str(error), "run with -v for the traceback")
    return Finding(domain.name, "ok", done or "opened it; it neither registers nor allocates")


def _unmet(name: str, trips: Sequence[Finding]) -> str | None:
    """Say why a required domain does not work, or return None if it works.

    A plain "ib" is met if any one of its devices works.
    """
    name = discovery.canonical(name)
    matches = [trip for trip in trips if name in (trip.check, trip.check.partition(":")[0])]
    if not matches:
        return f"there is no such domain; this machine has {', '.join(t.check for t in trips)}"
    return None if any(trip.status == "ok" for trip in matches) else matches[0].detail


def _print(finding: Finding) -> None:
    verdict = "FAIL" if finding.status == "fail" else finding.status
    label = f"  {verdict:<5}{finding.check:<13} "
    output.line(label, finding.detail, verdict=verdict)
    if finding.advice:
        output.line(f"{'-> ':>{len(label) + 3}}", finding.advice)


def run(required: Sequence[str], size: int, as_json: bool) -> int:
    def section(title: str, findings: Iterator[Finding]) -> list[Finding]:
        if as_json:
            return list(findings)
        output.line(title)
        printed = []
        for finding in findings:
            _print(finding)
            printed.append(finding)
        output.line()
        return printed

    checks = section("Machine", _check_machine())
    trips = section("Domains", (_try(domain, size) for domain in ucx_md.domains()))
    unmet = {name: reason for name in required if (reason := _unmet(name, trips))}
    if as_json:
        output.as_json(
            {
                "machine": machine.describe(),
                "checks": [finding._asdict() for finding in checks],
                "domains": [finding._asdict() for finding in trips],
                "required": {name: name not in unmet for name in required},
            }
        )
    else:
        counts = Counter(finding.status for finding in checks + trips)
        working = ", ".join(trip.check for trip in trips if trip.status == "ok") or "none"
        summary = f"{working}. Warnings: {counts['warn']}. Failures: {counts['fail']}."
        output.line("Working domains: ", summary)
    for name, reason in unmet.items():
        _log.error("%s is required, but does not work: %s", name, reason)
    return 1 if unmet else 0
