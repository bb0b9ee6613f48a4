"""Weights that diverge late in a run fail the job at its end. Those that a rank sets after training do not."""

import pytest

from support.scripts import finish, torchrun, write

SCRIPT = """
    import time, torch, instep

    def main():
        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3))))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in instep.Batches(torch.randn(120, 3), 6):
            if batch.index == 18 and job.rank:
                {during}
            optimizer.zero_grad()
            batch.backward(lambda x: model(x).square().mean())
            optimizer.step()
        if not job.rank:
            {after}
        {end}

    kept = main()
"""
ENDS = {"exit": "return model", "return": "return", "destroy": "torch.distributed.destroy_process_group()"}
slow = pytest.mark.slow


@pytest.mark.parametrize("end", ["return", pytest.param("exit", marks=slow), pytest.param("destroy", marks=slow)])
def test_a_late_write_through_data(end, tmp_path, transport_of_a_script):
    script = write(tmp_path, SCRIPT.format(during="model[0].bias.data += 1", after="pass", end=ENDS[end]))
    output = finish([*torchrun(), script], status=1)
    assert "DriftError: at the end of the program" in output and "differs from rank 0 in 0.bias" in output


@pytest.mark.parametrize(
    "after",
    [
        "[each.data.mul_(0.9) for each in model.parameters()]",
        pytest.param("model[0].load_state_dict(torch.nn.Linear(3, 3).state_dict())", marks=slow),
        pytest.param("model[0].weight.data.add_(0.7).sub_(0.7)", marks=slow),
        pytest.param("model.half(); model[0] = torch.nn.Identity()", marks=slow),
        pytest.param("time.sleep(13)", marks=slow),
    ],
)
def test_what_rank_0_does_after_training(after, tmp_path, transport_of_a_script):
    script = write(tmp_path, SCRIPT.format(during="pass", after=after, end=ENDS["exit"]))
    assert "Error" not in finish([*torchrun(), script])
