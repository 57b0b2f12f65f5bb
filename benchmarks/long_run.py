"""Peak memory of `quickstart`, and of ten times its epochs, with a checkpoint every second."""

import tempfile

from generated import measure

from rootleaf.configs import quickstart

EPOCHS = quickstart.get_config().epochs

# The first run only fills the caches, since compiling would set the peak.
for residence, times in ("device", 1), ("device", 1), ("device", 10), ("stream", 1), ("stream", 10):
    with tempfile.TemporaryDirectory() as run:
        fields = f"epochs={times * EPOCHS} residence={residence} checkpoint_every_seconds=1"
        flags = [f"--config.{field}" for field in (*fields.split(), "report=false")]
        seconds, peak = measure("train", "--config=quickstart", f"--workdir={run}", *flags)
    print(f"{residence}, {times * EPOCHS} epochs: {seconds:.0f} s, {peak:.3f} GB")
