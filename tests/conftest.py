from hypothesis import HealthCheck, settings

# Property tests are seeded, and speed is for the benchmarks to judge.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
