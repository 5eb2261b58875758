from monokernel.bench.report.tables import render


def test_steps_are_timed_with_and_without_a_mask_and_a_call_takes_fewer_steps_than_tokens(on_cpu, steps):
    result = on_cpu("constrained", "--contexts", 8, "--steps", 4, "--users", 3, "--repeats", 1)
    one, three, call = result["rows"]
    assert [(row["case"], row["batch"]) for row in result["rows"]] == [("step", 1), ("step", 3), ("call", 1)]
    assert all(row[key] > 0 for row in (one, three, call) for key in ("free_us", "constrained_us", "mask_us"))
    assert call["tokens"] > 100 and call["steps_per_token"] < 0.6
    guided = {sum(bool(row.sampling and row.sampling.guided) for row in step.rows) for step in steps}
    assert {0, 1, 3} <= guided
    assert "A tool call" in render("constrained", {"constrained": result})
