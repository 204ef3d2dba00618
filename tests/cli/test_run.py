"""`run` as a user meets it: ordinary variations, mistakes, and its memory."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys

import command
import pytest
import safetensors.torch
import torch
from command import assert_refused

H, I, E, K, T = 64, 32, 4, 2, 5  # noqa: E741
BLOCK = "model.layers.1.mlp."
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": H,
    "moe_intermediate_size": I,
    "num_experts": E,
    "num_experts_per_tok": K,
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
}


class Scene:
    """A checkpoint and an input, which a test may change before it runs them."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.folder = folder
        self.checkpoint, self.input, self.output = folder / "model", folder / "in.safetensors", folder / "out"
        self.config, self.file = self.checkpoint / "config.json", self.checkpoint / "model.safetensors"
        self.states = torch.randn(T, H).bfloat16()
        shapes = {"gate": (E, H)}
        for e in range(E):
            shapes |= {f"experts.{e}.gate_proj": (I, H), f"experts.{e}.up_proj": (I, H)}
            shapes[f"experts.{e}.down_proj"] = (H, I)
        self.weights = {f"{BLOCK}{name}.weight": (torch.randn(shape) / 8).bfloat16() for name, shape in shapes.items()}
        self.checkpoint.mkdir()
        self.configure()
        self.store(self.weights)
        self.give(hidden_states=self.states)

    def configure(self, **changes):
        self.config.write_text(json.dumps(CONFIG | changes, indent=2))

    def store(self, tensors):
        safetensors.torch.save_file(tensors, self.file)

    def shard(self, shard_of):
        self.file.unlink()
        for shard in set(shard_of.values()):
            tensors = {name: value for name, value in self.weights.items() if shard_of[name] == shard}
            if tensors:
                safetensors.torch.save_file(tensors, self.checkpoint / shard)
        index = {"metadata": {"total_size": 1}, "weight_map": shard_of}
        (self.checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))

    def give(self, **tensors):
        safetensors.torch.save_file(tensors, self.input)

    def run(self, *options):
        return command.run(self.checkpoint, 1, self.input, self.output, *options)

    def call(self, *options, layer=1, output=None, **keywords):
        arguments = command.run_arguments(self.checkpoint, layer, self.input, output or self.output)
        return command.call(*arguments, *options, **keywords)

    def assert_refused(self, *words, **keywords):
        self.output.write_text("kept")
        before = sorted(self.folder.rglob("*"))
        assert_refused(self.call(**keywords), *words)
        assert self.output.read_text() == "kept"
        assert sorted(self.folder.rglob("*")) == before


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def with_odd_header(path):
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = data[8 : 8 + length].rstrip()
    header += b" " * (1 - len(header) % 2)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data[8 + length :])


def as_in_the_hub_cache(scene):
    for index, path in enumerate([scene.config, scene.file]):
        path.rename(scene.folder / f"blob{index}")
        path.symlink_to(f"../blob{index}")


def in_shards_with_one_absent(scene):
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(scene.weights)}
    scene.shard(shards | {"model.layers.2.mlp.gate.weight": "not-downloaded.safetensors"})


def fused(scene):
    def stacked(projection):
        return torch.stack([scene.weights[f"{BLOCK}experts.{e}.{projection}_proj.weight"] for e in range(E)])

    experts = {"gate_up_proj": torch.cat([stacked("gate"), stacked("up")], dim=1), "down_proj": stacked("down")}
    router = {BLOCK + "gate.weight": scene.weights[BLOCK + "gate.weight"]}
    scene.store(router | {f"{BLOCK}experts.{name}": value for name, value in experts.items()})


VARIATIONS = {
    "bom and crlf": lambda s: s.config.write_bytes(b"\xef\xbb\xbf" + s.config.read_bytes().replace(b"\n", b"\r\n")),
    "utf-16": lambda s: s.config.write_text(json.dumps(CONFIG | {"by": "é😀"}, ensure_ascii=False), encoding="utf-16"),
    "infinity": lambda s: s.configure(time_step_limit=[float("-inf"), float("inf"), float("nan")]),
    "other name for the count": lambda s: s.configure(num_experts=None, num_local_experts=E),
    "odd headers": lambda s: [with_odd_header(path) for path in (s.file, s.input)],
    "symlinks": as_in_the_hub_cache,
    "shards": in_shards_with_one_absent,
    "another file name": lambda s: s.file.rename(s.checkpoint / "weights.safetensors"),
    "fused": fused,
    "other tensors": lambda s: s.give(hidden_states=s.states, mask=torch.ones(2, dtype=torch.bool)),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_ordinary_variations_give_the_same_bytes(scene, variation):
    scene.run()
    clean = scene.output.read_bytes()
    scene.output.unlink()
    VARIATIONS[variation](scene)
    assert scene.run()[1] == ""
    assert scene.output.read_bytes() == clean


@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_output_has_the_stated_types_and_shapes(scene, tokens):
    scene.give(hidden_states=torch.ones(tokens, H).bfloat16())
    scene.run()
    with safetensors.safe_open(scene.output, "pt") as file:
        found = {name: (file.get_tensor(name).dtype, file.get_tensor(name).shape) for name in file.keys()}  # noqa: SIM118
    assert found == {
        "output": (torch.bfloat16, (tokens, H)),
        "topk_ids": (torch.int64, (tokens, K)),
        "topk_weights": (torch.float32, (tokens, K)),
    }


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "F16"), (torch.float32, "F32")])
def test_wider_floats_are_rounded_to_nearest_with_a_notice(scene, dtype, name):
    wide = {key: (value.float() * 1.003).to(dtype) for key, value in scene.weights.items() if "experts" in key}
    states = (scene.states.float() * 1.003).to(dtype)
    scene.store(scene.weights | {key: value.bfloat16() for key, value in wide.items()})
    scene.give(hidden_states=states.bfloat16())
    expected, _ = scene.run()
    scene.store(scene.weights | wide)
    scene.give(hidden_states=states)
    actual, said = scene.run()
    assert torch.equal(actual["output"], expected["output"])
    assert said.splitlines() == [
        f"warpdecode: note: {name} {what} were rounded to BF16" for what in ("hidden_states", "weights")
    ]


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_supplied_routing_may_have_any_width_and_skips_ids_out_of_range(scene, ids_dtype):
    scene.give(hidden_states=scene.states, topk_ids=torch.full((T, 1), 3), topk_weights=torch.ones(T, 1))
    expected, _ = scene.run()
    ids = torch.tensor([[-1, 3, E]] * T, dtype=ids_dtype)
    scene.give(hidden_states=scene.states, topk_ids=ids, topk_weights=torch.ones(T, 3).bfloat16())
    actual, said = scene.run()
    assert torch.equal(actual["output"], expected["output"])
    assert torch.equal(actual["topk_ids"], ids.long())
    assert f"{T} of topk_ids are outside 0 to 3" in said


DOWN = BLOCK + "experts.2.down_proj.weight"
IDS, WEIGHTS = torch.zeros(T, K, dtype=torch.int64), torch.ones(T, K)

MISTAKES = {
    "no folder": (lambda s: shutil.rmtree(s.checkpoint), "model", "No such file"),
    "no config": (lambda s: s.config.unlink(), "config.json", "No such file"),
    "cut config": (lambda s: s.config.write_text('{"a": [1,'), "config.json", "not valid JSON"),
    "deep config": (lambda s: s.config.write_text("[" * 1_000_000), "config.json", "32 levels"),
    "huge config": (lambda s: os.truncate(s.config, 1 << 33), "config.json", "limit"),
    "dense model": (lambda s: s.configure(model_type="llama"), "model_type", "llama", "qwen3_moe"),
    "activation": (lambda s: s.configure(hidden_act="situ\n\x1b[0m"), "hidden_act", "situ"),
    "other width": (lambda s: s.store(s.weights | {DOWN: s.weights[DOWN][:, :24].clone()}), DOWN, "[64, 32]"),
    "no weights": (lambda s: s.file.unlink(), "no safetensors file"),
    "cut weights": (lambda s: os.truncate(s.file, s.file.stat().st_size - 1), "model.safetensors", "truncated"),
    "lfs pointer": (lambda s: s.file.write_text("version 1\noid sha256:0\n"), "model.safetensors", "git lfs pull"),
    "missing tensor": (lambda s: s.store({k: v for k, v in s.weights.items() if k != DOWN}), DOWN, "missing"),
    "stray tensor": (lambda s: s.store(s.weights | {DOWN + "_twist": WEIGHTS}), DOWN + "_twist", "no place"),
    "f64 weights": (lambda s: s.store(s.weights | {DOWN: s.weights[DOWN].double()}), DOWN, "F64"),
    "shard outside": (lambda s: s.shard(dict.fromkeys(s.weights, "../x.safetensors")), "index.json", "not inside"),
    "no input": (lambda s: s.input.unlink(), "in.safetensors", "No such file"),
    "input is a pipe": (lambda s: (s.input.unlink(), os.mkfifo(s.input)), "in.safetensors", "not a regular file"),
    "pickled input": (lambda s: torch.save(s.states, s.input), "in.safetensors", "not a safetensors file"),
    "no states": (lambda s: s.give(x=s.states), "in.safetensors", "hidden_states", "missing"),
    "narrow states": (lambda s: s.give(hidden_states=s.states[:, :8].clone()), "hidden_states", "[5, 8]", "64"),
    "integer states": (lambda s: s.give(hidden_states=s.states.int()), "hidden_states", "I32"),
    "ids alone": (lambda s: s.give(hidden_states=s.states, topk_ids=IDS), "topk_weights", "missing"),
    "float ids": (lambda s: s.give(hidden_states=s.states, topk_ids=IDS.half(), topk_weights=WEIGHTS), "topk_ids"),
    "short ids": (lambda s: s.give(hidden_states=s.states, topk_ids=IDS[1:], topk_weights=WEIGHTS), "topk_ids"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_file_gets_one_line_and_nothing_is_lost(scene, mistake):
    make, *words = MISTAKES[mistake]
    make(scene)
    scene.assert_refused(*words)


@pytest.mark.parametrize(
    ("layer", "words"),
    [(0, "layer 0 is dense; the MoE layers are 1-2"), (3, "layers 0 to 2"), (-1, "layer -1"), ("", "--layer")],
)
def test_a_bad_layer_is_named(scene, layer, words):
    scene.assert_refused(words, layer=layer)


def test_a_layer_with_leading_zeros_is_decimal(scene):
    scene.assert_refused("layer 10 ", layer="010")


@pytest.mark.parametrize("option", [("--device", "tpu"), ("--threads", "-1"), ("--kernel", "best"), ("--fast",)])
def test_a_bad_option_is_named(scene, option):
    assert_refused(scene.call(*option), option[0])


def test_cuda_without_a_gpu_is_refused(scene):
    assert_refused(scene.call("--device", "cuda", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}), "--device is cuda")


def test_the_output_never_replaces_what_was_read(scene):
    for path in (scene.input, scene.file, scene.config):
        before = path.read_bytes()
        scene.assert_refused("--output", path, output=path)
        assert path.read_bytes() == before


def test_nor_through_a_link(scene):
    scene.output.symlink_to(scene.config)
    assert_refused(scene.call(), "--output", "one of the checkpoint's files")
    assert json.loads(scene.config.read_text()) == CONFIG


def test_a_layer_may_lie_in_more_shards_than_there_are_descriptors(scene):
    expected, _ = scene.run()
    scene.shard({name: f"model-{index}.safetensors" for index, name in enumerate(scene.weights)})
    result = scene.call("--device", "cpu", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8)))
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(safetensors.torch.load_file(scene.output), expected, rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_write_leaves_no_draft(scene, number):
    scene.give(hidden_states=torch.ones(40_000, H).bfloat16())
    before = set(scene.folder.iterdir())
    arguments = command.run_arguments(scene.checkpoint, "1", scene.input, scene.output)
    with subprocess.Popen([command.PROGRAM, *arguments, "--device", "cpu"]) as process:
        while process.poll() is None and set(scene.folder.iterdir()) == before:
            pass
        process.send_signal(number)
    assert set(scene.folder.iterdir()) == before | {scene.output}


def test_a_name_in_the_hubs_cache_stands_for_its_folder(scene):
    cached = scene.folder / "hub/models--owner--model"
    shutil.copytree(scene.checkpoint, cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    options = {"env": {"HF_HOME": str(scene.folder)}, "cwd": scene.folder}
    assert "checked for layers 1" in command.call("inspect", "owner/model", **options).stdout
    assert command.call(*command.run_arguments("owner/model", 1, scene.input, scene.output), **options).returncode == 0
    assert_refused(command.call("inspect", "owner/other", **options), "no such model in", "hf download owner/other")


def test_an_output_that_cannot_be_written_is_named(scene):
    scene.assert_refused("absent/out", "No such file", output=scene.folder / "absent/out")
    scene.assert_refused("not a regular file", output=scene.checkpoint)


def test_a_write_that_fails_halfway_leaves_the_old_output(scene):
    scene.assert_refused("too large", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)))


def test_an_output_link_is_written_through(scene):
    target = scene.folder / "target"
    target.write_text("old")
    scene.output.symlink_to(target)
    scene.run()
    assert scene.output.is_symlink()
    assert "output" in safetensors.torch.load(target.read_bytes())


def write_holes(path, shapes):
    """BF16 zeros that take no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)


@pytest.mark.parametrize("transposed", [False, True])
def test_only_the_layer_is_held_in_memory(scene, transposed):
    hidden, width, experts = 2048, 1024, 16
    shapes = {"experts.gate_up_proj": [experts, 2 * width, hidden], "experts.down_proj": [experts, hidden, width]}
    if transposed:
        shapes = {name: [experts, columns, rows] for name, (_, rows, columns) in shapes.items()}
    shapes["gate.weight"] = [experts, hidden]
    write_holes(scene.file, {f"model.layers.{n}.mlp.{name}": size for n in (2, 1) for name, size in shapes.items()})
    scene.configure(hidden_size=hidden, moe_intermediate_size=width, num_experts=experts)
    scene.give(hidden_states=torch.ones(1, hidden).bfloat16())
    # A child's peak starts at its parent's size, so a small process starts the command.
    measure = "import os,sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
    arguments = [*command.run_arguments(scene.checkpoint, "1", scene.input, scene.output), "--device", "cpu"]
    kilobytes = int(subprocess.check_output([sys.executable, "-c", measure, command.PROGRAM, *arguments]))
    assert scene.output.exists()
    assert kilobytes * 1024 <= 1.2 * (2 * 3 * experts * hidden * width) + 32e6
