"""Real frameworks end with the same weights on stock DDP, under `instep run` and under `instep check`."""

import pytest
import torch
from frameworks import TRAININGS
from scripts import INSTEP, ROOT, finish, on_loopback, torchrun


@pytest.mark.timeout(400)
@pytest.mark.parametrize("family", TRAININGS)
def test_frameworks_end_with_stock_weights_and_raise_no_alarm(family, tmp_path):
    def weights(command, wrapper_module):
        finish([*command, ROOT / "tests/frameworks.py", family, tmp_path], cwd=tmp_path, HF_HUB_OFFLINE="1", limit=190)
        results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
        for rank, result in enumerate(results):
            (tmp_path / f"{rank}.pt").unlink()
            assert [module for module, _ in result.values()] == [wrapper_module] * len(TRAININGS[family])
        return [{name: state for name, (_, state) in result.items()} for result in results]

    stock = weights(torchrun(), "torch.nn.parallel.distributed")
    torch.testing.assert_close(weights([*INSTEP, "run", "-n", 2, *on_loopback()], "instep"), stock)
    torch.testing.assert_close(weights([*INSTEP, "check"], "torch.nn.parallel.distributed"), stock, rtol=0, atol=0)
