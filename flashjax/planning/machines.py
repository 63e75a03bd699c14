"""The GPUs that `flashjax plan` knows, their links and hosts. All are nominal, not measured."""

from typing import NamedTuple

from pallas_kernels import gpus


class Gpu(NamedTuple):
    """A GPU, as it is usually installed. A link's rate is what one GPU can send over it."""

    target: str  # Whose kernels it runs.
    gibibytes: float
    terabytes_per_s: float
    teraflops: float  # Dense, in bfloat16.
    link_gigabytes_per_s: float  # Inside a host.
    network_gigabytes_per_s: float  # Between hosts; 50 is a 400 Gb/s card for each GPU.
    host_link_gigabytes_per_s: float  # 32 is PCIe 4.0, and 64 is PCIe 5.0.
    per_host: int = 8
    shares_host_memory: bool = False


class Host(NamedTuple):
    """By default a workstation: 32 cores, eight channels of DDR5-4800 and one PCIe 4.0 drive."""

    gibibytes: float | None = None  # Free. None if it has all that is needed.
    memory_gigabytes_per_s: float = 307
    disk_gigabytes_per_s: float = 7
    teraflops: float = 2.5  # What the experts' int8 kernels reach, and not a nominal figure.

    @property
    def memory_bytes(self) -> int:
        return 2**63 if self.gibibytes is None else int(self.gibibytes * 2**30)


ANY_HOST = Host()


def _like(target: str, gibibytes: float, link: float, network: float = 50, host: float = 64) -> Gpu:
    rates = gpus.GPUS[target]
    return Gpu(target, gibibytes, rates.terabytes_per_s, rates.teraflops, link, network, host)


GPUS = {
    "h100": _like("h100", 79.6, 450),
    "h200": _like("h100", 140.4, 450)._replace(terabytes_per_s=4.8),
    "b200": _like("b200", 179, 900),
    "gb200": _like("b200", 185, 900, 900, 225)._replace(teraflops=2500, per_host=4),  # In one rack.
    "mi300x": _like("mi300x", 192, 448),
    "mi325x": _like("mi300x", 256, 448)._replace(terabytes_per_s=6),
    "mi355x": _like("mi355x", 288, 538),
    "a100": _like("a100", 79.2, 300, 25, 32),
    # These have only PCIe, and eight of them share a 100 or a 400 Gb/s card.
    "rtx3090": _like("rtx3090", 23.5, 32, 1.6, 32),
    "rtx4090": _like("rtx4090", 23.5, 32, 1.6, 32),
    "rtx6000": _like("rtx6000", 95, 64, 6.3),
    # Of 119.7 GiB in all.
    "gb10": _like("gb10", 112, 25, 25, 273)._replace(per_host=1, shares_host_memory=True),
}
