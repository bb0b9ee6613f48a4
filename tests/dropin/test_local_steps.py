"""Under the patch, a step that stock DDP would have left local is averaged, and the log says so once."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import instep
from support.ranks import data, error, net, run, sgd


@pytest.mark.parametrize("inside_no_sync", ["every backward", "the step too", "all but the last backward"])
def test_local_sgd_is_told_how_to_stay_local(inside_no_sync):
    def scenario(_):
        with instep.patch(), mock.patch.object(logging.getLogger("instep"), "warning") as warning:
            optimizer = sgd(ddp := torch.nn.parallel.DistributedDataParallel(net()))
            for number in range(3):
                with ddp.no_sync():
                    error(ddp(data(dist.get_rank(), number))).backward()
                if inside_no_sync == "all but the last backward":
                    error(ddp(data(dist.get_rank(), number))).backward()
                with ddp.no_sync() if inside_no_sync == "the step too" else contextlib.nullcontext():
                    optimizer.step()
                optimizer.zero_grad()
        return [call.args[0] % call.args[1:] for call in warning.call_args_list], next(ddp.parameters()).tolist()

    (lines, weights), (_, others) = run(scenario)
    assert len(lines) == (inside_no_sync == "every backward")
    assert all("test_local_steps.py" in line and "optimizer.step() inside model.no_sync()" in line for line in lines)
    assert (weights != others) == (inside_no_sync == "the step too")
