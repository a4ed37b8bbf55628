"""The threads that run kernels.

A caller offers each seat of its job to a worker, and takes the first seat itself. All of them run
the same function, which draws tasks from its seat's share and then from the others'. So a job
never waits for a worker that has not started on it, and callers that come together share the
workers out. A worker spins for a fraction of a millisecond after a job, and then sleeps.

Threads and locks are those of Python's C API, which exist on every platform and need no GIL.
"""

import ctypes
import math
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from .codegen.cores import fetch_and_add, float_mode, load, pause, set_float_mode, swap
from .codegen.emit import (
    I32,
    I64,
    PTR,
    VOID,
    Index,
    Value,
    call_at,
    ceil_div,
    constant,
    maximum,
    minimum,
    own_address,
    product,
    unravel,
)
from .codegen.flow import call_symbol, function, leave, loop, when, while_
from .codegen.isa import Isa
from .codegen.memory import Pointer, Variable, on_stack
from .codegen.module import Module, Symbol, current, new_module
from .codegen.native import address_of_function, link

MOST_THREADS = 128
_SPINS = 16_000

# Records are this many 64-bit words apart, so that no two share a pair of cache lines.
_RECORD = 16
# The pool's record, which is followed by one for each worker.
_WORKERS, _CALLERS, _CALLS, _ACQUIRE, _RELEASE = range(5)
# A worker's record: its mailbox, the lock that it sleeps on, and the one that a caller waits on.
_MAILBOX, _WAKE, _DONE = range(3)
# A seat's record, on the caller's stack.
_NEXT_TASK, _EMPTY_SHARES, _FINISHED, _NUMBER, _SEATS = range(5)
_BODY, _FRAME, _PARAMETERS, _FLOAT_MODE, _WORKER = range(5, 10)
# A mailbox holds one of these, or the address of a seat plus how far the worker is with it.
_IDLE, _ASLEEP = 0, 1
_OFFERED, _RUNNING, _AWAITED = 0, 1, 2

_state = np.zeros((MOST_THREADS, _RECORD), np.int64)
_words = _state[0].data
_GROWING, _COUNTING = threading.Lock(), threading.Lock()


@cache
def usable_cores() -> int:
    """How many the process may run on, within its container's quota."""
    return max(1, min(os.process_cpu_count() or 1, _quota(Path("/sys/fs/cgroup")), MOST_THREADS))


def _quota(cgroup: Path) -> int:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        match [word for name in names for f in cgroup.glob(name) for word in f.read_text().split()]:
            case [time, period] if time.isdecimal():
                return math.ceil(int(time) / int(period))
    return MOST_THREADS


def start_workers(isa: Isa, threads: int) -> None:
    """Make sure that this many threads, the caller's included, can take part in a job."""
    if _words[_WORKERS] >= threads - 1:
        return
    api, (pool, *workers) = ctypes.pythonapi, _state
    new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
    with _GROWING:
        pool[_ACQUIRE] = address_of_function(api.PyThread_acquire_lock)
        pool[_RELEASE] = address_of_function(api.PyThread_release_lock)
        for worker in workers[pool[_WORKERS] : threads - 1]:
            for field in (_WAKE, _DONE):
                worker[field] = lock = new_lock()
                api.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
            entry = link(Symbol(f"serve_{isa}", _module(isa)))
            api.PyThread_start_new_thread(*map(ctypes.c_void_p, (entry, worker.ctypes.data)))
            pool[_WORKERS] += 1


def count_call(change: int) -> None:
    """Note that a whole call begins or ends. Between its kernels too, it keeps a core busy."""
    with _COUNTING:
        _words[_CALLS] += change


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _GROWING, _COUNTING
    _GROWING, _COUNTING, _state[:] = threading.Lock(), threading.Lock(), 0
    usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


class Team:
    """The threads of a job, as the function that they all run sees them."""

    def __init__(self, seat: Value) -> None:
        self._record, own = seat, Pointer(seat, I64)
        self.seat, self.size = own[_NUMBER], own[_SEATS]
        self._first_seat = own + self.seat * -_RECORD

    def tasks(self, *counts: Index) -> Iterator[list[Value]]:
        """This thread's part of a grid of tasks. Neighbouring tasks tend to go to one thread."""
        count, isa, task = product(counts), current().isa, Variable(0)

        def draws() -> Value:
            draw = Symbol(f"draw_{isa}", _module(isa))
            task.value = call_symbol(draw, self._record, count, result=I64)
            return task.value < count

        with while_(draws):
            yield unravel(task.value, counts)

    def rounds(self, count: Index, shares: Value) -> Iterator[tuple[Value, Value]]:
        """This thread's part of rounds that each need all of the last: a round, and a share of it.

        A thread keeps to one share, and takes another only if nobody has begun that.
        """
        finished = self._first_seat + _FINISHED
        with when(self.seat < shares), while_(lambda: load(finished) < count * shares):
            round = minimum(load(finished) // shares, count - 1)
            for turn in loop(shares):
                share = (self.seat + turn) % shares
                begun = self._first_seat + (share * _RECORD + _NEXT_TASK)
                with when(load(begun).equals(round)), when(swap(begun, round, round + 1)):
                    yield round, share
                    fetch_and_add(finished, 1)
            pause()

    def is_last(self, count: Index) -> Value:
        """Count a task as done. Whether all of this many are, so that their results can be read."""
        return (fetch_and_add(self._first_seat + _FINISHED, 1) + 1).equals(count)

    def pieces(self, count: Index, most: Index) -> Iterator[tuple[Value, Value]]:
        """This thread's part of so many items: the first of each of its runs, and the length."""
        for (task,) in self.tasks(ceil_div(count, most)):
            yield task * most, minimum(count - task * most, most)


def equal_share(count: Index, number: Value, shares: Index) -> tuple[Value, Value]:
    """The first item and the length of one of some equal shares."""
    first = count * number // shares
    return first, count * (number + 1) // shares - first


def run_together(body: Value, frame: Value, parameters: Value, seats: Value) -> None:
    """Call `body(frame, parameters, seat)` on up to this many threads, until its tasks are done."""
    isa = current().isa
    call_symbol(Symbol(f"run_{isa}", _module(isa)), body, frame, parameters, seats)


@cache
def _module(isa: Isa) -> Module:
    with new_module(isa) as module:
        with function(f"serve_{isa}", PTR) as (worker,):
            _serve(Pointer(worker, I64))
        with function(f"run_{isa}", PTR, PTR, PTR, I64) as arguments:
            _run(*arguments)
        with function(f"draw_{isa}", PTR, I64, result=I64) as (seat, count):
            _draw(Pointer(seat, I64), count)
    return module


def _pool() -> Pointer:
    return Pointer(own_address(_state.ctypes.data), I64)


def _run(body: Value, frame: Value, parameters: Value, count: Value) -> None:
    # Workers treat denormals as the caller does.
    seats, mode = on_stack(I64, MOST_THREADS * _RECORD), float_mode()
    seats[_FINISHED] = 0
    for number in loop(count):
        seat = seats + number * _RECORD
        seat[_NEXT_TASK] = seat[_EMPTY_SHARES] = 0
        seat[_NUMBER], seat[_SEATS], seat[_FLOAT_MODE] = number, count, mode
        call = seat.to(PTR)
        call[_BODY], call[_FRAME], call[_PARAMETERS] = body, frame, parameters
    with when(count.equals(1)):
        _take(seats)
        leave()

    pool, taken = _pool(), Variable(1)
    workers, callers = load(pool + _WORKERS), fetch_and_add(pool + _CALLERS, 1) + 1
    fair_share = minimum(count, (workers + 1) // maximum(callers, load(pool + _CALLS)))
    for index in loop(workers):
        with when(taken.value < fair_share):
            seat = seats + taken.value * _RECORD
            with when(_offer(seat, pool + (index + 1) * _RECORD)):
                taken.value += 1
    _take(seats)
    for number in loop(taken.value, start=1):
        _close(seats + number * _RECORD)
    fetch_and_add(pool + _CALLERS, -1)


def _draw(seat: Pointer, count: Value) -> None:
    """Return the number of a task, or `count` if none is left."""
    own, seats = seat[_NUMBER], seat[_SEATS]
    with while_(lambda: seat[_EMPTY_SHARES] < seats):
        share = (own + seat[_EMPTY_SHARES]) % seats
        first, length = equal_share(count, share, seats)
        drawn = fetch_and_add(seat + ((share - own) * _RECORD + _NEXT_TASK), 1)
        with when(drawn < length):
            leave(first + drawn)
        seat[_EMPTY_SHARES] += 1
    leave(count)


def _take(seat: Pointer) -> None:
    call = seat.to(PTR)
    call_at(call[_BODY], VOID, call[_FRAME], call[_PARAMETERS], seat.address)


def _offer(seat: Pointer, worker: Pointer) -> Value:
    """Whether the worker was free to be given the seat."""
    seat.to(PTR)[_WORKER] = worker.address
    mailbox, offer = worker + _MAILBOX, seat.number + _OFFERED
    given = Variable(swap(mailbox, _IDLE, offer))
    with when(~given.value), when(swap(mailbox, _ASLEEP, offer)):
        _release(worker, _WAKE)
        given.value = True
    return given.value


def _close(seat: Pointer) -> None:
    """Take the seat back, or else wait for its worker's last task."""
    worker = Pointer(seat.to(PTR)[_WORKER], I64)
    mailbox, running, spins = worker + _MAILBOX, seat.number + _RUNNING, Variable(0)
    with when(~swap(mailbox, seat.number + _OFFERED, _IDLE)):
        with while_(lambda: load(mailbox).equals(running) & (spins.value < _SPINS)):
            pause()
            spins.value += 1
        # The worker may have lost its core, and can then have this one.
        with (
            when(spins.value.equals(_SPINS)),
            when(swap(mailbox, running, seat.number + _AWAITED)),
        ):
            _acquire(worker, _DONE)
            swap(mailbox, seat.number + _AWAITED, _ASLEEP)


def _serve(worker: Pointer) -> None:
    mailbox, spins = worker + _MAILBOX, Variable(0)
    with while_(lambda: True):
        offer = load(mailbox)
        with when(offer > _ASLEEP), when(swap(mailbox, offer, offer + _RUNNING)):
            seat = Pointer.at(offer, I64)
            set_float_mode(seat[_FLOAT_MODE])
            _take(seat)
            with when(~swap(mailbox, offer + _RUNNING, _IDLE)):
                _release(worker, _DONE)
                _acquire(worker, _WAKE)
            spins.value = 0
        pause()
        spins.value += 1
        with when(spins.value > _SPINS), when(swap(mailbox, _IDLE, _ASLEEP)):
            _acquire(worker, _WAKE)
            spins.value = 0


def _acquire(worker: Pointer, lock: int) -> None:
    call_at(_pool().to(PTR)[_ACQUIRE], I32, worker.to(PTR)[lock], constant(True, I32))


def _release(worker: Pointer, lock: int) -> None:
    call_at(_pool().to(PTR)[_RELEASE], VOID, worker.to(PTR)[lock])
