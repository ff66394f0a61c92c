"""A bounded record of a run, from which its summary and its plot are made.

Samples are evenly spaced. When there are too many, every other one is dropped and the spacing doubles. So the
record after n steps depends neither on the length of the run nor on how often frames are written.
"""

import numpy as np

from cellsmith.atoms.driver.state import Values

FIRST_SPACING = 10  # steps
MOST_INTERVALS = 128  # enough for blocks and for lags, at 1.5 kB an atom
SAMPLED = ("step", "conserved_energy", "totals", "swaps_tried", "swaps_accepted", "cell")  # of a slot


def sample_of(frame: Values, timestep_fs: float) -> np.ndarray:
    """One record, with the fields `SAMPLED`, `time_fs` and `positions`."""
    fields = {name: frame[name][0] for name in SAMPLED}
    fields["time_fs"] = fields["step"] * np.float64(timestep_fs)
    fields["positions"] = frame["positions"].astype(np.float32)
    kind = np.dtype([(name, value.dtype, value.shape) for name, value in fields.items()])
    return np.array([tuple(fields.values())], kind)


class SampleHistory:
    def __init__(self, samples: np.ndarray | None = None) -> None:
        self._samples = [] if samples is None else [sample[None].copy() for sample in samples]

    @property
    def next_step(self) -> int:
        spacing = int(self._samples[1]["step"][0]) if len(self._samples) > 1 else FIRST_SPACING
        return len(self._samples) * spacing

    def add(self, sample: np.ndarray) -> None:
        self._samples.append(sample)
        if len(self._samples) > MOST_INTERVALS:
            del self._samples[1::2]

    def samples(self) -> np.ndarray | None:
        """None for a run that made no force call."""
        return np.concatenate(self._samples) if self._samples else None
