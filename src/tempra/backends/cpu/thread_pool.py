"""The thread pool, as LLVM IR. A process links one copy, which all its engines share.

Threads never wait for each other, only for work to be finished. A job's blocks are numbered through
all its steps. Each thread that joins a job gets a rank, and owns an equal range of each step. It
claims from that range a few blocks at a time, and then steals from the others' ranges. A step is
over when its blocks are, so a thread that is slow, or never arrives, holds up nothing but the
blocks that it has claimed.

The pool calls only the C library, so an exported engine runs this same code. The words of a job are
filled in by `runtime/drivers/cpu/thread_pool.py`, and by `cpu/driver.c` in the export's runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, Operand, constant
from tempra.backends.cpu.machines import Machine

_LINE = 16  # in words. It is two cache lines, since processors fetch them in pairs.
_MOST_WORKERS = 1023

# A job's words. A step's are its function, its picks and its number of blocks.
_THREADS, _BUDGET, _STEPS, _STEP_COUNT, _CELLS, _WORKSPACE, _WORKSPACE_BYTES, _COUNTERS = range(8)
_STEP_WORDS = 3
# A job's counters. The first line counts the finished blocks. The second counts the workers that
# have not yet left, the ranks given out and all the ranks. Then each rank's next block has a line.
_FINISHED, _PRESENT, _RANKS_TAKEN, _RANKS, _CLAIMS = 0, _LINE, _LINE + 1, _LINE + 2, 2 * _LINE

# A loop's words, of which it writes the last two. A call's are its job and its number of ports.
_CALLS, _CALL_COUNT, _TABLE, _ROUNDS, _STATUS, _ROUNDS_DONE, _GOES_ON = range(7)
_CALL_WORDS = 2

# The pool's first line counts the busy threads, and each other line belongs to one worker.
_POOL = IrValue("@pool", "ptr")
_POOL_WORDS = (1 + _MOST_WORKERS) * _LINE
# A worker's line starts with its mailbox, which holds a state or the address of a job on offer.
_NOT_STARTED, _ASLEEP, _IDLE, _WORKING = range(4)
_THREAD_HANDLE, _SEMAPHORE = 1, 2  # A sem_t takes four words.

_SPINS = 512  # before a waiting thread starts yielding, in case it waits for its own core
_YIELDS = 1000  # before an idle worker sleeps. That is about a millisecond, and bridges two runs.
_CLAIM_SHARE = 3  # A claim takes this fraction of what is left, so that the last ones are small.

_JOB, _LOOP, _MAILBOX = (IrValue(name, "ptr") for name in ("%job", "%loop", "%mailbox"))
_RANK, _NULL = IrValue("%rank", "i64"), IrValue("null", "ptr")
_ZERO, _ONE = constant(0, "i64"), constant(1, "i64")


def pool_module(machine: Machine, prefix: str = "tempra") -> str:
    """It defines `PREFIX_run(job)`, `PREFIX_loop(loop)`, and `PREFIX_forget()` for after a fork."""
    functions: list[tuple[str, list[IrValue], Callable[[_Atomics], None]]] = [
        ("internal void @work", [_JOB, _RANK], _work),
        ("internal void @serve", [_MAILBOX], _serve),
        (f"void @{prefix}_run", [_JOB], _run),
        (f"void @{prefix}_loop", [_LOOP], partial(_loop, f"@{prefix}_run")),
        (f"void @{prefix}_forget", [], _forget),
    ]
    parts = [f"@pool = internal global [{_POOL_WORDS} x i64] zeroinitializer, align 128"]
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
        """Add atomically, and give the value from before."""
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

    def sleep_on(self, semaphore: IrValue) -> None:
        """A signal ends the wait with an error, and the thread then waits again."""
        for _ in self.repeat(lambda: self.has_failed("sem_wait", semaphore)):
            pass

    def has_failed(self, function: str, *arguments: IrValue) -> IrValue:
        return self.compare("ne", self.external(function, "i32", *arguments), 0)


def _run(b: _Atomics) -> None:
    """Offer the job to as many workers as the budget of cores allows, and take rank 0."""
    counters, budget = b.word(_JOB, _COUNTERS, "ptr"), b.word(_JOB, _BUDGET)
    free = b.binary("sub", budget, b.add(_POOL, 1))
    ranks = b.intrinsic("smax", b.intrinsic("smin", b.word(_JOB, _THREADS), free), 1)
    b.write(b.at(counters, _FINISHED), _ZERO)
    b.write(b.at(counters, _RANKS_TAKEN), _ONE)
    b.write(b.at(counters, _RANKS), ranks)
    for rank in b.count(_ZERO, ranks):
        b.write(b.line(b.at(counters, _CLAIMS), rank), _ZERO)

    job, present = b.convert("ptrtoint", _JOB, "i64"), b.at(counters, _PRESENT)
    workers = b.intrinsic("smin", b.binary("sub", budget, 1), _MOST_WORKERS)
    asked, filled = b.variable(_ZERO), b.variable(_ONE)

    def has_room() -> IrValue:
        return b.binary(
            "and", b.compare("slt", asked.get(), workers), b.compare("slt", filled.get(), ranks)
        )

    for _ in b.repeat(has_room):
        asked.set(b.binary("add", asked.get(), 1))
        mailbox = b.line(_POOL, asked.get())
        state = b.peek(mailbox)
        with b.when(b.compare("ule", state, _IDLE)):
            _offer(b, mailbox, state, job, lambda: filled.set(b.binary("add", filled.get(), 1)))
    helpers = b.binary("sub", filled.get(), 1)
    b.add(present, helpers)
    b.add(_POOL, helpers)

    b.do(f"call void @work({_JOB}, {_ZERO})")

    for worker in b.count(_ZERO, asked.get()):  # Take back the offers that came too late.
        with b.if_swapped(b.line(b.at(_POOL, _LINE), worker), job, _IDLE):
            _depart(b, present)
    b.wait_while("ne", present, 0)
    b.add(_POOL, -1)


def _loop(run: str, b: _Atomics) -> None:
    """Run jobs in turn with each row of a table as their ports, while the row's condition holds."""
    cursor = b.variable(b.word(_LOOP, _TABLE, "ptr"))

    def next_word(element: str) -> IrValue:
        word = b.read(cursor.get(), element)
        cursor.set(b.at(cursor.get(), 1))
        return word

    for number in b.count(_ZERO, b.word(_LOOP, _ROUNDS)):
        for place in b.count(_ZERO, b.word(_LOOP, _CALL_COUNT)):
            call = b.at(b.word(_LOOP, _CALLS, "ptr"), b.binary("mul", place, _CALL_WORDS))
            job = b.word(call, 0, "ptr")
            for port in b.count(_ZERO, b.word(call, 1)):
                b.write(b.at(b.word(job, _CELLS, "ptr"), port), next_word("i64"))
            b.do(f"call void {run}({job}) noinline")
            with b.when(b.compare("ne", b.read(b.word(_LOOP, _STATUS, "ptr"), "i64"), 0)):
                b.leave()
        b.write(b.at(_LOOP, _ROUNDS_DONE), b.binary("add", number, 1))
        condition = next_word("ptr")
        has_condition = b.compare("ne", condition, _NULL)
        with b.when(has_condition), b.when(b.compare("eq", b.read(condition, "i8"), 0)):
            b.write(b.at(_LOOP, _GOES_ON), _ZERO)
            b.leave()


def _offer(
    b: _Atomics, mailbox: IrValue, state: IrValue, job: IrValue, made: Callable[[], None]
) -> None:
    """A worker starts on first use. If it cannot, the offers made to it are just taken back."""
    is_new = b.compare("eq", state, _NOT_STARTED)
    with b.when(is_new), b.if_swapped(mailbox, _NOT_STARTED, _WORKING):
        zero, handle = constant(0, "i32"), b.at(mailbox, _THREAD_HANDLE)
        b.external("sem_init", "i32", b.at(mailbox, _SEMAPHORE), zero, zero)
        b.add(mailbox, _IDLE - _WORKING)
        b.external("pthread_create", "i32", handle, _NULL, IrValue("@serve", "ptr"), mailbox)
    expected = b.select(is_new, _IDLE, state)
    with b.if_swapped(mailbox, expected, job):
        made()
        with b.when(b.compare("eq", state, _ASLEEP)):
            b.external("sem_post", "i32", b.at(mailbox, _SEMAPHORE))


def _serve(b: _Atomics) -> None:
    """A worker takes the jobs that it is offered, and sleeps when none has come for a while."""
    yields = b.variable(_ZERO)
    for _ in b.repeat(lambda: constant(True, "i1")):
        offer = b.peek(_MAILBOX)
        with b.when(b.compare("ugt", offer, _WORKING)), b.if_swapped(_MAILBOX, offer, _WORKING):
            job = b.convert("inttoptr", offer, "ptr")
            counters = b.word(job, _COUNTERS, "ptr")
            b.do(f"call void @work({job}, {b.add(b.at(counters, _RANKS_TAKEN), 1)})")
            b.add(_MAILBOX, _IDLE - _WORKING)
            _depart(b, b.at(counters, _PRESENT))
            yields.set(_ZERO)
        b.external("sched_yield", "i32")
        yields.set(b.binary("add", yields.get(), 1))
        with (
            b.when(b.compare("sgt", yields.get(), _YIELDS)),
            b.if_swapped(_MAILBOX, _IDLE, _ASLEEP),
        ):
            b.sleep_on(b.at(_MAILBOX, _SEMAPHORE))
            yields.set(_ZERO)


def _depart(b: _Atomics, present: IrValue) -> None:
    """Leave a job. The caller may free its memory as soon as the last worker has left."""
    b.add(_POOL, -1)
    b.add(present, -1)


def _work(b: _Atomics) -> None:
    """One thread's part in a job: in each step its own range, and then whatever is left."""
    counters = b.word(_JOB, _COUNTERS, "ptr")
    finished, ranks = b.at(counters, _FINISHED), b.word(counters, _RANKS)
    own_start = b.binary("mul", _RANK, b.word(_JOB, _WORKSPACE_BYTES))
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
        for is_alone in b.either(b.compare("eq", ranks, 1)):
            if is_alone:
                do(step, _ZERO, blocks)
                continue
            crowded = b.compare("sgt", b.peek(_POOL), b.word(_JOB, _BUDGET))
            with b.when(b.binary("and", crowded, b.compare("ne", _RANK, 0))):
                b.leave()  # Another caller needs the core.
            for turn in b.count(_ZERO, ranks):
                with b.when(b.compare("slt", b.peek(finished), end)):
                    rank = b.binary("urem", b.binary("add", _RANK, turn), ranks)
                    done = b.variable(_ZERO)
                    for first, last in _claims(b, counters, rank, start, blocks):
                        do(step, first, last)
                        done.set(b.binary("add", done.get(), b.binary("sub", last, first)))
                    with b.when(b.compare("ne", done.get(), 0)):
                        b.add(finished, done.get())
            b.wait_while("slt", finished, end)


def _claims(
    b: _Atomics, counters: IrValue, rank: IrValue, start: IrValue, blocks: IrValue
) -> Iterator[tuple[IrValue, IrValue]]:
    """Claim what is left of a rank's range. Its counter only ever rises, so it needs no reset."""
    counter, ranks = b.line(b.at(counters, _CLAIMS), rank), b.word(counters, _RANKS)

    def boundary(number: IrValue) -> IrValue:
        """It is rounded up, so that a lone block falls to the calling thread."""
        rounded = b.binary("add", b.binary("mul", blocks, number), b.binary("sub", ranks, 1))
        return b.binary("add", start, b.binary("udiv", rounded, ranks))

    low, high = boundary(rank), boundary(b.binary("add", rank, 1))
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
    b.do(f"call void @llvm.memset({_POOL}, i8 0, i64 {8 * _POOL_WORDS}, i1 false)")


def _word(number: IrValue | int) -> IrValue:
    return constant(number, "i64") if isinstance(number, int) else number
