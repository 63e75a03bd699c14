"""Several hosts: the first schedules, and broadcasts each step's inputs to the others' runners."""

import functools

from flashjax.engine.interrupts import uninterrupted
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.step import GrammarMasks, PendingOutput, RunnerOutput, SchedulerOutput
from sharding.multihost import Hosts

_RESET, _READ = "reset", "read"


class BroadcastingRunner:
    """The first host's runner.

    The others finish a step once they are told of it, so Ctrl-C waits until this host has too.
    """

    def __init__(self, runner: ModelRunner, hosts: Hosts) -> None:
        self._runner, self._hosts, hosts.serving = runner, hosts, True

    def reset(self) -> None:
        self._hosts.send(_RESET)
        self._runner.reset()

    def close(self) -> None:
        self._runner.close()

    @uninterrupted()
    def execute(self, plan: SchedulerOutput) -> None:
        self._hosts.send(plan)
        self._runner.execute(plan)

    @uninterrupted()
    def sample(self, masks: GrammarMasks) -> PendingOutput:
        self._hosts.send(masks)
        return PendingOutput(functools.partial(self._read, self._runner.sample(masks)))

    @uninterrupted()
    def _read(self, pending: PendingOutput) -> RunnerOutput:
        self._hosts.send(_READ)
        return pending.result()


def run_follower(runner: ModelRunner, hosts: Hosts) -> None:
    """Make the same calls as the first host's runner, until that host leaves."""
    pending = PendingOutput(RunnerOutput)
    while (message := hosts.receive()) is not None:
        if isinstance(message, SchedulerOutput):
            runner.execute(message)
        elif message == _RESET:
            runner.reset()
        elif message == _READ:
            pending.result()  # Scoring a prompt has collectives.
        else:
            pending = runner.sample(message)
