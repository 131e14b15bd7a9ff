"""What each generation of GPU offers a kernel."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Chip:
    capability: int
    processors: int  # of its usual card
    shared_bytes: int  # the most that the card gives a block
    first_cuda: int  # the first release whose NVRTC builds for it, such as 12080 for 12.8
    usual_card: str

    @property
    def name(self) -> str:
        return f"sm{self.capability}"

    @property
    def hopper(self) -> bool:
        """It alone has wgmma. We use the copy engine, clusters and FP8 tensor cores only beside that."""
        return self.capability == 90

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' * self.hopper}"

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80

    @property
    def copies_async(self) -> bool:
        return self.capability >= 80

    @property
    def native_mma(self) -> bool:
        """Volta's tensor cores take other fragments, so there each product needs shuffles, and registers for them."""
        return self.capability >= 75

    @property
    def overlaps(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def block_bytes(self) -> int:
        """The shared memory that we give a block: so little that any newer card can run this one's code."""
        if self.hopper:
            return self.shared_bytes
        return min(chip.shared_bytes for chip in CHIPS.values() if chip.capability >= self.capability)

    @property
    def runs_on(self) -> tuple[int, ...]:
        """A cubin also runs on the later cards of its major version."""
        later = (chip.capability for chip in CHIPS.values() if chip.capability >= self.capability)
        return tuple(capability for capability in later if capability // 10 == self.capability // 10)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(70, 80, 96 * KIB, 12000, "V100"),
        Chip(75, 40, 64 * KIB, 12000, "T4"),
        Chip(80, 108, 163 * KIB, 12000, "A100"),
        Chip(86, 82, 99 * KIB, 12000, "RTX 3090"),
        Chip(89, 128, 99 * KIB, 12000, "RTX 4090"),
        Chip(90, 132, 227 * KIB, 12000, "H100"),
        Chip(100, 148, 227 * KIB, 12080, "B200"),
        Chip(103, 148, 227 * KIB, 12090, "B300"),
        Chip(120, 170, 99 * KIB, 12080, "RTX 5090"),
        Chip(121, 48, 99 * KIB, 12090, "GB10"),
    )
}
HOPPER = CHIPS["sm90"]
