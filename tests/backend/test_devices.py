"""Several devices and processes give the answers of one. All traffic stays on loopback."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jaxfit.backend.devices import core_count, on_all_cores


def launch(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, Path(__file__).with_name("hosts.py"), str(processes)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = [
        subprocess.Popen([*command, str(rank), str(port)], env=direct, **pipes)
        for rank in range(processes)
    ]
    try:
        return [(each.communicate(timeout=240)[0], each.returncode) for each in running]
    finally:
        for each in running:
            each.kill()


@pytest.mark.thorough
def test_four_virtual_devices():
    ((output, code),) = launch(1)
    assert code == 0 and "finished" in output, output


def test_two_processes_and_then_the_death_of_one():
    (first, code), (second, _) = launch(2)
    assert "equal\n" in first and "equal\n" in second, first + second
    assert code != 0 and "finished\n" not in first


def test_work_on_all_cores_may_itself_ask_for_all_cores():
    counts = range(2, 3 + core_count())
    found = on_all_cores(lambda count: on_all_cores(abs, range(count)), counts)
    assert found == [[*range(count)] for count in counts]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_abandons_the_work_that_has_not_begun():
    begun, released, waiting = [], threading.Event(), threading.main_thread().ident

    def work(item):
        begun.append(item)
        if item == 0:
            released.wait(0.5)
            signal.pthread_kill(waiting, signal.SIGINT)
        released.wait(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        on_all_cores(work, range(10 * core_count()))
    signal.signal(signal.SIGINT, previous)
    released.set()
    on_all_cores(abs, range(core_count()))
    assert len(begun) <= core_count()
