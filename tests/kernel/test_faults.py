"""A driver that fails reaches the user as one clear error, and leaves nothing allocated."""

import pytest

from monokernel.loader.synthetic import Shape
from tests.device.builds import MODELS
from tests.kernel.emulate import emulate
from tests.models import tiny_gguf


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A file with the shapes of a build that other tests compile too."""
    shape, types = MODELS["qwen3"]
    fields = {name: getattr(shape, name) for name in Shape.__slots__}
    return tiny_gguf(tmp_path_factory.mktemp("faults") / "tiny.gguf", types=types, **fields)


def generate(options, model, device="cuda"):
    return emulate(options, "-m", "monokernel", "generate", "-m", model, "--device", device, "-n", 3, "Hi")


def assert_clear_error(outcome, *phrases):
    assert outcome.status == 1 and "Traceback" not in outcome.stderr, outcome.stderr
    (message,) = (line for line in outcome.stderr.splitlines() if line.startswith("Error: "))
    assert all(phrase in message for phrase in phrases), message
    assert outcome.report["leaked_bytes"] == 0 and not outcome.report["faults"]


def test_a_sound_run_frees_everything(model):
    generate("", model).assert_clean()


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--fail cuMemAlloc=OUT_OF_MEMORY@5", ["OUT_OF_MEMORY", "smaller model"]),
        ("--fail cuMemHostAlloc=OUT_OF_MEMORY", ["cuMemHostAlloc", "OUT_OF_MEMORY"]),
        ("--fail cuModuleLoadData=NO_BINARY_FOR_GPU@2", ["NO_BINARY_FOR_GPU", "doctor"]),
        ("--fail cuLaunchCooperativeKernel=COOPERATIVE_LAUNCH_TOO_LARGE", ["LAUNCH_TOO_LARGE", "doctor"]),
        ("--fail kernel=LAUNCH_FAILED@3", ["LAUNCH_FAILED", "doctor"]),
        ("--fail cuInit=NO_DEVICE", ["no usable GPU", "nvidia-smi"]),
        ("--driver-version 11080", ["CUDA 11.8", "Upgrade the driver"]),
        ("--memory 50000000", ["does not fit", "48 MiB free"]),
    ],
    ids=lambda value: value.split()[-1] if isinstance(value, str) else "",
)
def test_a_fault_is_one_clear_error_and_leaks_nothing(model, options, phrases):
    assert_clear_error(generate(options, model), *phrases)


def test_a_kernel_that_dies_while_generating_is_reported_and_leaks_nothing(model):
    last = generate("", model).report["launches"]
    assert_clear_error(generate(f"--fail kernel=ILLEGAL_ADDRESS@{last}", model), "ILLEGAL_ADDRESS", "doctor")


def test_auto_falls_back_for_an_old_driver_but_not_for_a_card_that_fails(model):
    outcome = generate("--driver-version 11080", model, "auto")
    assert outcome.status == 0 and "cpu" in outcome.stderr and "Upgrade the driver" in outcome.stderr
    assert_clear_error(generate("--fail cuMemAlloc=OUT_OF_MEMORY", model, "auto"), "OUT_OF_MEMORY")


@pytest.mark.slow
def test_whichever_allocation_fails_nothing_leaks(model):
    allocations = generate("", model).report["driver_calls"]["cuMemAlloc"]
    assert allocations > 5
    for first in range(1, allocations + 1):
        assert_clear_error(generate(f"--fail cuMemAlloc=OUT_OF_MEMORY@{first}", model), "OUT_OF_MEMORY")


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("--fail cuInit=NO_DEVICE", "https://www.nvidia.com/drivers"),
        ("--driver-version 11080", "Upgrade the driver"),
        ("--fail kernel=LAUNCH_FAILED", "LAUNCH_FAILED"),
    ],
)
def test_the_doctor_says_what_is_wrong(options, line):
    outcome = emulate(options, "-m", "monokernel", "doctor")
    assert_clear_error(outcome, "What failed")
    assert outcome.stdout.splitlines()[-1].startswith("FAIL") and line in outcome.stdout
    assert "Run `monokernel doctor`" not in outcome.stdout
