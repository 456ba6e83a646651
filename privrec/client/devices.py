"""The device that a client computes on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """The GPU that a client was given, if any."""

    #: Its id on the machine, or "" for none.
    gpu: str = ""
    #: Its position among the GPUs that this process can see.
    visible_index: int = 0

    def device(self, wanted: bool) -> tuple[str, str]:
        """The torch device to use, and its name in the result. A logical GPU gives the CPU."""
        if self.gpu and wanted:
            import torch

            if self.visible_index < torch.cuda.device_count():
                return f"cuda:{self.visible_index}", f"cuda:{self.gpu}"
        return "cpu", "cpu"
