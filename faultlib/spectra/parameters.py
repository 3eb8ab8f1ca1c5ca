"""The tunable parameters of modulation spectra and of the measurements on them.

There are two independent instances. `DEFAULT_PARAMETERS` belongs to the diagnosis and may be tuned.
`faultlib.spectra.features.FEATURE_PARAMETERS` defines the input of saved models and is frozen. No
field has a default, so the two cannot share a value by accident.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faultlib.core.kinematics import Bearing


@dataclass(frozen=True, eq=False, kw_only=True)
class SpectrumParameters:
    """Parameters of `compute_modulation_spectra`, the harmonic test and the speed refinement.

    The diagnosis passes its own spectra to the pre-trained network. Changing the bands, the
    transient limiter or the noise floor therefore changes that network's input within `diagnose`.
    The band weights and the harmonic test do not.
    """

    # Bands
    # Carriers as fractions of the sample rate, highest first, and the cycles of their Morlet. The
    # bands are wide enough for several harmonics of a fault, and overlap at about half their gain.
    relative_carriers: np.ndarray
    cycles: float
    # Lower limits for a short signal: the FFT bin of a carrier, and the number of cyclic bins.
    min_carrier_bin: int
    min_cyclic_bins: int
    # Total length of the plain view's tapers in samples, and its limit as a fraction of the signal.
    taper_samples: int
    max_taper_fraction: float
    # End of the cyclic axis as a multiple of the highest fault frequency: the last harmonic, plus
    # room for its sidebands and the floor.
    max_fault_multiple: float

    # Transient limiter
    # A block is a transient if its RMS is this many times the reference. A fault's impacts occur in
    # every block, and the load zone changes their RMS by less.
    transient_rms_ratio: float
    # Quantile of the blocks' RMS that is the reference. It is above the median, so that a signal
    # with a quiet half is not attenuated.
    transient_reference_quantile: float
    transient_blocks_per_revolution: int
    # The RMS of a shorter block is unreliable.
    transient_min_block_samples: int

    # Noise floor
    # Half-width of the local mean as a fraction of the frequency, and its minimum in bins: wide
    # compared with a line, and narrow compared with the floor's slope.
    floor_width: float
    floor_min_bins: int
    # Bins are clipped at this multiple of the initial estimate, which 2% of noise bins exceed. The
    # correction factor restores the mean of noise.
    floor_clip_ratio: float
    floor_clip_correction: float

    # Band weights
    # Impacts excite a housing's resonances above this frequency. Below it, tones and beats prevail.
    min_resonance_hz: float
    # At a low sample rate, this many of the highest bands are resonance bands regardless.
    min_resonance_bands: int
    # Weight factor of a plain band below the resonances.
    low_band_weight: float
    # Weight of a band without tones, and the reduction for a band of tones only. Both were chosen
    # by trial on CWRU and on simulated gears.
    broadband_weight: float
    tone_penalty: float
    # The correction for dilution by white noise is at most the inverse of this fraction, or it
    # would amplify noise too.
    min_signal_fraction: float
    # The power density is smoothed over cells of at least this many bins, so that a tone barely
    # raises its cell's geometric mean, and over at most this many cells.
    min_cell_bins: int
    max_cells: int
    # Quantile of the cells that is taken as the white noise level.
    white_noise_quantile: float

    # Lines
    # Half-widths as fractions of the frequency: of a line that wanders with speed and slip, and of
    # the broad peak of a ball that rolls on and off its defect.
    wandering_width: float
    broad_width: float
    # Limit on each bin's excess within a broad peak, in multiples of the floor. Without it, any
    # isolated line would be a broad peak.
    broad_peak_cap: float
    # With fewer revolutions, a fault's lines cannot be resolved from the shaft's harmonics.
    min_revolutions: int
    # Half-width of a masked line in bins, which holds most of its leakage, plus a fraction of the
    # frequency for the error in the speed.
    mask_bins: float
    mask_width: float

    # Harmonic test
    # Maximum relative deviation of a line from its fault frequency. Slip, and a contact angle that
    # changes with the load, move it by 1 to 2%.
    tolerance: float
    # Maximum number of trial frequencies on each side of the fault frequency.
    max_trial_steps: int
    # With fewer impacts in the signal, their harmonics overlap.
    min_impacts: int
    # Maximum depth of a harmonic relative to the first. A deeper line belongs to another family.
    max_harmonic_ratio: float
    # A family beside a masked line needs this multiple of the power on that line's other side, and
    # this fraction of the line's own power divided by their distance in bins, as leakage decays.
    mirror_ratio: float
    leakage_fraction: float
    # Random bursts are measured in the floor up to this multiple of the cage frequency.
    burst_harmonics: int
    # Weight factor for a signal that is too short to mask the shaft's harmonics.
    unmasked_weight: float
    # Without this minimum, rounding errors would be significant in a noise-free signal.
    min_strength: float

    # Speed refinement
    # Maximum relative deviation of the shaft from its stated speed: an induction motor's slip.
    speed_tolerance: float
    # Number of trial speeds, and the highest shaft harmonic that is used. One step should move that
    # harmonic by less than half a bin in a segment.
    speed_trials: int
    speed_max_harmonic: int
    # Noise stays below this signal-to-noise ratio in the best band near the stated speed.
    speed_min_snr: float
    # Uncertainty of a line's frequency in bins: the first divided by the line's amplitude relative
    # to the floor, and at least the second.
    frequency_error_bins: float
    min_frequency_error_bins: float

    def get_max_cyclic_hz(self, shaft_hz: float, bearings: Sequence[Bearing]) -> float:
        """Return the highest cyclic frequency that the search for faults of ``bearings`` reads."""
        max_order = max(max(bearing.fault_orders.values()) for bearing in bearings)
        return self.max_fault_multiple * shaft_hz * max_order


DEFAULT_PARAMETERS = SpectrumParameters(
    relative_carriers=0.4 / 1.5 ** np.arange(8),
    cycles=4.0,
    min_carrier_bin=3,
    min_cyclic_bins=16,
    taper_samples=64,
    max_taper_fraction=0.25,
    max_fault_multiple=4.8,
    transient_rms_ratio=2.0,
    transient_reference_quantile=0.7,
    transient_blocks_per_revolution=2,
    transient_min_block_samples=16,
    floor_width=0.25,
    floor_min_bins=8,
    floor_clip_ratio=4,
    floor_clip_correction=1.02,
    min_resonance_hz=2000.0,
    min_resonance_bands=3,
    low_band_weight=0.5,
    broadband_weight=0.8,
    tone_penalty=0.55,
    min_signal_fraction=0.2,
    min_cell_bins=32,
    max_cells=128,
    white_noise_quantile=0.1,
    wandering_width=0.003,
    broad_width=0.02,
    broad_peak_cap=8.0,
    min_revolutions=8,
    mask_bins=1.5,
    mask_width=0.001,
    tolerance=0.03,
    max_trial_steps=400,
    min_impacts=4,
    max_harmonic_ratio=2,
    mirror_ratio=2,
    leakage_fraction=0.5,
    burst_harmonics=5,
    unmasked_weight=0.5,
    min_strength=0.01,
    speed_tolerance=0.05,
    speed_trials=801,
    speed_max_harmonic=12,
    speed_min_snr=15.0,
    frequency_error_bins=1.5,
    min_frequency_error_bins=0.1,
)

# The values that the diagnosis's rules, the monitoring and the figures refer to most often.
FREQUENCY_TOLERANCE = DEFAULT_PARAMETERS.tolerance
WANDERING_WIDTH = DEFAULT_PARAMETERS.wandering_width
BROAD_WIDTH = DEFAULT_PARAMETERS.broad_width
MIN_REVOLUTIONS = DEFAULT_PARAMETERS.min_revolutions
RELATIVE_CARRIERS = DEFAULT_PARAMETERS.relative_carriers
BAND_CYCLES = DEFAULT_PARAMETERS.cycles
