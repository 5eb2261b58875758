"""`speculate="auto"` turns lookups off and on under a running reply."""

from monokernel import Engine, SamplingParams


def test_a_reply_that_a_crowd_interrupts_is_the_same_and_only_it_drafts(tiny_model):
    def params(count):
        """Two tokens at random, so that drafts are often right and often wrong."""
        bias = {7: 100, 8: 100}
        return SamplingParams(temperature=5, seed=3, max_tokens=count, logit_bias=bias, logprobs=1)

    def run(speculate):
        # With longer bursts, a card could finish the first reply before the crowd arrives.
        with Engine(tiny_model, device="cuda", max_context=64, speculate=speculate, burst=1) as engine:
            first = engine.generate([1], params(30))
            next(iter(first))
            crowd = [engine.generate([2 + user], params(8)) for user in range(4)]
            return [each.result() for each in (first, *crowd)]

    plain, auto = run("off"), run("auto")
    assert [(x.token_ids, x.logprobs) for x in auto] == [(x.token_ids, x.logprobs) for x in plain]
    assert 0 < auto[0].accepted < auto[0].drafted and not any(each.drafted for each in auto[1:])
