"""Compares etude's filterbanks with kaldi-native-fbank's."""

import json
import sys

import kaldi_native_fbank as knf
import torch

given = torch.load(sys.argv[1], weights_only=True)["state_dict"]
rate = int(sys.argv[2])
options = knf.FbankOptions()
options.frame_opts.samp_freq = rate
options.frame_opts.dither = 0
options.mel_opts.num_bins = given["features"].size(1)
fbank = knf.OnlineFbank(options)
fbank.accept_waveform(rate, (given["signal"] * 32768).tolist())
fbank.input_finished()
truth = torch.stack([torch.tensor(fbank.get_frame(i)) for i in range(fbank.num_frames_ready)])
assert truth.shape == given["features"].shape
print(json.dumps({"gap": (truth - given["features"]).abs().max().item()}))
