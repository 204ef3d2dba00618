"""An accelerated model stays the user's: whatever is done to it and to a stock twin, the two agree."""

import contextlib
import copy
import functools
import io
import random
import subprocess
import sys

import pytest
import torch
from layers import row_errors
from tiny_models import assert_same_logits, generated_logits, tiny_model
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import warpdecode as wd
from warpdecode.hf.packed import PackedExperts
from warpdecode.hf.sites import sites_of

pytestmark = pytest.mark.filterwarnings("ignore:warpdecode leaves")

FAMILIES = ["qwen2", "deepseek-v3", "gpt-oss", "mixtral", "ernie-4.5", "llama4", "minimax-m3", "cohere"]
STEPS = 10


def blocks_of(model):
    return [model.get_submodule(site.block_name) for site in sites_of(model)]


def bent(output):
    """What none of a block's steps can undo. A router's ids stay."""
    if isinstance(output, tuple):
        return tuple(map(bent, output))
    return output * 0.5 + 0.25 if output is not None and output.is_floating_point() else output


def call_and_bend(function, *arguments):
    return bent(function(*arguments))


def bend_output(_module, _inputs, output):
    return bent(output)


def bend_input(_module, inputs):
    return (bent(inputs[0]), *inputs[1:])


def bend_routers(module, _inputs, output):
    return bent(output) if hasattr(module, "top_k") and hasattr(module, "weight") else None


def bent_experts(self, *arguments):
    return bent(ALL_EXPERTS_FUNCTIONS["batched_mm"](self, *arguments))


class Bend(nn.Module):
    def forward(self, weight):
        return weight * -1.5


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return bent(self.inner(*arguments))


class Negated(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, _types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
        return -result if function is nn.functional.linear else result


SETTINGS = {
    "top_k": lambda old: 4 if old != 4 else 1,
    "norm_topk_prob": lambda old: not old,
    "routed_scaling_factor": lambda old: old * 1.5,
    "topk_group": lambda old: 4 if old != 4 else 2,
    "limit": lambda old: old / 8,
    "swiglu_limit": lambda old: old / 8,
    "alpha": lambda old: old * 4,
    "swiglu_alpha": lambda old: old * 4,
    "norm_min": lambda old: 2.0,
    "expert_selection_fn": lambda old: "sigmoid" if old == "softmax" else "softmax",
    "shared_expert_combination_strategy": lambda old: "sum" if old == "average" else "average",
    "act_fn": lambda old: nn.GELU("tanh") if isinstance(old, nn.Tanh) else nn.Tanh(),
    "training": lambda old: not old,
}


class Pair:
    """Each change is made to `ours` first, and to `stock` only if `ours` took it."""

    def __init__(self, family, seed, undo):
        self.stock = tiny_model(family)
        self.ours = copy.deepcopy(self.stock)
        self.random, self.undo, self.handles, self.log = random.Random(seed), undo, [], [family, seed]

    def on_both(self, holds, change):
        """On a part of one block. Only a weight that has been packed away may be missing."""
        index = self.random.randrange(len(blocks_of(self.stock)))
        parts = blocks_of(self.stock)[index].named_modules()
        names = [name for name, module in parts if holds(name, module) and "parametrizations" not in name]
        if names:
            self.log.append((index, name := self.random.choice(names)))
            for model in (self.ours, self.stock):
                block = blocks_of(model)[index]
                change(block, name, block.get_submodule(name))

    def on_weight(self, change, holds=lambda module, key: True):
        key = self.random.choice(["weight", "weight", "down_proj", "e_score_correction_bias", "bias"])
        self.log.append(key)

        def has_it(_, module):
            held = module._parameters | module._buffers
            return held.get(key) is not None and holds(module, key)

        try:
            self.on_both(has_it, lambda _, __, module: change(module, key, getattr(module, key)))
        except AttributeError as error:
            assert "down_proj" in str(error) and self.is_packed(), self.log

    def is_packed(self):
        return any(isinstance(module, PackedExperts) for module in self.ours.modules())

    def change_a_setting(self):
        present = [key for key in SETTINGS if any(hasattr(part, key) for part in blocks_of(self.stock)[-1].modules())]
        self.log.append(key := self.random.choice(present))
        self.on_both(
            lambda _, module: hasattr(module, key),
            lambda _, __, module: setattr(module, key, SETTINGS[key](getattr(module, key))),
        )

    def change_the_config(self):
        key, value = self.random.choice(
            [("num_experts_per_tok", 3), ("routed_scaling_factor", 7.0), ("hidden_act", "gelu_new")]
        )
        for model in (self.ours, self.stock):
            setattr(model.config.get_text_config(), key, value)

    def hook(self):
        method, function = self.random.choice(
            [(nn.Module.register_forward_hook, bend_output), (nn.Module.register_forward_pre_hook, bend_input)]
        )
        self.on_both(lambda *_: True, lambda _, __, module: self.handles.append(method(module, function)))

    def hook_everything(self):
        self.handles.append(handle := nn.modules.module.register_module_forward_hook(bend_routers))
        self.undo.callback(handle.remove)

    def remove_hooks(self):
        while self.handles:
            self.handles.pop().remove()

    def replace_a_method(self):
        method = self.random.choice(["forward", "forward", "_apply_gate"])
        self.on_both(
            lambda _, module: hasattr(module, method),
            lambda _, __, module: setattr(module, method, functools.partial(call_and_bend, getattr(module, method))),
        )

    def patch_a_class(self):
        parts = blocks_of(self.stock)[0].modules()
        kind = type(self.random.choice([part for part in parts if type(part).__module__.startswith("transformers")]))
        self.log.append(kind)
        original = kind.forward
        kind.forward = functools.wraps(original)(lambda *arguments: bent(original(*arguments)))
        self.undo.callback(setattr, kind, "forward", original)

    def wrap_a_module(self):
        self.on_both(
            lambda name, module: name.endswith(("experts", "_proj", "expert_gate")),
            lambda block, name, module: block.set_submodule(name, Wrapper(module)),
        )

    def edit_a_weight(self):
        self.on_weight(lambda module, key, tensor: tensor.data.neg_())

    def assign_a_weight(self):
        self.on_weight(lambda module, key, tensor: setattr(module, key, nn.Parameter(tensor.flip(0), False)))

    def subclass_a_weight(self):
        self.on_weight(
            lambda module, key, tensor: setattr(module, key, Negated(tensor.data)), lambda _, key: key == "weight"
        )

    def parametrize_a_weight(self):
        self.on_weight(lambda module, key, _: parametrize.register_parametrization(module, key, Bend()))

    def prune_a_weight(self):
        self.on_weight(
            lambda module, key, tensor: prune.custom_from_mask(
                module, key, torch.arange(tensor.numel()).view(tensor.shape) % 2
            ),
            lambda module, key: key in module._parameters,
        )

    def choose_an_implementation(self):
        """Not eager, which unlike transformers' others never calls `_apply_gate`."""
        self.log.append(name := self.random.choice(["batched_mm", "grouped_mm", "bent"]))
        if self.stock._can_set_experts_implementation():
            for model in (self.ours, self.stock):
                model.set_experts_implementation(name)

    def take_the_rounded_weights(self):
        for name, module in self.ours.named_modules():
            for key, tensor in module.host_tensors().items() if isinstance(module, PackedExperts) else ():
                getattr(self.stock.get_submodule(name), key).data = tensor.contiguous()

    def load_other_weights(self):
        state = {name: tensor.flip(0) for name, tensor in self.stock.state_dict().items() if name.endswith("down_proj")}
        for model in (self.ours, self.stock):
            model.load_state_dict(state, strict=False)
        for name, tensor in state.items():
            if isinstance(module := self.ours.get_submodule(name.rpartition(".")[0]), PackedExperts):
                assert (module.host_tensors()["down_proj"] - tensor).norm() < 0.2 * tensor.norm(), self.log
        self.take_the_rounded_weights()

    def accelerate(self):
        wd.accelerate(self.ours)

    def quantize(self):
        wd.accelerate(self.ours, self.random.choice(["fp8", "nvfp4", "int4", "bf16-packed"]), 32)
        self.take_the_rounded_weights()

    def restore(self):
        wd.restore(self.ours)

    def copy(self):
        self.remove_hooks()  # their handles would stay with the original
        self.ours = copy.deepcopy(self.ours)

    def check(self):
        x = torch.randn(1, 12, 64, generator=torch.Generator().manual_seed(3)).bfloat16()
        for blocks in zip(blocks_of(self.ours), blocks_of(self.stock), strict=True):
            try:
                outputs = [block(x.clone()) for block in blocks]
            except wd.UnsupportedError as error:
                assert self.is_packed() and "Experts in" in str(error), self.log
                continue
            ours, stock = (output[0] if isinstance(output, tuple) else output for output in outputs)
            error = row_errors(ours.view(12, 64), stock.view(12, 64)).median().item()
            assert error < 0.02, str(self.log)


ACTIONS = [
    *[Pair.change_a_setting] * 4,
    *[Pair.change_the_config, Pair.hook, Pair.hook_everything, Pair.remove_hooks, Pair.replace_a_method],
    *[Pair.patch_a_class, Pair.wrap_a_module, Pair.edit_a_weight, Pair.assign_a_weight, Pair.subclass_a_weight],
    *[Pair.parametrize_a_weight, Pair.prune_a_weight, Pair.choose_an_implementation, Pair.load_other_weights],
    *[Pair.accelerate, Pair.accelerate, Pair.quantize, Pair.quantize, Pair.restore, Pair.copy],
]


@pytest.fixture
def bent_implementation():
    ALL_EXPERTS_FUNCTIONS["bent"] = bent_experts
    yield
    del ALL_EXPERTS_FUNCTIONS["bent"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("bent_implementation")
@torch.no_grad()
def test_any_changes_in_any_order_give_the_stock_answer_or_a_refusal(family, library_calls, seeds=range(8)):
    for seed in seeds:
        with contextlib.ExitStack() as undo:
            pair = Pair(family, f"{family} {seed}", undo)
            actions = pair.random.choices(ACTIONS, k=STEPS)
            actions.insert(seed % 3, Pair.quantize if seed % 4 == 3 else Pair.accelerate)
            for action in actions:
                pair.log.append(action.__name__)
                try:
                    action(pair)
                except wd.UnsupportedError:
                    assert pair.is_packed(), pair.log
                pair.check()
    assert {kind for kind, _ in library_calls} >= {"block"}


@torch.no_grad()
def test_a_compiled_block_sees_changes_too():
    torch.compiler.reset()
    models = tiny_model("qwen2", num_hidden_layers=1), tiny_model("qwen2", num_hidden_layers=1)
    wd.accelerate(models[0])
    ours, stock = (model.model.layers[0].mlp for model in models)
    compiled, x = torch.compile(ours, fullgraph=True, backend="eager"), torch.randn(1, 12, 64).bfloat16()
    for change in (lambda _: None, lambda block: setattr(block.gate, "top_k", 5)):
        for block in (ours, stock):
            change(block)
        assert row_errors(compiled(x), stock(x)).median() < 0.02


@torch.no_grad()
@pytest.mark.parametrize("change", ["a function that the router calls", "its base class", "its last rows"])
def test_changes_that_touch_no_module_are_seen(change, monkeypatch):
    torch.compiler.reset()
    models = tiny_model("phi"), tiny_model("phi")
    wd.accelerate(models[0])
    ours, stock = (model.model.layers[0].mlp for model in models)
    compiled, x = torch.compile(ours, fullgraph=True, backend="eager"), torch.randn(1, 12, 64).bfloat16()
    before = compiled(x)
    if change == "its last rows":
        for block in (ours, stock):
            block.router.weight = nn.Parameter(block.router.weight[:3].clone())
    elif change == "its base class":
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: nn.functional.linear(-x, self.weight))
    else:
        modeling = sys.modules[type(stock).__module__]
        monkeypatch.setattr(
            modeling, "sparsemixer", lambda logits, mix=modeling.sparsemixer, **rest: mix(-logits, **rest)
        )
    for block in (ours, compiled):
        assert row_errors(block(x), stock(x)).median() < 0.02 < row_errors(before, stock(x)).median()


@torch.no_grad()
def test_blocks_are_whole_again_once_nothing_watches(library_calls):
    model, tokens = tiny_model("qwen3"), torch.tensor([[3, 4]])
    wd.accelerate(model)
    model(tokens, output_router_logits=True)
    model.model.layers[0].mlp.gate.register_forward_hook(bend_output).remove()
    library_calls.clear()
    model(tokens)
    assert library_calls == [("block", 2)] * 2


@pytest.mark.parametrize(
    ("family", "format"), [("gpt-oss", None), ("gpt-oss", "bf16-packed"), ("llama4", "bf16-packed")]
)
def test_restore_gives_back_the_stock_model(family, format, library_calls):
    stock, model = tiny_model(family), tiny_model(family)
    wd.accelerate(model, format)
    wd.restore(model)
    library_calls.clear()
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert list(model.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert model.get_experts_implementation() == stock.get_experts_implementation()
    assert_same_logits(generated_logits(model), generated_logits(stock))
    assert not library_calls and not hasattr(model, "hf_quantizer")


def test_a_model_is_unpickled_by_another_process(tmp_path):
    models = [tiny_model("qwen2"), tiny_model("qwen2")]
    for model, format in zip(models, (None, "nvfp4"), strict=True):
        wd.accelerate(model, format)
    with torch.no_grad():
        torch.save([(model, model(torch.tensor([[3, 4]])).logits) for model in models], tmp_path / "saved")
    script = """if True:
        import sys, torch
        torch.set_grad_enabled(False)
        for model, logits in torch.load(sys.argv[1], weights_only=False):
            assert torch.equal(model(torch.tensor([[3, 4]])).logits, logits)
    """
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{script}", tmp_path / "saved"], check=True
    )


def test_a_packed_state_dict_is_never_half_loaded():
    stock, model, other = tiny_model("qwen3"), tiny_model("qwen3"), tiny_model("qwen3")
    wd.accelerate(model, "mxfp4")
    with pytest.raises(RuntimeError, match=r"size mismatch for model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        stock.load_state_dict(model.state_dict(), strict=False)
    wd.accelerate(other, "int4", 32)
    with pytest.raises(wd.UnsupportedError, match=r"gate\.scales has no place in experts that are held in int4"):
        other.load_state_dict(model.state_dict())
    file, twin = io.BytesIO(), copy.deepcopy(model)
    torch.save(model.state_dict(), file)
    twin.model.layers[0].mlp.experts.down.weights.zero_()
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(generated_logits(twin), generated_logits(model))


@pytest.mark.parametrize("format", [None, "fp8-channel"])
@pytest.mark.parametrize("first", ["adapter", "accelerate"])
def test_a_lora_on_experts_is_honoured_or_refused(first, format, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, target_modules=["v_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    stock, model = peft.get_peft_model(tiny_model("qwen3"), config), tiny_model("qwen3")
    stock.save_pretrained(tmp_path)
    if first == "accelerate":
        wd.accelerate(model, format)
    if first == "accelerate" and format is not None:
        for load in (functools.partial(peft.PeftModel.from_pretrained, copy.deepcopy(model)), model.load_adapter):
            with pytest.raises(wd.UnsupportedError, match="experts"), pytest.warns(RuntimeWarning):
                load(str(tmp_path))
        return
    model = peft.PeftModel.from_pretrained(model, tmp_path)
    if first == "adapter":
        assert "ParamWrapper" in str(wd.accelerate(model, format))
    assert_same_logits(generated_logits(model), generated_logits(stock))
