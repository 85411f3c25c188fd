"""Scores pairs of a reference and a hypothesis with jiwer."""

import json
import sys

import jiwer

references, hypotheses = map(list, zip(*json.loads(sys.argv[1]), strict=True))
print(json.dumps({"cer": 100 * jiwer.cer(references, hypotheses), "wer": 100 * jiwer.wer(references, hypotheses)}))
