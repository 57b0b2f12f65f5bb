"""Compile a recipe's training step for an H100 without one, and count what it would launch.

    pip install "jax[cuda12]"
    python benchmarks/gpu_compile.py RECIPE [--config.FIELD=VALUE ...] [--leaf] [--dump=FOLDER]

Nothing runs and nothing is autotuned, so these are counts and sizes, and never times. A call to
cuDNN or cuBLAS counts as one launch. The last line of output is JSON.
"""

import argparse
import collections
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import topologies

from rootleaf.configs import base
from rootleaf.input_pipeline.dataset import Dataset, decoder_for
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.input_pipeline.scaling import UNIT
from rootleaf.methods.hierarchy.group_loss import loss_with_groups
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runtime import devices
from rootleaf.settings.loading import load_recipe
from rootleaf.settings.networks import leaf_network, main_network
from rootleaf.settings.resolving import resolve
from rootleaf.training.experiment import Experiment, make_experiment, make_learner
from rootleaf.training.memory_limit import argument_shapes

# The figures of an H100 SXM, as XLA lists them.
H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 52_428_800,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}
NOT_LAUNCHES = {"While", "Sequential", "AsyncStart", "AsyncDone", "DynamicSliceFusion"}
IMAGES, CLASSES, GROUPS = 50_000, 100, 20


def card() -> jax.sharding.Mesh:
    jax.devices()  # registers the CUDA plugin
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        f'platform_name: "CUDA" device_description_str: {H100["name"]} '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {figures} }}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.Mesh(np.array(topology.devices), (devices.AXIS,))


def experiment_for(recipe: str, overrides: dict[str, str], is_leaf: bool) -> Experiment:
    """Blank images stand in for the data, and random weights for pretrained ones."""
    config = load_recipe(recipe, {"precision": "bfloat16"} | overrides).config
    of_weights = None
    if config.weights:
        from rootleaf.methods.finetune.pretrained import ARCHITECTURES

        of_weights = base.get_config()
        of_weights.model.update(ARCHITECTURES["resnet18"])
        of_weights.image_size = base.PRETRAINED_IMAGE_SIZE
    config = resolve(config, "", of_weights=of_weights)

    classes, taxonomy = 10, None
    if config.hierarchy.kind != "flat":
        classes = CLASSES
        taxonomy = Taxonomy([f"{i % GROUPS:02}" for i in range(classes)], [""] * classes)
    network = main_network(config, classes, taxonomy)
    if is_leaf:
        network = leaf_network(config, taxonomy)
    network = network.with_backbone(fixed_statistics=bool(config.weights))
    side = decoder_for(config).image_size
    dataset = Dataset(
        "",
        [str(label) for label in range(network.classes)],
        [],
        np.arange(IMAGES, dtype=np.int32) % network.classes,
        {"train": np.arange(IMAGES)},
        lambda rows: np.zeros((len(rows), side, side, 3), np.uint8),
        [],
    )
    learner = make_learner(config, network, dataset, loss_with_groups(config, taxonomy))
    return make_experiment(config, ModelFolder("unused"), learner, dataset, UNIT)


def compiled(experiment: Experiment, dump: str) -> jax.stages.Compiled:
    """pmap takes only real devices, so the same function is mapped by the shard_map beneath it."""
    mesh, learner = card(), experiment.learner
    whole, divided = jax.P(), jax.P(devices.AXIS)

    def on_one_device(states, settings, blocks):
        return learner.train_on_blocks(states, settings, jax.tree.map(lambda x: x[0], blocks))

    specs = whole, whole, divided
    mapped = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False
    )
    shapes = [
        jax.tree.map(
            lambda x, spec=spec: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec)
            ),
            argument,
        )
        for argument, spec in zip(argument_shapes(experiment, learner), specs, strict=True)
    ]
    return jax.jit(mapped, donate_argnums=0).lower(*shapes).compile({"xla_dump_to": dump})


def count_launches(thunks: str, block_steps: int) -> collections.Counter[str]:
    """Count each kind of launch for one step. What is outside the loop is shared by its steps."""
    counts: collections.Counter[str] = collections.Counter()
    is_in_loop = is_condition = False
    for line in thunks.splitlines():
        if line.strip() in ("condition:", "body:"):
            is_condition = line.strip() == "condition:"  # a loop of known length never runs it
        if not (match := re.match(r"( *)\d+: k(\w+)", line)):
            continue
        indent, kind = match.groups()
        if kind == "While" and indent:
            raise SystemExit("The step has a loop inside it, whose launches this cannot count.")
        if not indent:
            is_in_loop = kind == "While"
        if kind not in NOT_LAUNCHES and not is_condition:
            counts[kind] += 1 if is_in_loop else 1 / block_steps
    return counts


def waits_for_host(hlo: str) -> bool:
    """XLA copies a branch's index to the host, and a loop's condition unless it knows the count."""
    loops = [line for line in hlo.splitlines() if " while(" in line]
    return " conditional(" in hlo or any("known_trip_count" not in line for line in loops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--leaf", action="store_true", help="a hierarchy's leaf, and not its root")
    parser.add_argument("--dump", help="keep XLA's listings in this new folder")
    flags, others = parser.parse_known_args()
    overrides = dict(word.removeprefix("--config.").split("=", 1) for word in others)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.multiple(devices, on_cpu=lambda: False, on_gpu=lambda: True),
    ):
        experiment = experiment_for(flags.recipe, overrides, flags.leaf)
        program = compiled(experiment, flags.dump or scratch)
        (listing,) = Path(flags.dump or scratch).glob("*.thunk_sequence.txt")
        block_steps = experiment.learner.layout.block_steps
        counts = count_launches(listing.read_text(), block_steps)
    print(", ".join(f"{kind} {count:.1f}" for kind, count in counts.most_common()))
    figures = {
        "recipe": flags.recipe,
        "kernels_per_step": round(counts.total(), 1),
        "waits_for_host": waits_for_host(program.as_text()),
        "scratch_bytes": program.memory_analysis().temp_size_in_bytes,
        "steps_per_dispatch": block_steps,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
