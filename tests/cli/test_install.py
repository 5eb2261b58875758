"""The project, installed as a user would, runs outside its checkout. These need a package index."""

import json
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.cli.processes import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


def check_install(requirement, model, folder):
    venv.create(folder / "venv", with_pip=True)
    run(folder / "venv/bin/python", "-m", "pip", "install", "--quiet", requirement, cwd=folder)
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
