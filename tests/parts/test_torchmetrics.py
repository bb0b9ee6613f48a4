"""A metric of torchmetrics has the value of one process, wherever it is updated."""

import copy
import pickle

import pytest
import torch

import instep
from support.ranks import assert_matches_one_process, assert_raised, data, launch

KINDS = ["macro", "none"]


@pytest.fixture
def torchmetrics():
    """It is large, and would slow down the fork of every earlier test's ranks."""
    return pytest.importorskip("torchmetrics")


def confusion():
    return pytest.importorskip("torchmetrics").ConfusionMatrix("multiclass", num_classes=3)


def batches():
    return instep.Batches(data(0, 0, 20, 3), 8, parts=4)


def scored(x):
    return x, x.roll(1, 1).abs().argmax(1)


@pytest.mark.slow_on_sim
def test_values_of_the_whole_batch_count_once(torchmetrics):
    def scenario(_):
        made_before = confusion()
        source, counts = batches(), torchmetrics.SumMetric()
        shared_state = {name: torchmetrics.StatScores("multiclass", num_classes=3, average=name) for name in KINDS}
        metrics = [made_before, copy.deepcopy(made_before), torchmetrics.MetricCollection(shared_state)]
        called, recall = [confusion(), torchmetrics.MaxMetric()], torchmetrics.retrieval.RetrievalRecall(top_k=3)
        for _ in range(2):
            for metric in (*metrics, *called, recall, counts):
                metric.reset()
            for batch in source:
                scores, labels = batch.map(scored)
                for metric in metrics:
                    metric.update(scores, labels)
                called[0](scores, labels), called[1](scores)
                recall.update(scores[:, 0], scores[:, 1] > 0, indexes=labels % 2)
                counts.update(batch.size)
        assert b"instep." not in pickle.dumps(made_before)
        return [metric.compute() for metric in (*metrics, *called, recall, counts)]

    assert_matches_one_process(scenario, 3)


def test_each_ranks_own_values_are_added_up_even_where_they_look_alike(torchmetrics):
    def scenario(job):
        inside, of_own_data = confusion(), confusion()
        parts, lengths = torchmetrics.SumMetric(), torchmetrics.SumMetric()
        for batch in batches():
            batch.map(lambda x: inside.update(*scored(x)) or parts.update(0.5))
        for rank in job.ranks:
            labels = torch.arange(3).roll(rank)  # other samples, with the same counts
            for _ in range(2):
                of_own_data.update(labels, labels), lengths.update(len(labels))
        return [metric.compute() for metric in (inside, of_own_data, parts, lengths)]

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
def test_a_metric_with_both_kinds_of_update_is_refused(torchmetrics):
    def scenario(_):
        metric, batch = confusion(), next(iter(batches()))
        metric.update(*batch.map(lambda x: metric.update(*scored(x)) or scored(x)))
        metric.compute()

    assert_raised(launch(scenario), instep.InstepError, "MulticlassConfusionMatrix", "inside a batch's parts")
