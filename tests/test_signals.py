"""Signals that are put off."""

import signal

import pytest

from autoassign_jax.signals import StopRequest


def test_the_first_signal_is_noted_and_a_second_ctrl_c_stops_at_once():
    before = signal.getsignal(signal.SIGTERM)
    with StopRequest() as request:
        signal.raise_signal(signal.SIGTERM)
        assert request.number == signal.SIGTERM
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before


def test_an_interruption_waits_for_the_end_of_a_write():
    written = []
    with StopRequest(interrupts=True) as request, pytest.raises(KeyboardInterrupt), request.put_off():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
            written.append(number)
    assert len(written) == 2


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_hang_up_that_nohup_ignores_stays_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopRequest() as request:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert request.number == 0
