import os
import subprocess
import sys
import types

import pytest

from rootleaf.runtime import devices, memory


@pytest.mark.parametrize(
    ("precision", "platform", "capability", "instructions", "expected"),
    [
        ("auto", "cpu", "", "avx512", "float32"),
        ("auto", "cpu", "", "bfloat16", "bfloat16"),
        ("accelerator", "cpu", "", "bfloat16", "float32"),
        ("float32", "tpu", "", "", "float32"),
        ("auto", "gpu", "7.5", "bfloat16", "float32"),
        ("accelerator", "gpu", "12.0", "", "bfloat16"),
        ("auto", "tpu", "", "", "bfloat16"),
    ],
)
def test_precision_follows_the_device(
    precision, platform, capability, instructions, expected, monkeypatch
):
    monkeypatch.setattr(devices, "onednn_instructions", lambda: instructions)
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert devices.compute_dtype(precision, device) == expected


@pytest.mark.parametrize(
    ("flags", "cap", "expected"),
    [
        ("fma avx2", "", "avx2"),
        ("avx2 avx512f", "", "avx512"),
        ("avx2 avx512f avx512_bf16", "", "bfloat16"),
        ("avx2 avx512f avx512_bf16", "AVX2", "avx2"),
        ("asimd bf16", "", ""),
    ],
)
def test_the_cpus_instructions_are_read(flags, cap, expected, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(devices, "cpu_options", lambda: {"onednn": True})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert devices.onednn_instructions.__wrapped__() == expected


@pytest.mark.parametrize(("system", "advice"), [("linux", "jax[cuda12]=="), ("win32", "WSL 2")])
def test_an_unused_gpu_gets_advice_that_suits_the_system(system, advice, monkeypatch, capsys):
    config = types.SimpleNamespace(values={"jax_platforms": None})
    with monkeypatch.context() as patch:
        patch.setattr(devices.shutil, "which", lambda _: "nvidia-smi")
        patch.setattr(devices, "sys", types.SimpleNamespace(platform=system))
        patch.setattr(devices.jax, "config", config)
        devices.announce("float32")
    message = capsys.readouterr().err
    assert advice in message
    assert ("pip install" in message) == (system == "linux")


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc",  # a container sees its own group at the top
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_free_memory_is_within_a_containers_limit(line, folder, names, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(line + "\n")
    (group := tmp_path / folder).mkdir()
    (group / names[1]).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 1\n{names[2]} 200\n")
    (group / names[0]).write_text("1000\n")
    assert memory.available_bytes() == 500
    (group / names[0]).write_text("max\n")
    assert memory.available_bytes() > 10**6


@pytest.mark.skipif(sys.platform != "linux", reason="it concerns glibc")
@pytest.mark.parametrize(("platforms", "changes"), [("cpu", 1), ("tpu", 0), ("cuda,cpu", 0)])
def test_malloc_is_left_alone_beside_an_accelerator(platforms, changes, monkeypatch):
    calls = []
    monkeypatch.setattr(memory, "_glibc", types.SimpleNamespace(mallopt=lambda *a: calls.append(a)))
    config = types.SimpleNamespace(values={"jax_platforms": platforms})
    monkeypatch.setattr(memory, "jax", types.SimpleNamespace(config=config))
    memory.use_one_heap()
    assert len(calls) == changes


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores"
)
def test_programs_compiled_for_fewer_cores_are_not_reused(tmp_path):
    code = (
        "import os, sys; cores = sorted(os.sched_getaffinity(0))[:int(sys.argv[1])];"
        "os.sched_setaffinity(0, cores);"
        "import jax; from rootleaf.runtime import devices; devices.cache_compilation();"
        "print(jax.config.jax_compilation_cache_dir)"
    )
    environment = os.environ | {"ROOTLEAF_CACHE": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    one, two = (
        subprocess.check_output([sys.executable, "-c", code, n], env=environment) for n in "12"
    )
    assert one != two
