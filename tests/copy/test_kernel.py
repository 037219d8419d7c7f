"""The shipped PTX is what scripts/build-kernel made from the kernel's present source.

The simulated driver shares only the kernels' index arithmetic, so without a GPU no other test would
notice a stale or damaged PTX.
"""

import runpy
from types import SimpleNamespace

from support.paths import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "build-kernel")))


def test_the_ptx_was_built_from_the_source():
    shipped = script.PTX.read_text()
    assert shipped == script.stamp(script.sources(), script.body_of(shipped)), (
        f"{script.SOURCE} or {script.PTX} changed after the last build; run scripts/build-kernel"
    )


def test_the_digest_covers_code_and_ptx_but_not_comments_or_white_space():
    def header(source, body="ret;\n"):
        return script.stamp(source, body).removesuffix(body)

    original = header('f("//", a + +b);')
    assert header('// It\'s new.\nf( "//",\n  a+ /* "b" */ +b );\n') == original
    assert header('f("//", a + +c);') != original
    assert header('f("//", a ++b);') != original
    assert header('f("//", a + +b);', "exit;\n") != original
