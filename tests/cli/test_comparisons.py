"""`run` against transformers' own block, for every family, every format and trained weights."""

import json

import cases
import command
import pytest
import torch
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-2
MOST_NEAR_TIES = 1 / 3

on_each_device = pytest.mark.parametrize("device", command.devices())
KERNELS = [("cpu", "auto")] + [("cuda", kernel) for kernel in ("scalar", "tile") if "cuda" in command.devices()]


def layer_of(case):
    return json.loads((case / "case.json").read_text())["layer"]


def worst_token(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def by_id(tensors):
    ids, order = tensors["topk_ids"].sort(stable=True)
    return ids, tensors["topk_weights"].gather(1, order)


def compare(case, folder, record, *options, notes=()):
    source, target = case / "input.safetensors", folder / "out.safetensors"
    actual, said = command.run(case / "checkpoint", layer_of(case), source, target, *options)
    expected = load_file(case / "expected.safetensors")
    assert bool(said) == bool(notes) and all(note in said for note in notes), said
    clear = ~expected["near_ties"]
    record("near ties", f"{int((~clear).sum())} of {len(clear)}")
    assert (~clear).float().mean() <= MOST_NEAR_TIES

    (ids, weights), (expected_ids, expected_weights) = by_id(actual), by_id(expected)
    assert torch.equal(ids[clear], expected_ids[clear])
    assert worst_token(weights[clear], expected_weights[clear]) <= TOLERANCE
    error = worst_token(actual["output"][clear], expected["output"][clear])
    record("worst token", f"{error:.2e}")
    assert error <= TOLERANCE
    if "output_bf16" in expected:
        as_people_run_it = expected["output_bf16"][clear].double().reshape(1, -1)
        assert worst_token(actual["output"][clear].reshape(1, -1), as_people_run_it) <= TOLERANCE


@on_each_device
@pytest.mark.parametrize("name", cases.FAMILIES + cases.TRAINED)
def test_block_matches_transformers(case_folder, tmp_path, record_property, name, device):
    compare(case_folder(name), tmp_path, record_property, "--device", device)


@pytest.mark.parametrize("name", cases.LAYOUTS)
def test_other_layouts_match_transformers(case_folder, tmp_path, record_property, name):
    notes = ["has 5 experts, though the config says 8", "have 24 neurons"] if name.endswith("-pruned") else []
    compare(case_folder(name), tmp_path, record_property, "--device", "cpu", notes=notes)


@pytest.mark.parametrize(("name", "obstacle"), cases.WIDENED.items())
def test_what_no_kernel_takes_is_widened_to_its_owners_values(case_folder, tmp_path, record_property, name, obstacle):
    case, note = (
        case_folder(name),
        f"layer 1's experts are widened to BF16, since no kernel takes {obstacle}: 589.8 kB in",
    )
    compare(case, tmp_path, record_property, "--device", "cpu", notes=[note])
    group = command.inspect(case / "checkpoint")["layer_groups"][-1]
    assert group["format"] == {"name": "bf16", "group_size": 0, "widened_from": obstacle}


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
@pytest.mark.parametrize("name", cases.FORMATS)
def test_format_matches_its_owner(case_folder, tmp_path, record_property, name, device, kernel):
    compare(case_folder(name), tmp_path, record_property, "--device", device, "--kernel", kernel)


@pytest.mark.parametrize("name", cases.FAMILIES + cases.TRAINED)
def test_near_ties_match_once_the_routing_is_supplied(case_folder, tmp_path, name):
    case = case_folder(name)
    expected = load_file(case / "expected.safetensors")
    routing = {key: expected[key] for key in ("topk_ids", "topk_weights")}
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file(load_file(case / "input.safetensors") | routing, source)
    actual, _ = command.run(case / "checkpoint", layer_of(case), source, target, "--device", "cpu")
    assert worst_token(actual["output"], expected["output"]) <= TOLERANCE
    assert all(torch.equal(actual[key], routing[key]) for key in routing)


@pytest.mark.parametrize(("name", "format_name"), cases.FORMATS.items())
def test_inspect_names_the_format_from_tensors_and_from_the_config_alone(case_folder, name, format_name):
    case = case_folder(name)
    from_tensors = command.inspect(case / "checkpoint")
    from_config = command.inspect(case / "checkpoint/config.json")
    assert (from_tensors["checked_layers"], from_config["checked_layers"]) == ([layer_of(case)], [])
    for report in (from_tensors, from_config):
        assert {group["format"]["name"] for group in report["layer_groups"]} == {format_name}
