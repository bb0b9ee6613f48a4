"""The examples learn, and run from an installed package."""

import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import scripts
from support.scripts import ROOT, finish, torchrun, write


def percent(pattern, output):
    return [float(figure) for figure in re.search(pattern.replace("%", r"([\d.]+)%"), output).groups()]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("convnet", 97), ("search", 93), ("contrastive", 90)])
def test_a_classifier_learns(name, least, tmp_path):
    output = finish([*torchrun(), ROOT / f"examples/{name}.py"], cwd=tmp_path)
    assert percent("held-out accuracy: %", output)[0] >= least


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["contrastive", "search"])
def test_in_float64_an_example_prints_the_same_alone_and_on_five_ranks(name, tmp_path):
    source = f"""
        import runpy, sys, torch
        torch.set_default_dtype(torch.float64)
        sys.path.insert(0, "{ROOT}/examples")
        runpy.run_module("{name}", run_name="__main__")
    """
    script = write(tmp_path, source)
    alone, five = (
        finish([*start, script], limit=190, TQDM_MININTERVAL="999") for start in ([sys.executable], torchrun(5))
    )
    assert alone.splitlines()[-2:] == five.splitlines()[-2:]


@pytest.mark.slow
def test_the_curves_lie_on_one_another_only_with_bitwise(tmp_path):
    output = finish([sys.executable, ROOT / "examples/curves.py"], cwd=tmp_path)
    by_default, bitwise = map(float, re.findall(r"largest difference: (\S+)", output))
    assert by_default > 0.01 and bitwise == 0 and (tmp_path / "curves.png").exists()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_gan_learns_and_saves_a_picture(tmp_path):
    output = finish([*torchrun(), ROOT / "examples/gan.py"], cwd=tmp_path, limit=380)
    before, after = percent("drawings recognised: % before, % after", output)
    assert before < 25 and after > 65 and (tmp_path / "gan_samples.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_example(source, tmp_path):
    # The new environment borrows torch from this one, as a plain path, which leaves out the editable install.
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, requirement = tmp_path / "env/bin/python", f"git+file://{ROOT}"
    if source == "wheel":
        finish([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT])
        (requirement,) = tmp_path.glob("*.whl")
    finish([python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement])
    found = finish([python, "-c", "import instep; print(instep.__path__[0])"], cwd=tmp_path, PYTHONPATH="")
    assert Path(found.strip()) == packages / "instep" and (packages / "instep/py.typed").exists()
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    output = finish([python.with_name("instep"), "run", *torchrun()[3:], "convnet.py"], cwd=examples, PYTHONPATH="")
    assert percent("held-out accuracy: %", output)[0] >= 97


@pytest.mark.slow
def test_pre_training_resumes_on_another_number_of_ranks(tmp_path):
    script = scripts.ROOT / "examples/pretrain.py"
    whole = scripts.finish([sys.executable, script, "--steps=16", "--checkpoint=whole.pt"], cwd=tmp_path)
    scripts.finish([sys.executable, script, "--steps=7"], cwd=tmp_path)
    assert scripts.finish([*scripts.torchrun(), script, "--steps=16"], cwd=tmp_path) == whole
    assert float(whole.split()[-1]) < 5
