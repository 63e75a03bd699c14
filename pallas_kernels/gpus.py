"""The GPUs that the kernels are tiled for. Rates are the makers' figures, and none was measured."""

from typing import NamedTuple


class Gpu(NamedTuple):
    architecture: int | str  # NVIDIA's compute capability times ten, or AMD's name.
    cores: int  # Streaming multiprocessors, or compute units.
    shared_kibibytes: int  # Of shared memory (LDS on AMD) that one block may use.
    gigahertz: float
    terabytes_per_s: float
    teraflops: float  # Dense, in bfloat16 with float32 sums.

    @property
    def is_amd(self) -> bool:
        return isinstance(self.architecture, str)

    @property
    def has_fp8(self) -> bool:
        """Whether it converts from E4M3. An MI300X's FP8 is another format."""
        return self.architecture not in (80, 86, "gfx942")

    @property
    def has_block_scaling(self) -> bool:
        """Whether Triton multiplies MXFP4 by MXFP8 with one instruction."""
        return self.architecture in (100, 120, 121, "gfx950")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def instructions_per_s(self) -> float:
        """Over all threads. A core issues four warps a cycle, or one wavefront."""
        return self.cores * (64 if self.is_amd else 128) * self.gigahertz * 1e9


GPUS = {
    "h100": Gpu(90, 132, 227, 1.98, 3.35, 989),
    "b200": Gpu(100, 148, 227, 1.965, 8, 2250),
    "mi300x": Gpu("gfx942", 304, 64, 2.1, 5.3, 1307),
    "mi355x": Gpu("gfx950", 256, 160, 2.4, 8, 2500),
    "a100": Gpu(80, 108, 163, 1.41, 2.04, 312),
    "rtx3090": Gpu(86, 82, 99, 1.695, 0.936, 71),
    "rtx4090": Gpu(89, 128, 99, 2.52, 1.008, 165),
    "rtx6000": Gpu(120, 188, 99, 2.6, 1.792, 500),
    "gb10": Gpu(121, 48, 99, 2.4, 0.273, 120),
}
OLDEST_CAPABILITY = 80  # Earlier GPUs have no matrix instructions for bfloat16.


def nearest_nvidia(capability: int) -> str:
    """The newest GPU of the table that is no newer than this compute capability, or the oldest."""
    known = {gpu.architecture: name for name, gpu in GPUS.items()}
    older = (own for own in known if isinstance(own, int) and own <= capability)
    return known[max(older, default=OLDEST_CAPABILITY)]


def nearest_amd(description: str) -> str:
    """`description` has the device's name, its architecture or both."""
    return "mi355x" if "mi35" in description.lower() or "gfx950" in description else "mi300x"
