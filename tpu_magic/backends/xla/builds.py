"""Which releases go together. torch_xla does not declare torch, so no installer knows this."""

from dataclasses import dataclass

Minor = tuple[int, int]


@dataclass(frozen=True)
class Build:
    """One release of torch_xla, and what goes with it. Of several versions, the last is the one to install."""

    # Of torch, torchaudio and torch_xla.
    minor: Minor
    # 2.8.0 was built without optimisation.
    torch_xla: tuple[str, ...]
    torchvision: Minor
    torchcodec: tuple[str, ...]
    libtpu: str
    # The one that torch_xla's Pallas kernels were written for.
    jax: str
    # The newest that an image has shipped beside this libtpu.
    newest_jax: str
    newest_python: Minor

    def libtpus_for(self, python: Minor) -> tuple[str, ...]:
        """The releases that fit, in the order in which to try them."""
        if self.libtpu != "0.0.21":
            return (self.libtpu,)
        # torch_xla 2.9's own pin has no wheel for Python 3.13, so its [tpu] extra cannot resolve there.
        return ("0.0.21.1", "0.0.21") if python >= (3, 13) else ("0.0.21", "0.0.21.1")


OLDEST_PYTHON = (3, 10)
BUILDS = (
    Build((2, 9), ("2.9.0",), (0, 24), ("0.9.1", "0.8.0"), "0.0.21", "0.7.1", "0.7.2", (3, 13)),
    Build((2, 8), ("2.8.0", "2.8.1"), (0, 23), ("0.6.0", "0.7.0"), "0.0.17", "0.6.2", "0.7.2", (3, 13)),
    Build((2, 7), ("2.7.0",), (0, 22), ("0.3.0", "0.4.0", "0.5"), "0.0.11.1", "0.5.3", "0.5.3", (3, 11)),
    Build((2, 6), ("2.6.0", "2.6.1"), (0, 21), ("0.2.1",), "0.0.7.1", "0.4.38", "0.4.38", (3, 11)),
)
