"""The thread team, in native code. A process links one copy, which all its engines share.

Threads never wait for each other, only for work to be finished. A job's blocks are numbered through
all its steps. Each seat at the job owns an equal range of each step, claims from it a few blocks at
a time, and then claims from the others' ranges. A step is over when its blocks are, so a thread
that is slow, or never arrives, holds up nothing but the blocks that it has claimed.

`runtime.drivers.cpu.thread_pool` fills in the words of a job and of its steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, Operand, constant
from tempra.backends.cpu.machines import Machine

_LINE = 16  # words: two cache lines, since processors fetch them in pairs
_MOST_WORKERS = 1023

# A job's words. A step's are its function, its picks and its number of blocks.
_THREADS, _BUDGET, _STEPS, _STEP_COUNT, _CELLS, _WORKSPACE, _WORKSPACE_BYTES, _COUNTERS = range(8)
_STEP_WORDS = 3
# Its counters, a line each: blocks finished, workers not yet gone, then each seat's next block.
_FINISHED, _PRESENT, _SEATS_TAKEN, _SEATS, _CLAIMS = 0, _LINE, _LINE + 1, _LINE + 2, 2 * _LINE

# The team's first line counts the busy threads. Each other is a worker's mailbox and its lock.
# A mailbox holds one of these states, or the address of a job that is on offer.
_TEAM = IrValue("@team", "ptr")
_TEAM_WORDS = (1 + _MOST_WORKERS) * _LINE
_VACANT, _ASLEEP, _IDLE, _WORKING = range(4)

_SPINS = 512  # before a waiting thread starts yielding, in case it waits for its own core
_YIELDS = 1000  # before an idle worker sleeps: about a millisecond, which bridges runs in a row
_CLAIM_SHARE = 3  # a claim takes this fraction of what is left, so that the last ones are small

_JOB, _MAILBOX = IrValue("%job", "ptr"), IrValue("%mailbox", "ptr")
_SEAT = IrValue("%seat", "i64")
_ZERO, _ONE = constant(0, "i64"), constant(1, "i64")


def team_module(machine: Machine) -> str:
    functions: list[tuple[str, list[IrValue], Callable[[_Atomics], None]]] = [
        ("internal void @work", [_JOB, _SEAT], _work),
        ("internal void @serve", [_MAILBOX], _serve),
        ("void @tempra_run", [_JOB], _run),
        ("void @tempra_forget", [], _forget),
    ]
    parts = [f"@team = internal global [{_TEAM_WORDS} x i64] zeroinitializer, align 128"]
    for signature, parameters, emit in functions:
        b = _Atomics(machine)
        emit(b)
        parts += [*b.declarations, b.definition(signature, parameters)]
    return "\n".join(dict.fromkeys(parts))


class _Atomics(IrBuilder):
    def at(self, words: IrValue, number: IrValue | int) -> IrValue:
        return self.advanced(words, number, "i64")

    def line(self, words: IrValue, number: IrValue) -> IrValue:
        return self.at(words, self.binary("mul", number, _LINE))

    def word(self, words: IrValue, number: int, element: str = "i64") -> IrValue:
        return self.read(self.at(words, number), element)

    def peek(self, pointer: IrValue) -> IrValue:
        return self.compute(f"load atomic i64, {pointer} acquire, align 8", "i64")

    def add(self, pointer: IrValue, amount: IrValue | int) -> IrValue:
        """Gives the value from before."""
        return self.compute(f"atomicrmw add {pointer}, {_word(amount)} acq_rel", "i64")

    @contextmanager
    def if_swapped(
        self, pointer: IrValue, old: IrValue | int, new: IrValue | int
    ) -> Iterator[None]:
        instruction = f"cmpxchg {pointer}, {_word(old)}, {_word(new)} acq_rel acquire"
        pair = self.compute(instruction, "{i64, i1}")
        with self.when(self.compute(f"extractvalue {pair}, 1", "i1")):
            yield

    def wait_while(self, predicate: str, pointer: IrValue, goal: Operand) -> None:
        spins = self.variable(_ZERO)
        for _ in self.repeat(lambda: self.compare(predicate, self.peek(pointer), goal)):
            spins.set(self.binary("add", spins.get(), 1))
            for is_patient in self.either(self.compare("slt", spins.get(), _SPINS)):
                if not is_patient:
                    self.external("sched_yield", "i32")
                elif self.machine.is_arm:
                    self.do("call void @llvm.aarch64.hint(i32 1)")
                else:
                    self.do("call void @llvm.x86.sse2.pause()")

    def sleep_on(self, lock: IrValue) -> None:
        """CPython's own locks need no GIL, and exist wherever Python does."""
        self.external("PyThread_acquire_lock", "i32", lock, constant(1, "i32"))


def _run(b: _Atomics) -> None:
    """Offer the job to as many workers as the budget of cores allows, and take the first seat."""
    counters, budget = b.word(_JOB, _COUNTERS, "ptr"), b.word(_JOB, _BUDGET)
    free = b.binary("sub", budget, b.add(_TEAM, 1))
    seats = b.intrinsic("smax", b.intrinsic("smin", b.word(_JOB, _THREADS), free), 1)
    b.write(b.at(counters, _FINISHED), _ZERO)
    b.write(b.at(counters, _SEATS_TAKEN), _ONE)
    b.write(b.at(counters, _SEATS), seats)
    for seat in b.count(_ZERO, seats):
        b.write(b.line(b.at(counters, _CLAIMS), seat), _ZERO)

    job, present = b.convert("ptrtoint", _JOB, "i64"), b.at(counters, _PRESENT)
    workers = b.intrinsic("smin", b.binary("sub", budget, 1), _MOST_WORKERS)
    asked, filled = b.variable(_ZERO), b.variable(_ONE)

    def has_room() -> IrValue:
        return b.binary(
            "and", b.compare("slt", asked.get(), workers), b.compare("slt", filled.get(), seats)
        )

    for _ in b.repeat(has_room):
        asked.set(b.binary("add", asked.get(), 1))
        mailbox = b.line(_TEAM, asked.get())
        state = b.peek(mailbox)
        with b.when(b.compare("ule", state, _IDLE)):
            _offer(b, mailbox, state, job, lambda: filled.set(b.binary("add", filled.get(), 1)))
    helpers = b.binary("sub", filled.get(), 1)
    b.add(present, helpers)
    b.add(_TEAM, helpers)

    b.do(f"call void @work({_JOB}, {_ZERO})")

    for worker in b.count(_ZERO, asked.get()):  # take back the offers that came too late
        with b.if_swapped(b.line(b.at(_TEAM, _LINE), worker), job, _IDLE):
            _depart(b, present)
    b.wait_while("ne", present, 0)
    b.add(_TEAM, -1)


def _offer(
    b: _Atomics, mailbox: IrValue, state: IrValue, job: IrValue, made: Callable[[], None]
) -> None:
    """Workers start on first use. If one cannot, its offers are just taken back."""
    with b.when(b.compare("eq", state, _VACANT)), b.if_swapped(mailbox, _VACANT, _WORKING):
        lock = b.external("PyThread_allocate_lock", "ptr")
        b.sleep_on(lock)
        b.write(b.at(mailbox, 1), lock)
        b.add(mailbox, _IDLE - _WORKING)
        b.external("PyThread_start_new_thread", "i64", IrValue("@serve", "ptr"), mailbox)
    expected = b.select(b.compare("eq", state, _VACANT), _IDLE, state)
    with b.if_swapped(mailbox, expected, job):
        made()
        with b.when(b.compare("eq", state, _ASLEEP)):
            b.external("PyThread_release_lock", "void", b.word(mailbox, 1, "ptr"))


def _serve(b: _Atomics) -> None:
    """A worker's life."""
    yields = b.variable(_ZERO)
    for _ in b.repeat(lambda: constant(True, "i1")):
        offer = b.peek(_MAILBOX)
        with b.when(b.compare("ugt", offer, _WORKING)), b.if_swapped(_MAILBOX, offer, _WORKING):
            job = b.convert("inttoptr", offer, "ptr")
            counters = b.word(job, _COUNTERS, "ptr")
            b.do(f"call void @work({job}, {b.add(b.at(counters, _SEATS_TAKEN), 1)})")
            b.add(_MAILBOX, _IDLE - _WORKING)
            _depart(b, b.at(counters, _PRESENT))
            yields.set(_ZERO)
        b.external("sched_yield", "i32")
        yields.set(b.binary("add", yields.get(), 1))
        with (
            b.when(b.compare("sgt", yields.get(), _YIELDS)),
            b.if_swapped(_MAILBOX, _IDLE, _ASLEEP),
        ):
            b.sleep_on(b.word(_MAILBOX, 1, "ptr"))
            yields.set(_ZERO)


def _depart(b: _Atomics, present: IrValue) -> None:
    """After this the job's memory may be gone."""
    b.add(_TEAM, -1)
    b.add(present, -1)


def _work(b: _Atomics) -> None:
    counters = b.word(_JOB, _COUNTERS, "ptr")
    finished, seats = b.at(counters, _FINISHED), b.word(counters, _SEATS)
    own_start = b.binary("mul", _SEAT, b.word(_JOB, _WORKSPACE_BYTES))
    workspace = b.advanced(b.word(_JOB, _WORKSPACE, "ptr"), own_start, "i8")
    earlier = b.variable(_ZERO)

    def do(step: IrValue, first: IrValue, last: IrValue) -> None:
        function, picks = b.word(step, 0, "ptr"), b.word(step, 1, "ptr")
        cells = b.word(_JOB, _CELLS, "ptr")
        b.do(f"call void {function.name}({cells}, {picks}, {first}, {last}, {workspace})")

    for number in b.count(_ZERO, b.word(_JOB, _STEP_COUNT)):
        step = b.at(b.word(_JOB, _STEPS, "ptr"), b.binary("mul", number, _STEP_WORDS))
        blocks, start = b.word(step, 2), earlier.get()
        earlier.set(end := b.binary("add", start, blocks))
        b.write(workspace, _ZERO)
        for is_alone in b.either(b.compare("eq", seats, 1)):
            if is_alone:
                do(step, _ZERO, blocks)
                continue
            crowded = b.compare("sgt", b.peek(_TEAM), b.word(_JOB, _BUDGET))
            with b.when(b.binary("and", crowded, b.compare("ne", _SEAT, 0))):
                b.leave()  # another caller needs the core
            for turn in b.count(_ZERO, seats):
                with b.when(b.compare("slt", b.peek(finished), end)):
                    seat = b.binary("urem", b.binary("add", _SEAT, turn), seats)
                    done = b.variable(_ZERO)
                    for first, last in _claims(b, counters, seat, start, blocks):
                        do(step, first, last)
                        done.set(b.binary("add", done.get(), b.binary("sub", last, first)))
                    with b.when(b.compare("ne", done.get(), 0)):
                        b.add(finished, done.get())
            b.wait_while("slt", finished, end)


def _claims(
    b: _Atomics, counters: IrValue, seat: IrValue, start: IrValue, blocks: IrValue
) -> Iterator[tuple[IrValue, IrValue]]:
    """Claim what is left of a seat's range. Its counter only ever rises, so it needs no reset."""
    counter, seats = b.line(b.at(counters, _CLAIMS), seat), b.word(counters, _SEATS)

    def boundary(number: IrValue) -> IrValue:
        """Rounded up, so that a lone block falls to the caller."""
        rounded = b.binary("add", b.binary("mul", blocks, number), b.binary("sub", seats, 1))
        return b.binary("add", start, b.binary("udiv", rounded, seats))

    low, high = boundary(seat), boundary(b.binary("add", seat, 1))
    seen = b.variable(_ZERO)

    def has_work() -> IrValue:
        seen.set(b.peek(counter))
        return b.compare("slt", b.intrinsic("smax", seen.get(), low), high)

    for _ in b.repeat(has_work):
        first = b.intrinsic("smax", seen.get(), low)
        share = b.binary("udiv", b.binary("sub", high, first), _CLAIM_SHARE)
        last = b.binary("add", first, b.intrinsic("smax", share, 1))
        with b.if_swapped(counter, seen.get(), last):
            yield b.binary("sub", first, start), b.binary("sub", last, start)


def _forget(b: _Atomics) -> None:
    """In the child of a fork, no worker exists and no thread is busy."""
    b.do(f"call void @llvm.memset({_TEAM}, i8 0, i64 {8 * _TEAM_WORDS}, i1 false)")


def _word(number: IrValue | int) -> IrValue:
    return constant(number, "i64") if isinstance(number, int) else number
