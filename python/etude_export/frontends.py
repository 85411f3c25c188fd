"""The front ends that etude computes, for a Description."""

import os
from typing import Any, Literal, get_args

from .description import Frontend, require, require_whole
from .errors import ExportError
from .packing import read_file, saved_file, settings_of

Window = Literal["povey", "hamming", "hanning", "blackman", "rectangular"]
EXTRACTORS = ("Whisper", "Wav2Vec2", "SeamlessM4T", "Parakeet", "Lasr", "GraniteSpeech5", "OmniASR")
"""The classes of transformers' feature extractors that etude computes, without the suffix "FeatureExtractor"."""


def fbank(
    n_mels: int = 80,
    *,
    sample_rate: int = 16000,
    frame_length: int = 25,
    frame_shift: int = 10,
    window: Window = "povey",
    dither: float = 0.0,
    snip_edges: bool = True,
    upscale_samples: bool = True,
    lfr_m: int = 1,
    lfr_n: int = 1,
    cmvn_file: str | os.PathLike[str] | None = None,
) -> Frontend:
    """Kaldi's log-mel filterbanks, as torchaudio.compliance.kaldi.fbank gives them. Times are in milliseconds.

    `upscale_samples` multiplies the samples by 32768, as Kaldi and WeNet do, and Lhotse does not. As in FunASR's
    WavFrontend, `lfr_m` frames are stacked for every `lfr_n`, and then normalised by `cmvn_file`, an am.mvn.
    """
    sizes = {"n_mels": n_mels, "frame_length": frame_length, "frame_shift": frame_shift, "lfr_m": lfr_m, "lfr_n": lfr_n}
    for name, value in sizes.items():
        require_whole(name, value, 1, 1000)
    require_whole("sample_rate", sample_rate, 4000, 192000)
    require("window", window, window in get_args(Window), f"one of {', '.join(get_args(Window))}")
    require("dither", dither, isinstance(dither, int | float) and dither >= 0, "0 or more")
    options = {"fs": sample_rate, "window": window, "dither": dither, "snip_edges": bool(snip_edges)}
    options["upsacle_samples"] = bool(upscale_samples)  # FunASR's spelling
    files = {} if cmvn_file is None else {"cmvn_file": read_file(cmvn_file, "am.mvn")}
    return Frontend("WavFrontend", n_mels * lfr_m, sizes | options, files)


def waveform(sample_rate: int = 16000, *, normalize: bool = False) -> Frontend:
    """The samples in [-1, 1], as [batch, samples, 1]. `normalize` brings each recording to mean 0 and variance 1."""
    require_whole("sample_rate", sample_rate, 4000, 192000)
    return Frontend("Waveform", 1, {"sampling_rate": sample_rate, "do_normalize": bool(normalize)})


def hugging_face(extractor: Any, size: int | None = None) -> Frontend:
    """One of transformers' `EXTRACTORS`, or the path of its preprocessor_config.json. Time comes before the values.

    `size` is the number of values in a frame, if that is not the extractor's `feature_size`.
    """
    file = saved_file(extractor, "preprocessor_config.json")
    settings = settings_of(file)
    if (kind := settings.get("feature_extractor_type")) not in (None, *(f"{x}FeatureExtractor" for x in EXTRACTORS)):
        raise ExportError(
            f"etude lacks {kind}, and has the feature extractors of {', '.join(EXTRACTORS)}. Take frontends.fbank or "
            "frontends.waveform, and compute the rest, such as a normalisation, in the model."
        )
    width: Any = settings.get("feature_size") if size is None else size
    require_whole("The extractor's feature_size, or `size`,", width, 1, 1 << 16)
    return Frontend("FeatureExtractor", width, files={"file": file}, frames=settings.get("nb_max_frames"))
