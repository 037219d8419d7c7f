"""The manual's code runs, and prints what the README and the tutorial show."""

import importlib.util
import mmap
import re
import sys
import tomllib

import pytest

import ucx_md
from support import command
from support.paths import ROOT

END = "-- end of a step --\n"


def steps(page, language="python"):
    """Return each block of code in a page, with the block of output that follows it, or ""."""
    pattern = rf"(?s)```{language}\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    found = re.findall(pattern, (ROOT / page).read_text())
    assert found
    return found


def check(chosen, **variables):
    """Run the steps in one new interpreter."""
    program = "".join(f"{code}print({END!r}, end='')\n" for code, _ in chosen)
    result = command.python(program, **variables)
    assert result.stderr == ""
    # The pages list the domains of a machine with no adapter and no plugin.
    others = {each.name for each in ucx_md.domains() if each.available} - {"host", "posix"}
    lines = [line for line in result.stdout.splitlines(True) if line.split()[0] not in others]
    assert "".join(lines).split(END)[:-1] == [shown for _, shown in chosen]


four_kib_pages = pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the output shows 4 KiB pages")


@four_kib_pages
def test_the_readmes_first_example_needs_no_gpu():
    check(steps("README.md")[:1], **command.NO_GPU)


def test_the_readmes_second_example_takes_each_path_to_a_gpu():
    check(steps("README.md")[1:2])


def test_the_readmes_last_example_runs_the_suite_on_both_domains(tmp_path):
    _, _, (code, _) = steps("README.md")
    (path := tmp_path / "test_domains.py").write_text(code)
    output = command.run(sys.executable, "-m", "pytest", "-v", path).stdout
    assert set(re.findall(r"\[(host|posix)\b.*PASSED", output)) == {"host", "posix"}


@four_kib_pages
def test_the_tutorial():
    check(steps("docs/tutorial.md"), **command.NO_GPU)


TRAINING = """
import torch, ucx_md

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())

def step():
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()

step()
{recipe}
for rate in 0.5, 0.25:
    optimizer.param_groups[0]["lr"] = rate
    step()
    save({path!r})
    saved = torch.load({path!r})
    same = torch.equal(saved["model"]["weight"], model.weight)
    print(saved["param_groups"][0]["lr"], int(saved["optimizer"][0]["step"]), same)
step()
ucx_md.copy(state(), snapshot)
print(torch.equal(saved["model"]["weight"], model.weight))
"""


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
def test_the_snapshot_recipe_follows_a_changing_learning_rate(tmp_path):
    (recipe,) = [code for code, _ in steps("docs/allocation.md") if "alloc_like" in code]
    program = TRAINING.format(recipe=recipe, path=str(tmp_path / "checkpoint.pt"))
    assert command.python(program, **command.NO_GPU).stdout == "0.5 2 True\n0.25 3 True\nTrue\n"


def test_the_plugin_page_shows_enough_of_the_examples_package_to_install_it():
    ((text, _),) = steps("docs/plugins.md", "toml")
    shown = tomllib.loads(text)["project"]
    whole = tomllib.loads((ROOT / "examples/ucx_md_uring/pyproject.toml").read_text())["project"]
    assert shown == {key: whole[key] for key in ("name", "version", "dependencies", "entry-points")}
