"""Runs the tests that use one fixture in a second pytest process, because it changes torch for good.

All of them share the child, and each is reported here as any other test is.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

_PIPE = "KERNPORT_TEST_PIPE"


class ChildRunner:
    def __init__(self, fixture):
        self.fixture, self.child = fixture, None
        self.parent = Connection(int(os.environ.pop(_PIPE))) if _PIPE in os.environ else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not self._belongs_in_child(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            report.nodeid = item.nodeid  # xdist appends a test's group to it
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _belongs_in_child(self, item):
        return self.fixture in getattr(item, "fixturenames", ())

    def _reports(self, item):
        config = item.config
        if not self.child:
            self._start(item)
        try:
            self.pipe.send(item.location)
            reports = self.pipe.recv()
        except (EOFError, OSError):
            code, self.child = self.child.wait(), None
            self.output.seek(0)
            message = f"the child process ended with {code}:\n{self.output.read()[-6000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        return [config.hook.pytest_report_from_serializable(config=config, data=data) for data in reports]

    def _start(self, item):
        self.pipe, theirs = Pipe()
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - as long as the child
        option = item.config.option
        options = [f"--tb={option.tbstyle}", f"--capture={option.capture}", "-p", "no:cacheprovider"]
        files = {str(other.path) for other in item.session.items if self._belongs_in_child(other)}
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-qq", *options, *sorted(files)],
                cwd=item.config.rootpath,
                env=os.environ | {_PIPE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdout=None if option.capture == "no" else self.output,
                stderr=subprocess.STDOUT,
            )

    def pytest_unconfigure(self):
        if self.child:
            self.pipe.close()
            self.child.wait()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        """In the child: runs each test that the parent names."""
        if not self.parent:
            return None
        config, items = session.config, {item.location: item for item in session.items}
        while True:
            try:
                item = items[self.parent.recv()]
            except EOFError:
                return True
            session._setupstate.teardown_exact(item)
            reports = runtestprotocol(item, log=False, nextitem=item.parent)  # keeps the module's fixtures
            serialize = config.hook.pytest_report_to_serializable
            self.parent.send([serialize(config=config, report=report) for report in reports])
