"""The conformance kit, for pytest. List this module in `pytest_plugins`, and then write, in a test file:

kernport_conformance = "acme"
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from kernport.errors import KernportError
from kernport.testing.conformance import Case, cases, run_case
from kernport.testing.summary import NO_KERNEL_RAN, as_record, failure_lines, summarize_target, summary_lines
from kernport.testing.targets import find_targets
from kernport.testing.transfers import served

SWITCH = "kernport_conformance"


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # one of xdist's workers sees only some of the cases
        config.pluginmanager.register(_Summary())


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> pytest.Collector | None:
    if name != SWITCH:
        return None
    if not isinstance(obj, str):
        raise collector.CollectError(f"{SWITCH} must be a backend's name, not {obj!r}")
    return _Backend.from_parent(collector, name=obj)


class _Backend(pytest.Collector):
    def setup(self) -> None:
        """`enable()` takes longer than most cases, so they share one."""
        stack = ExitStack()
        self.addfinalizer(stack.close)
        for device in self._devices:
            stack.enter_context(served(device))

    def collect(self) -> Iterator[pytest.Item]:
        try:
            listed = [case for target in find_targets(self.name) for case in cases(target)]
        except KernportError as error:
            raise self.CollectError(str(error)) from None
        if not listed:
            raise self.CollectError(f"{NO_KERNEL_RAN}: {self.name} has no device with a kernel to check")
        self._devices = {case.target.device for case in listed}
        for case in listed:
            place = f"{case.target.simulated or case.target.device}{'-small' * bool(case.target.limits)}"
            yield _CaseItem.from_parent(self, name=f"{place}, {case}".replace(", ", "-"), case=case)


class _CaseItem(pytest.Item):
    def __init__(self, *, case: Case, **fields: Any) -> None:
        super().__init__(**fields)
        self.case = case

    def runtest(self) -> None:
        outcome = run_case(self.case)
        self.user_properties.append((SWITCH, as_record(outcome)))
        if outcome.status == "skipped":
            pytest.skip(outcome.problems[0])
        if outcome.status == "failed":
            lines = failure_lines(f"{self.case.target}: {self.case}", outcome.problems, self.case.command)
            pytest.fail("\n".join(lines), pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


class _Summary:
    def __init__(self) -> None:
        self._records: dict[str, list[dict[str, Any]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record: Any = dict(report.user_properties).get(SWITCH)
        if record and report.when == "call":
            self._records.setdefault(record["target"], []).append(record)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._ran_no_kernel() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._records:
            terminalreporter.section("Kernport conformance")
        for target, records in self._records.items():
            for line in summary_lines(summarize_target(target, records)):
                terminalreporter.line(line)
        if self._ran_no_kernel():
            terminalreporter.line(f"FAILED; {NO_KERNEL_RAN}", red=True)

    def _ran_no_kernel(self) -> bool:
        ran = [record["kernels"] for records in self._records.values() for record in records]
        return bool(ran) and not any(ran)
