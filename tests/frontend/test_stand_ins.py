"""Each stand-in header against the real one under nvcc: its types, traits, constants, macros and values."""

import shutil

import pytest

from .conformance import ON_THE_DEVICE_ONLY, PROBES, STAND_INS, Conformance, curand_folder, differences

WITHOUT_A_REAL_HEADER = {"rg_clad.h"}  # Clad is a plugin of clang, which nvcc cannot load
HEADERS = sorted({path.name for path in STAND_INS.glob("*.h")} - WITHOUT_A_REAL_HEADER)


def test_every_stand_in_has_probes():
    assert sorted(f"{path.stem}.h" for path in PROBES.glob("*.cu")) == HEADERS


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("header", HEADERS)
def test_a_stand_in_agrees_with_the_real_header(header, device, tmp_path):
    if header == "rg_curand.h" and not curand_folder():
        pytest.skip("needs cuRAND's headers")
    conformance, on_gpu = Conformance(header), device == "cuda"
    if on_gpu and conformance.is_for_the_host:
        pytest.skip("has no device code")
    probes, real, rejected = conformance.under_nvcc(tmp_path, on_gpu)

    valid = probes + [probe for probe, error in rejected.items() if ON_THE_DEVICE_ONLY.search(error)]
    families = {probe.family for probe in valid}
    assert not {probe.family: error for probe, error in rejected.items() if probe.family not in families}
    assert not conformance.unprobed(valid)
    found = list(differences(probes, real, conformance.under_retrograde(probes, on_gpu)))
    assert not found, "\n".join(found)
