"""A GPU that is present and is not used is named, by `build` and `load` alike."""

import importlib.util
from types import SimpleNamespace

import pytest

import tempra
from support.cases import Case, f32
from support.interpreter import build_sources
from tempra.api import programs
from tempra.errors import DeviceError
from tempra.runtime import devices

MODEL = Case("Neg(x)", x=f32[2]).model()


@pytest.fixture
def pretend(monkeypatch):
    """Makes the first GPU's driver that object, or raise that error."""

    def install(driver):
        def opened(device):
            if device == devices.CPU:
                return real(device)
            if isinstance(driver, Exception):
                raise driver
            return driver

        monkeypatch.setattr(devices, "_open", opened)

    real = devices._open
    monkeypatch.setattr(programs, "is_gpu_present", lambda: True)
    monkeypatch.setattr(programs, "_reasons_given", set())
    return install


def card(name):
    return SimpleNamespace(target_name=name, runs=lambda target: False)


def warnings_of(caplog):
    return [x.message for x in caplog.records if "has a GPU" in x.message]


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (DeviceError("the driver is too old"), "the driver is too old"),
        (card("sm_35"), "sm_35"),
        (card("sm_80"), "needs the package triton"),
    ],
)
def test_the_reason_is_given_once(driver, reason, pretend, caplog, monkeypatch):
    data, find = build_sources(MODEL).to_bytes(), importlib.util.find_spec
    pretend(driver)
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "triton" else find(x))
    for make in (lambda: tempra.load(data), lambda: tempra.build(MODEL)):
        caplog.clear()
        programs._reasons_given.clear()
        assert (make().device, make().device) == ("cpu", "cpu")
        assert [reason in message for message in warnings_of(caplog)] == [True]


def test_an_engine_for_the_cpu_says_so_unless_the_cpu_was_asked_for(pretend, caplog):
    pretend(card("sm_90"))
    data = tempra.build(MODEL, device="cpu").to_bytes()
    tempra.load(data, device="cpu")
    assert not warnings_of(caplog)
    assert tempra.load(data).device == "cpu"
    assert ['device="cuda"' in message for message in warnings_of(caplog)] == [True]


def test_an_old_driver_is_refused_by_its_version(monkeypatch):
    pytest.importorskip("cuda.bindings")
    from tempra.runtime.drivers.cuda import gpu

    old = SimpleNamespace(cuInit=lambda flags: (0,), cuDriverGetVersion=lambda: (0, 11080))
    monkeypatch.setattr(gpu, "cu", old)
    with pytest.raises(tempra.Error, match=r"(?s)CUDA 11\.8.*needs 12\.2.*driver 535"):
        gpu.open_gpu.__wrapped__(0)
