"""`scripts/figures`, on made-up runs, and its agreement with the benchmarks' rows."""

import dataclasses
import json
import re
import runpy
import types
from unittest import mock

import pytest

from support.paths import ROOT
from ucx_md._bench import GROUPS, kv_caches, layouts, serving
from ucx_md._bench.keys import Key
from ucx_md._bench.link import BATCH, LINK, WAYS
from ucx_md._bench.measure import Row

figures = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "figures")))
README = "before\n<!-- figures -->\nold\n<!-- /figures -->\nafter\n"


def serving_rows():
    """Yield the group's own rows. The link takes 1 s, our move 2 s, and the peers' 4 s and 8 s."""
    movers = [kv_caches.OURS, BATCH, kv_caches.TORCH]
    steps = dict(zip([serving.ALONE, *movers], [1, 1.5, 1.02, 1.1], strict=True))
    moves = dict(zip(movers, [2.5, 5, 10], strict=True))
    models = [types.SimpleNamespace(name=name) for name in ("decode", "prefill")]
    for layout in (kv_caches.Scattered, kv_caches.Paged):
        cache = mock.MagicMock(size=40e9, target=1, movers=lambda _: dict.fromkeys(movers))
        cache.name = layout.name
        with (
            mock.patch.object(serving, "compare", return_value=[1, 2, 4, 8]),
            mock.patch.object(serving, "_side_by_side", return_value=(steps, moves)),
        ):
            for way in WAYS:
                yield from serving._rows_of(cache, way, mock.Mock(size=40e9), models, 1)


def copy_rows(key, way):
    """Yield the rows that `layouts` makes of one copy. Ours takes 2 s, and each peer's 1 s."""
    with (
        mock.patch.object(layouts, "_works", return_value=(None, None)),
        mock.patch.object(layouts, "_tensors", return_value=[mock.Mock(nbytes=8e9)]),
        mock.patch.object(layouts, "compare", return_value=[2, 1]),
    ):
        link = mock.Mock(size=8e9)
        for row in layouts._across_link(None, link, key.name, way, (0, 0), threads=14, key=key):
            is_batch = key in figures.BLOCKS and row.peer != LINK
            yield dataclasses.replace(row, peer=BATCH) if is_batch else row


def made_up_rows():
    yield from serving_rows()
    for key in Key:
        if key in figures.COPIES:
            yield from (row for way in figures.COPIES[key] for row in copy_rows(key, way))
        elif key is Key.SIZES:
            for series in (f"{kind} {way}" for kind in ("pinned", "pageable") for way in WAYS):
                for size in (8, 512):
                    more = {"peer_value": size, "series": series, "size": size, "key": key}
                    yield Row(f"{series} {size}", 16, "GB/s", higher_is_better=True, **more)
        elif key.group != "serving":
            yield Row(key.name, 2, "ms", peer="rival", peer_value=6, target_ratio=77, key=key)


@pytest.fixture
def report():
    rows = [{"group": row.key.group, **dataclasses.asdict(row)} for row in made_up_rows()]
    machine = {"gpus": ["Imaginary 9"], "usable_cpus": 16, "versions": {"torch": "1.0"}}
    return json.loads(
        json.dumps({"machine": machine, "quick": False, "rows": rows, "failures": []})
    )


def page(report):
    return figures.page(figures.Run(report))


def test_each_key_is_given_to_a_row_of_its_group():
    for key in Key:
        assert key.group in GROUPS
        sources = (ROOT / "ucx_md" / "_bench").glob(f"{key.group}*.py")
        assert any(re.search(rf"Key\.{key.name}\b", path.read_text()) for path in sources), key


def test_the_page_has_the_card_the_threads_and_the_losses_but_no_target(report):
    text = page(report)
    assert "on one Imaginary 9 with 16 CPUs" in text
    assert "| MISS | 2 ms | rival: 6 ms (3x) |" in text.replace(figures.TIMES, "x")
    assert "| SNAPSHOT, 14 threads | 4/4 | 0.5/0.5 | `torch._foreach_copy_`: **0.5**/" in text
    assert "ucx_md | 20/20 | 16/16 | +50%/+50% | 16/16 | +50%/+50% |" in text
    assert "| `cuMemcpyBatchAsync` | 10/10 | 8/8 | +2%/+2% | 8/8 | +2%/+2% |" in text
    assert "worst point against torch is pinned upload 512: **0.031**" in text
    assert "target" not in text.lower() and "77" not in text


def test_only_the_readmes_marked_lines_change(report):
    text = figures.readme(figures.Run(report), README)
    assert text.startswith("before\n<!-- figures -->\nMedians on one Imaginary 9.")
    assert text.endswith("\n<!-- /figures -->\nafter\n") and "old" not in text
    assert "| +50% to +50% | `cuMemcpyBatchAsync`: +2% to +2% |" in text
    with pytest.raises(figures.RunError, match="needs a line"):
        figures.readme(figures.Run(report), "no markers")


def test_every_missing_row_is_an_error_that_names_it(report):
    for row in report["rows"]:
        others = [each for each in report["rows"] if each is not row]
        with pytest.raises(figures.RunError, match=re.escape(row["key"])):
            page(report | {"rows": others})


def test_a_failed_group_is_given_as_the_cause(report):
    report["rows"] = [row for row in report["rows"] if row["group"] != "nixl"]
    report["failures"] = [{"group": "nixl", "error": "it crashed"}]
    with pytest.raises(figures.RunError, match="its group failed: it crashed"):
        page(report)


@pytest.mark.parametrize("group", sorted({key.group for key in Key}))
def test_a_skipped_group_is_left_out_and_named(report, group):
    report["rows"] = [row for row in report["rows"] if row["group"] != group]
    report["rows"].append({"group": group, "name": group, "skipped": "it is absent"})
    assert f"This run skipped rows of `{group}`." in page(report)
    assert "| Work |" in figures.readme(figures.Run(report), README)


def test_one_skipped_row_excuses_no_other(report):
    rows = {row["key"]: row for row in report["rows"]}
    rows[Key.MISS].update(value=None, skipped="it is absent")
    assert "| MISS |" not in page(report)
    report["rows"].remove(rows[Key.UNTOUCHED])
    with pytest.raises(figures.RunError, match=Key.UNTOUCHED):
        page(report)


def test_a_quick_run_is_refused(report):
    with pytest.raises(figures.RunError, match="without --quick"):
        page(report | {"quick": True})


def test_check_finds_a_page_and_a_chart_that_are_out_of_date(report, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(README)
    stored = tmp_path / "docs" / "bench.json"
    stored.write_text(json.dumps(report))
    figures.update(tmp_path, check=False)
    figures.update(tmp_path, check=True)
    report["machine"]["gpus"] = ["Imaginary 10"]
    stored.write_text(json.dumps(report))
    with pytest.raises(figures.RunError, match=r"benchmarks\.md, README\.md, copy-rates\.svg"):
        figures.update(tmp_path, check=True)


def test_the_committed_pages_are_what_the_stored_run_gives():
    figures.update(ROOT, check=True)
