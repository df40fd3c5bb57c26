import pytest

import propfan


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("PROPFAN_CPU_ISA", request.param)
    if request.param not in propfan.devices()[0].details:
        pytest.skip(f"this processor has no {request.param}")
    return request.param
