from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from monokernel.limits import MAX_BURST, MAX_ROWS, PAGE_SIZE
from monokernel.runtime.device import Capacity, Sampling
from monokernel.runtime.scheduler import Request, Scheduler
from tests.runtime.fakes import ChecksumDevice, continuation

CONTEXT = 3 * PAGE_SIZE


def request(length, more, first=0):
    return Request([(first + i) % 200 for i in range(length)], length + more, Sampling())


def started(*requests, slots=MAX_ROWS, pages=1000):
    scheduler = Scheduler(Capacity(slots, 4096, pages))
    for each in requests:
        scheduler.add(each)
    while scheduler.admit():
        pass
    return scheduler


def test_decoding_comes_first_and_prefill_fills_the_rest():
    newcomer, decoders = request(3000, 5), [request(1, 50) for _ in range(3)]
    launch = started(newcomer, *decoders).plan()
    assert launch.sampling == decoders
    assert [(row.slot, row.position) for row in launch.rows[3:]] == [(newcomer.slot, p) for p in range(13)]
    assert launch.steps == 1


def test_a_burst_ends_with_its_shortest_request():
    assert started(request(1, 40), request(1, 7)).plan().steps == 7
    assert started(request(1, 1000)).plan().steps == MAX_BURST


def test_a_request_that_cannot_start_does_not_prevent_bursts():
    assert started(request(1, 40), request(50, 7), slots=1).plan().steps == 40


def test_small_requests_do_not_overtake_a_large_one():
    first, large, small = request(1, 3000), request(1, 3000), request(1, 1)
    scheduler = started(first, large, small, pages=128)
    assert scheduler.running == [first]
    scheduler.remove(first)
    assert [scheduler.admit(), scheduler.admit()] == [large, small]


class Traffic(RuleBasedStateMachine):
    """Requests come, go and run in any order, on a device with too few slots and pages."""

    @initialize(slots=st.sampled_from([1, 3, MAX_ROWS]), pages=st.sampled_from([3, 5, 40]))
    def start(self, slots, pages):
        self.device = ChecksumDevice(slots, CONTEXT, pages)
        self.scheduler = Scheduler(self.device.capacity, max_burst=8)
        self.prompts = {}

    @rule(length=st.integers(1, 70), more=st.integers(1, 26), first=st.integers(0, 99), n=st.integers(1, 6))
    def arrive(self, length, more, first, n):
        for index in range(n):
            new = request(length, more, first + index)
            self.prompts[new] = list(new.tokens)
            self.scheduler.add(new)

    @precondition(lambda self: self.prompts)
    @rule(data=st.data())
    def leave(self, data):
        self.retire(list(self.prompts)[data.draw(st.integers(0, len(self.prompts) - 1))])

    @precondition(lambda self: self.prompts)
    @rule(steps_read=st.integers(0, 8))
    def run(self, steps_read):
        while admitted := self.scheduler.admit():
            self.device.map_pages(admitted.slot, 0, admitted.pages)
        launch = self.scheduler.plan()
        assert launch, "deadlock"
        pending = {r: len(r.tokens) - r.evaluated for r in self.scheduler.running}
        assert len(launch.rows) == min(MAX_ROWS, sum(pending.values()))
        assert all(r in launch.sampling for r, count in pending.items() if count == 1)
        assert launch.steps == 1 or set(pending.values()) == {1}

        burst = self.device.launch(launch.rows, launch.steps)
        launch.prepare_next()
        for step in range(min(steps_read, launch.steps)):
            if step == 0:
                launch.commit_prefill()
            for each, token in zip(launch.sampling, burst.read(), strict=True):
                each.extend(token)
        burst.close()
        for each in launch.sampling:
            assert len(each.tokens) <= each.limit
            if len(each.tokens) == each.limit:
                self.retire(each)

    def retire(self, each):
        self.scheduler.remove(each)
        prompt = self.prompts.pop(each)
        assert each.tokens == prompt + continuation(prompt, len(each.tokens) - len(prompt))

    @invariant()
    def no_page_or_slot_is_leaked_or_shared(self):
        running = self.scheduler.running
        pages = [page for each in running for page in each.pages]
        assert len(set(pages)) == len(pages) == self.scheduler.pool.size - self.scheduler.pool.available
        assert len({each.slot for each in running}) == len(running)
        assert [*running, *self.scheduler.waiting] == list(self.prompts)

    def teardown(self):
        while getattr(self, "prompts", None):
            self.run(8)
            self.no_page_or_slot_is_leaked_or_shared()


TestTraffic = Traffic.TestCase
