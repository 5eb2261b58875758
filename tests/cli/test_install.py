"""The project, installed as a user would, runs outside its checkout. These need a package index."""

import json
import re
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.cli.processes import ROOT
from tests.emulator.harness import emulate

pytestmark = pytest.mark.slow

OLDEST = ["cuda-python==12.8.0", "cuda-toolkit==12.8.0"]


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def clone(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


def install(*arguments, folder):
    venv.create(folder / "venv", with_pip=True)
    run(folder / "venv/bin/python", "-m", "pip", "install", "--quiet", *arguments, cwd=folder)


def with_driver(version, *command, cwd):
    done = emulate(f"--driver-version {version}", "env", f"--chdir={cwd}", *map(str, command))
    assert done.status == 0, done.stderr[-3000:]
    return done


def generate_with_driver(version, model, folder):
    """The device that generated, and the notices."""
    arguments = ("generate", "-m", model, "-n", 3, "--ignore-eos", "--json", "hi")
    done = with_driver(version, folder / "venv/bin/monokernel", *arguments, cwd=folder)
    reply = json.loads(done.stdout)
    assert len(reply["token_ids"]) == 3
    return reply["device"], done.stderr


def check_install(requirement, model, folder):
    install(requirement, folder=folder)
    for name in ("loader", "runtime", "bench"):
        (folder / f"{name}.py").write_text("raise SystemExit('the user has a module of this name')")
    generate = ("generate", "-m", model, "-n", 3, "--ignore-eos", "--json", "hi")
    for program in ([folder / "venv/bin/monokernel"], [folder / "venv/bin/python", "-m", "monokernel"]):
        assert len(json.loads(run(*program, *generate, cwd=folder))["token_ids"]) == 3
    run(folder / "venv/bin/monokernel", "compile", "-m", model, "-o", "k.cubin", cwd=folder)
    assert (folder / "k.cubin").read_bytes().startswith(b"\x7fELF")


def test_a_wheel_holds_every_source_under_one_name_and_runs(clone, tiny_model, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", clone, cwd=tmp_path)
    (wheel,) = tmp_path.glob("monokernel-*.whl")
    tracked = run("git", "ls-files", "monokernel", "loader", "runtime", "bench", cwd=clone).split()
    sources = {"monokernel/" + name.removeprefix("monokernel/") for name in tracked if "." in name}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert all(name.startswith("monokernel/") for name in packed)
    assert packed >= {name for name in sources if name.endswith((".py", ".cu", ".cuh"))}
    check_install(wheel, tiny_model, tmp_path)


def test_an_install_from_a_git_url_runs(clone, tiny_model, tmp_path):
    check_install(f"git+{clone.as_uri()}", tiny_model, tmp_path)


@pytest.mark.parametrize("flags", [[], ["--editable"]], ids=["copied", "editable"])
def test_the_advice_for_a_cuda_12_driver_leads_from_a_plain_install_to_the_card(
    clone, tiny_model, tmp_path, flags
):
    install(*flags, clone, folder=tmp_path)
    device, notices = generate_with_driver(12080, tiny_model, tmp_path)
    assert device == "cpu"
    (advice,) = re.findall(r"Run `(.*?)`", notices)
    run("sh", "-c", advice, cwd=tmp_path)
    for version in (12000, 12080, 13000):
        assert generate_with_driver(version, tiny_model, tmp_path)[0] == "cuda:0"


@pytest.mark.parametrize("pins", [[], OLDEST], ids=["newest", "oldest"])
def test_the_cu12_extra_runs_on_a_cuda_12_driver(clone, tiny_model, tmp_path, pins):
    install(f"{clone}[cu12]", *pins, folder=tmp_path)
    assert generate_with_driver(12080, tiny_model, tmp_path)[0] == "cuda:0"


def test_the_oldest_nvrtc_compiles_the_forms_that_a_plain_reply_does_not_use(clone, tiny_model, tmp_path):
    install(f"{clone}[cu12]", *OLDEST, folder=tmp_path)
    for form in (
        "--guided --rows 16 --kv-type q8",
        "--guided --arch sm_75",
        "--wide wgmma",
        "--wide mma --arch sm_75 --kv-type q8",
        "--wide mma --arch sm_120",
    ):
        arguments = "compile", "-m", tiny_model, "--json", *form.split()
        done = with_driver(12080, tmp_path / "venv/bin/monokernel", *arguments, cwd=tmp_path)
        assert json.loads(done.stdout)["cubin_bytes"] > 0


def test_make_moves_a_venv_of_cuda_13_to_a_cuda_12_driver(clone, tiny_model, tmp_path):
    folder = tmp_path / "venv"
    make = ("make", f"VENV={folder}", f"PYTHON={sys.executable}", folder / ".has-base")
    with_driver(13000, *make, cwd=clone)
    assert generate_with_driver(12080, tiny_model, tmp_path)[0] == "cpu"
    with_driver(12080, *make, cwd=clone)
    assert generate_with_driver(12080, tiny_model, tmp_path)[0] == "cuda:0"
