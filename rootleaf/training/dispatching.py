"""Carrying out the steps that training asks for: one run's, or several runs' in one program.

Training is a generator. It yields each `Dispatch`, and is sent the new state and its history.
"""

import contextlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rootleaf.errors import Interrupted, UserError
from rootleaf.input_pipeline.batching import Block
from rootleaf.training.step import History, Learner, Orders, State

Result = TypeVar("Result")


class Dispatch(NamedTuple):
    learner: Learner
    state: State
    orders: Orders
    block: Block


Training = Generator[Dispatch, tuple[State, History], Result]


def alone(training: Training[Result]) -> Result:
    with contextlib.closing(training):
        try:
            learner, *arguments = next(training)
            while True:
                learner, *arguments = training.send(learner.run_steps(*arguments))
        except StopIteration as end:
            return end.value


def together(trainings: Sequence[Training[Any]]) -> None:
    """Take the steps of runs that differ only in their seed, with the kernel launches of one."""
    answers: dict[int, Any] = dict.fromkeys(range(len(trainings)))
    learner, interruption = None, None
    with contextlib.ExitStack() as stack:
        for training in trainings:
            stack.callback(training.close)
        while True:
            asked = {}
            for place, answer in answers.items():
                try:
                    asked[place] = trainings[place].send(answer)
                except StopIteration:
                    continue
                except Interrupted as stop:  # the others have the signal too, and save next
                    interruption = stop
            if not asked:
                break
            first = next(iter(asked.values()))
            learner = learner or first.learner
            if any(dispatch.learner.layout != learner.layout for dispatch in asked.values()):
                raise UserError("These runs divide their batches differently. Drop --together.")
            # A run that has ended keeps its place, so that nothing is compiled again.
            idle = first._replace(orders=first.orders._replace(steps=np.int32(0)))
            places = (asked.get(place, idle)[1:] for place in range(len(trainings)))
            results = learner.run_steps_together(*zip(*places, strict=True))
            answers = {place: results[place] for place in asked}
    if interruption:
        raise interruption
