"""Run the GDRCopy tests on every libgdrapi that is at hand."""

import pytest

import pygdrcopy
from doubles import sim_cuda, sim_gdrapi

PAGE = pygdrcopy.GPU_PAGE_SIZE


class EveryLibrary:
    """Runs its tests on each variant of the double, or on a real GPU's own libgdrapi."""

    @pytest.fixture(params=sim_gdrapi.VARIANTS if sim_cuda.active() else [None], ids=str)
    def variant(self, request):
        return request.param

    @pytest.fixture
    def library(self, variant, monkeypatch):
        if variant:
            return variant.select(monkeypatch)
        try:
            pygdrcopy.Gdr().close()
        except pygdrcopy.UnavailableError as error:
            pytest.skip(str(error))
        return None

    @pytest.fixture
    def gdr(self, library, gpu):
        with pygdrcopy.Gdr(library) as gdr:
            yield gdr
