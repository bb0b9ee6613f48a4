"""With `parts`, an impure function is refused on any number of ranks, and a pure one runs as if it were not watched."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep._parts.purity.schedule import is_check_due
from support.failures import refusal
from support.in_parts import batches_of
from support.part_functions import IMPURE, PURE, Program
from support.ranks import assert_raised, assert_same_bits, error, launch, net, run, sgd

SIZES_AND_PARTS = [(1, 4), (2, 2), (3, 4)]


def trained(job, make, wrap=lambda function: function, **options):
    instep.init(seed=0)
    program = make(model := net())
    optimizer, loss_of = sgd(instep.replicate(model, buffers=program.buffers)), wrap(program.loss_of)
    try:
        for batch in batches_of(job, rows=12 * 7, **options):
            optimizer.zero_grad()
            program.before(batch)
            batch.backward(loss_of)
            optimizer.step()
            program.after()
        return model.state_dict()
    finally:
        instep.release(model)


def assert_all_refused(names, size, **options):
    for texts in run(lambda job: [refusal(trained, job, IMPURE[name][0], **options) for name in names], size):
        for name, text in zip(names, texts, strict=True):
            assert text and all(phrase in text for phrase in IMPURE[name][1]), f"{name}: {text}"


@pytest.mark.parametrize(("size", "parts"), SIZES_AND_PARTS)
def test_impure_functions_are_refused_on_every_rank(size, parts):
    assert_all_refused(list(IMPURE), size, parts=parts)


@pytest.mark.quick(1)
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("size", "parts"), SIZES_AND_PARTS[1:])
def test_pure_functions_get_the_same_bits_as_with_no_check_and_the_run_of_one_rank(size, parts):
    def scenario(job, checks=(True, False)):
        return [{name: trained(job, PURE[name], parts=parts, check_purity=on) for name in PURE} for on in checks]

    checked, unchecked = run(scenario, size)[-1]
    assert_same_bits(checked, unchecked)
    torch.testing.assert_close(checked, run(lambda job: scenario(job, [True]), 1)[0][0], rtol=0, atol=1e-9)


@pytest.mark.devices("cpu")
def test_an_embedding_that_renormalises_the_rows_it_reads_is_told_what_to_do():
    def scenario(job):
        table = job.replicate(nn.Embedding(2, 3, max_norm=0.1))
        batch = next(iter(batches_of(job)))
        return refusal(batch.backward, lambda x: error(table((x > 0).long())))

    assert all("In place of max_norm=" in text for text in run(scenario))


def test_the_check_can_be_turned_off_and_needs_parts():
    def scenario(job):
        make = IMPURE["baseline_in_a_closure"][0]
        return refusal(trained, job, make, check_purity=False), refusal(trained, job, make, parts=None)

    assert run(scenario) == [("", "")] * 2


@pytest.mark.devices("cpu")
def test_a_fake_that_one_pass_keeps_for_the_next():
    def cached_fake(model):
        def before(batch):
            batch.map(lambda x: setattr(model, "fake", model(torch.randn_like(x)).detach()))

        return Program(lambda x: error(model(x - model.fake)), before)

    assert_raised(launch(lambda job: trained(job, cached_fake), 3), instep.InstepError, "fake of Sequential")


@pytest.mark.devices("cpu")
def test_the_advice_for_a_baseline_and_for_experts_gives_the_run_of_one_process():
    def scenario(job):
        model, baseline = net(), torch.zeros(())
        model.register_buffer("shift", torch.zeros(3))
        model.register_buffer("load", torch.zeros(3), persistent=False)
        optimizer = sgd(job.replicate(model, buffers={"load": "sum"}))

        def loss_of(x):
            model.load += (x > 1).sum(0)
            return error((output := model(x + model.shift)) - baseline), output

        for batch in batches_of(job, rows=61):
            optimizer.zero_grad()
            loss, output = loss_of(batch.whole) if job.is_reference else batch.backward(loss_of)
            loss.backward() if job.is_reference else None
            optimizer.step()
            baseline.lerp_(output.detach().mean(), 0.5)
            model.shift += 0.1 * (model.load.mean() - model.load).sign()
            model.load.zero_()
        return model.state_dict()

    *results, expected = run(scenario, 3, reference=True)
    torch.testing.assert_close(results, [expected] * 3)


@pytest.mark.devices("cpu")
def test_a_function_that_becomes_impure_late_in_a_run():
    def scenario(job):
        model, baseline = job.replicate(net()), torch.zeros(())
        for batch in batches_of(job, rows=400, size=2, parts=2):
            try:
                batch.backward(lambda x: error(model(x) - (baseline.add_(x.mean()) if batch.index > 70 else 0)))
            except instep.InstepError:
                return batch.index

    assert run(scenario) == [129] * 2


def test_checks_get_rare():
    checked = [count for count in range(100_000) if is_check_due(lambda: None)]
    assert checked[:13] == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 16, 17, 18] and len(checked) < 50


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [1, 2])
def test_a_collective_in_the_backward_pass(size):
    def averaging_hook(model):
        def loss_of(x):
            (output := model(x)).register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
            return error(output)

        return Program(loss_of)

    assert_raised(launch(lambda job: trained(job, averaging_hook), size), instep.InstepError, "in the backward pass")


@pytest.mark.devices("cuda")
def test_torchs_sync_batch_norm_is_refused_on_one_rank_too():
    def synced(model):
        model[1] = nn.SyncBatchNorm(3)
        return Program(lambda x: error(model(x)))

    assert_raised(launch(lambda job: trained(job, synced), 1), instep.InstepError, "SyncBatchNorm is collective")


@pytest.mark.devices("cpu")
def test_ranks_that_hold_slices_of_one_model_may_talk_inside_their_parts():
    def scenario(job):
        own = [dist.new_group([rank]) for rank in range(2)][job.rank]
        (batch,) = instep.Batches(torch.ones(4), 4, parts=2, process_group=own)
        return batch.map(lambda x: dist.all_reduce(x) or x).tolist()

    assert run(scenario) == [[2] * 4] * 2


@pytest.mark.devices("cpu")
def test_an_evaluation_of_a_teacher_whose_norm_layer_has_seen_only_some_parts():
    def scenario(job):
        teacher = copy.deepcopy(instep.replicate(nn.BatchNorm1d(3)))
        for batch in batches_of(job, rows=24):
            batch.map(teacher)
        batch.map(teacher.eval())

    assert_raised(launch(scenario), instep.InstepError, "instep.replicate")


COMPILED = ["baseline_in_a_closure", "centre_that_is_assigned_anew", "experts_counter_and_bias"]


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_sees_into_compiled_graphs_and_makes_nothing_compile_again(backend):
    def compiled(function):
        return torch.compile(function, backend=backend)

    def metered(model):
        model[1], model.meter = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2)), torch.zeros(())

        def loss_of(x):
            loss = error(model(x))
            model.meter = model.meter + loss.detach()
            return loss

        return Program(loss_of)

    def scenario(job, check_purity):
        torch._inductor.config.compile_threads = 1
        weights = trained(job, metered, compiled, check_purity=check_purity)
        return weights, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert_all_refused(
        [*COMPILED, "count_of_boxes_over_all_ranks"][: 3 + (backend != "inductor")], 2, wrap=compiled, parts=2
    )
    checked, unchecked = (run(lambda job: scenario(job, on))[0] for on in (True, False))
    assert_same_bits(checked, unchecked)
    assert checked[1] == 1


@pytest.mark.devices("cpu")
def test_models_of_transformers_and_peft_and_a_metric_of_torchmetrics():
    transformers, peft, torchmetrics = map(pytest.importorskip, ("transformers", "peft", "torchmetrics"))
    shape = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaConfig(**shape, intermediate_size=8, num_key_value_heads=1)
    kinds = {
        transformers.GPT2LMHeadModel: transformers.GPT2Config(**shape),
        transformers.BertForMaskedLM: transformers.BertConfig(**shape, intermediate_size=8),
        transformers.LlamaForCausalLM: llama,
    }

    def scenario(job):
        torch.set_default_dtype(torch.float32)
        results = []
        for check_purity, (kind, config) in ((on, each) for on in (True, False) for each in kinds.items()):
            instep.init(seed=0)
            model, accuracy = kind(config).train(), torchmetrics.Accuracy("multiclass", num_classes=20)
            if config is llama:
                model.gradient_checkpointing_enable()
                model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, use_dora=True))
            optimizer = sgd(instep.replicate(model))

            def loss_of(x):
                output = model(input_ids=x, labels=x)
                accuracy(output.logits.flatten(0, 1), x.flatten())
                return output.loss

            accuracy.sync_on_compute = False
            for batch in instep.Batches(torch.randint(1, 20, (16, 5)), 4, parts=4, check_purity=check_purity):
                optimizer.zero_grad()
                batch.backward(loss_of)
                optimizer.step()
            if kind is transformers.GPT2LMHeadModel:
                results.append(batch.map(lambda x: model.generate(x, max_new_tokens=2, pad_token_id=0)))
            results.append(model.state_dict())
            instep.release(model)
        return results

    results = run(scenario)[0]
    assert_same_bits(results[:4], results[4:])
