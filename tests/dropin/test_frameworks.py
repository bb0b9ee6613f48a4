"""Real frameworks end with the same weights on stock DDP, under `instep run` and under `instep check`."""

import pytest
import torch
from frameworks import TRAININGS

from support.scripts import INSTEP, ROOT, finish, on_loopback, torchrun

STOCK = "torch.nn.parallel.distributed"


def weights(command, wrapper_module, folder):
    folder.mkdir()
    finish([*command, ROOT / "tests/dropin/frameworks.py"], cwd=folder, HF_HUB_OFFLINE="1", limit=190)
    results = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    assert all([module for module, _ in result.values()] == [wrapper_module] * len(TRAININGS) for result in results)
    return [{name: state for name, (_, state) in result.items()} for result in results]


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_frameworks_raise_no_alarm_on_stock_ddp_and_end_with_its_weights_on_instep(tmp_path):
    stock = weights([*INSTEP, "check", "--keep-files", "--steps", 1000], STOCK, tmp_path / "check")
    torch.testing.assert_close(weights([*INSTEP, "run", "-n", 2, *on_loopback()], "instep", tmp_path / "run"), stock)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_checker_changes_no_bit_of_their_results(tmp_path):
    checked = weights([*INSTEP, "check", "--keep-files", "--steps", 1000], STOCK, tmp_path / "check")
    torch.testing.assert_close(checked, weights(torchrun(), STOCK, tmp_path / "plain"), rtol=0, atol=0)
