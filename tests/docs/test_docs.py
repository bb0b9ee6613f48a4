"""The manual's snippets run on real ranks, and its links and signatures are true."""

import inspect
import os
import re
from itertools import cycle

import pytest
import torch
from torch import nn

import instep
from support.ranks import assert_same_bits, run
from support.scripts import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def snippets():
    for page in PAGES:
        for heading, code in re.findall(
            r"^#+ ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```", page.read_text(), re.M | re.S
        ):
            yield f"{page.stem}#{anchor(heading)}", code


SNIPPETS = dict(snippets())
SET_UP, LOADER = SNIPPETS.pop("recipes#recipes"), SNIPPETS.pop("recipes#your-own-dataloader")


def results_of(names):
    states = {name: value.state_dict() for name, value in names.items() if isinstance(value, nn.Module)}
    return states | {"accuracy": names.get("accuracy")}


def test_no_snippet_is_missed():
    assert sum(page.read_text().count("```python") for page in PAGES) == 2 + len(SNIPPETS)


@pytest.mark.parametrize(("name", "transport"), list(zip(SNIPPETS, cycle(["shm", "group"]))), indirect=["transport"])
def test_a_snippet_ends_alike_on_one_rank_and_on_three(name, transport, tmp_path):
    def scenario(job):
        (tmp_path / str(job.size)).mkdir(exist_ok=True)
        os.chdir(tmp_path / str(job.size))
        names = {}
        exec(SET_UP + LOADER * ("loader" in SNIPPETS[name]), names)
        before = str(results_of(names))
        exec(SNIPPETS[name], names)
        assert str(results_of(names)) != before
        return results_of(names)

    (alone,), (first, *others) = run(scenario, 1), run(scenario, 3)
    tolerance = 0.1 if name == "recipes#local-sgd" else 1e-9  # which depends on the ranks, and says so
    torch.testing.assert_close(first, alone, rtol=tolerance, atol=tolerance)
    for other in others:
        assert_same_bits(other, first)


def test_the_readmes_port_is_short_is_the_example_and_changes_no_result(tmp_path):
    diff = re.search(r"```diff\n(.*?)```", PAGES[0].read_text(), re.S)[1].splitlines()
    before, after = ("\n".join(line[1:] for line in diff if not line.startswith(sign)) for sign in "+-")
    example = (ROOT / "examples/train.py").read_text()
    assert sum(line.startswith("+") for line in diff) <= 12 and set(after.splitlines()) <= set(example.splitlines())

    def results(script, size):
        def scenario(_):
            os.chdir(tmp_path)
            exec(example.partition("job = ")[0] + script, names := {"DataLoader": torch.utils.data.DataLoader})
            return names["loss"], names["best"], torch.load("best.pt")["average"]

        return run(scenario, size)[-1]

    def without_chance(script):
        return "F.dropout = lambda x, *_: x\n" + script.replace("parts=4", "parts=1").replace("shuffle=True", "")

    # Adam makes much of the rounding in the gradient of a bias that a norm layer cancels.
    torch.testing.assert_close(results(after, 3), results(after, 1), rtol=0, atol=1e-7)
    torch.testing.assert_close(results(without_chance(after), 2), results(without_chance(before), 1), rtol=0, atol=1e-7)


def test_the_recipe_for_running_out_of_memory(transport):
    def scenario(job):
        names, steps = {}, []
        exec(SET_UP + LOADER, names)
        calls = iter(range(8))

        def fail(_):
            raise torch.OutOfMemoryError

        def inject(module, inputs, output):
            call = next(calls)
            if job.rank == 1 and call == 2:
                fail(None)
            if job.rank == 0 and call == 5:
                output.register_hook(fail)

        names["model"].body.register_forward_hook(inject)
        names["optimizer"].register_step_post_hook(lambda *_: steps.append(None))
        exec(SNIPPETS["errors#peererror"], names)
        instep.verify(names["model"])
        return len(steps)

    assert run(scenario) == [7, 7]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not fragment or fragment in map(anchor, re.findall(r"^#+ (.+)", target.read_text(), re.M))


def test_the_reference_has_every_public_name_with_its_signature():
    text = (ROOT / "docs/reference.md").read_text()
    assert all(re.search(rf"`{name}\b", text) for name in instep.__all__)
    for name, documented in re.findall(r"^### `(\w+)(\(.*\))`", text, re.M):
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(getattr(instep, name)).parameters.values()]
        assert documented == str(inspect.Signature(bare))
