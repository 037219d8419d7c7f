"""UCX's test_md.cc on every discovered domain.

The cases are those of `ucx_md.testing`. Only test_gdr_copy's four are written here, because they
test an option that one domain has. Of upstream's 28, these seven are not portable:

- sys_device, sockaddr_accessibility: there are no transport devices or socket addresses.
- invalidate, exported_mkey: they need mlx5's DEVX keys, for which `MdFlag` has no bits.
- dereg_bad_arg_with_ro: it is dereg_bad_arg under relaxed ordering, which ib's own tests cover.
- test_md_non_blocking's reg and reg_advise: there is no lazy registration; success means a pin.
"""

import pytest

import pygdrcopy
import ucx_md
import ucx_md.testing
from support.gdr import PAGE, EveryLibrary
from support.witnesses import witness_of
from ucx_md import cuda


class TestMd(ucx_md.testing.DomainTests):
    # A plugin whose name was taken is listed as "name (module)", and cannot be opened.
    domains = tuple(each.name for each in ucx_md.domains() if " " not in each.name)

    @pytest.fixture(autouse=True)
    def _watch(self, domain):
        self.witness = witness_of(domain)

    def live_handles(self, domain):
        return self.witness.live_handles()

    def read_back(self, domain, registration):
        return self.witness.read_back(registration) or super().read_back(domain, registration)


class TestGdrCopy(EveryLibrary):
    @pytest.fixture
    def pcie(self, gdr, variant, monkeypatch):
        """Ask for a platform with a PCIe path to force, or one without. The double is either."""

        def choose(wanted):
            if gdr.version < (2, 5):
                pytest.skip("needs libgdrapi 2.5")
            if variant:
                monkeypatch.setenv("SIM_GDRAPI_COHERENT", str(int(wanted)))
            coherent = cuda.attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES", 0)
            if not gdr.supports_force_pcie if wanted else gdr.driver_version is None:
                pytest.skip("this back end cannot" if wanted else "dma-buf never refuses")
            if not variant and coherent != wanted:
                pytest.skip(f"needs a platform with{'' if wanted else 'out'} a coherent link")

        return choose

    @pytest.fixture
    def register(self, gpu, library):
        def register(use_pcie):
            with ucx_md.open_domain("gdr_copy", use_pcie=use_pcie, library=library) as domain:
                memh = domain.mem_reg(gpu.cumemalloc(PAGE), PAGE)
                info = memh.handle[0].info()
                domain.mem_dereg(memh)
                return info

        return register

    def test_gdr_copy_reg_cuda_default_pin(self, register):
        assert register("auto").length == PAGE

    def test_gdr_copy_reg_cuda_pcie_pin(self, register, pcie):
        pcie(True)
        assert register("yes").mapping_type is pygdrcopy.MappingType.WRITE_COMBINING

    def test_gdr_copy_reg_cuda_pcie_pin_fail(self, register, pcie, gdr):
        pcie(False)
        if not gdr.supports_force_pcie:
            with pytest.raises(ucx_md.InvalidParamError, match="use try"):
                register("yes")
            return
        with pytest.raises(ucx_md.DriverError, match="use try") as caught:
            register("yes")
        assert caught.value.status == "UCS_ERR_IO_ERROR"

    def test_gdr_copy_reg_cuda_try_pcie_pin(self, register):
        assert register("try").length == PAGE
