"""The accelerators on this machine's PCI bus, whether or not anything can drive them."""

from __future__ import annotations

from pathlib import Path

BUS = Path("/sys/bus/pci/devices")

_GOOGLE, _NVIDIA, _DISPLAY_CLASS = 0x1AE0, 0x10DE, 0x03
_TPUS = {0x5E: "v4", 0x62: "v5p", 0x63: "v5e", 0x6F: "v6e", 0x76: "v7x"}
_V2_OR_V3, _SUBSYSTEMS = 0x27, {0x4E: "v2", 0x4F: "v3"}


def tpus() -> list[str]:
    """The kind of each chip. Google's network cards have the same vendor."""
    kinds = (
        _SUBSYSTEMS.get(_id(device, "subsystem_device"))
        if _id(device, "device") == _V2_OR_V3
        else _TPUS.get(_id(device, "device"))
        for device in _made_by(_GOOGLE)
    )
    return [kind for kind in kinds if kind]


def nvidia_gpus() -> int:
    return sum(_id(device, "class") >> 16 == _DISPLAY_CLASS for device in _made_by(_NVIDIA))


def _made_by(vendor: int) -> list[Path]:
    return [device for device in sorted(BUS.glob("*")) if _id(device, "vendor") == vendor]


def _id(device: Path, name: str) -> int:
    try:
        return int((device / name).read_text(), 16)
    except (OSError, ValueError):
        return 0
