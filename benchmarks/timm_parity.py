"""Compare imported weights with timm's logits: timm_parity.py --peer_python=PYTHON IMAGE...

It downloads the three models.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from rootleaf import nets
from rootleaf.input_pipeline.decoding import Decoder
from rootleaf.methods.finetune.pretrained import import_weights
from rootleaf.training.evaluation import logits_of

NAMES = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "timm/vgg16.tv_in1k")
PEER = """
import sys, numpy as np, timm, torch
name, path = sys.argv[1:]
model = timm.create_model("hf_hub:" + name, pretrained=True).eval()
mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
x = (torch.from_numpy(np.load(path)) / 255 - mean) / std
np.save(path, model(x.permute(0, 3, 1, 2)).detach().numpy())
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer_python", required=True, help="an environment with timm")
parser.add_argument("images", type=Path, nargs="+")
flags = parser.parse_args()
for name in NAMES:
    model, variables = import_weights(name)
    for size in 224, 160:
        pixels = np.stack([Decoder(size)(path) for path in flags.images])
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, pixels)
            subprocess.run([flags.peer_python, "-c", PEER, name, file.name], check=True)
            theirs = np.load(file.name)
        ours = logits_of(nets.build(model, 1000), variables, pixels)
        print(f"{name} at {size} px: largest difference {np.abs(ours - theirs).max():.1e}")
