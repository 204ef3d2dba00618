"""Random layers, and what they should give in float64."""

import torch

import warpdecode as wd

E, H, I, K = 8, 256, 160, 2  # noqa: E741
# BF16 rounding of the neurons and of the output.
TOLERANCE = 5e-3


def random_matrices(rows, columns, device, experts=E):
    return (torch.randn(experts, rows, columns) / columns**0.5).to(device, torch.bfloat16)


def random_experts(device="cpu", format="bf16", experts=E, bias=False, **options):
    def projection(rows, columns):
        biases = torch.randn(experts, rows).to(device, torch.bfloat16) if bias else None
        return wd.Projection(random_matrices(rows, columns, device, experts), bias=biases)

    gate = None if options.get("activation") == "relu2" else projection(I, H)
    layer = wd.Experts(gate, projection(I, H), projection(H, I), **options)
    return layer if format == "bf16" else layer.quantized(format, 32 if "int4" in format else 0)


def planned_designs(config, format, batches):
    """The GPU design that each batch gets in a layer of this transformers model."""
    up = torch.zeros(config.num_experts, config.moe_intermediate_size, config.hidden_size, device="cuda").bfloat16()
    layer = wd.Experts(up, up, up.mT.contiguous())
    layer = layer if format == "bf16" else layer.quantized(format)
    return [layer.plan(tokens, config.num_experts_per_tok).name.partition("/")[0] for tokens in batches]


def random_batch(tokens, device="cpu"):
    x = torch.randn(tokens, H).to(device, torch.bfloat16)
    return x, torch.randint(E, (tokens, K)).to(device), torch.rand(tokens, K).add(0.1).to(device)


def random_block(device="cpu", format="bf16", **options):
    router = wd.Router(random_matrices(E, H, device, 1)[0], K, renormalize=True)
    shared = random_experts(device, experts=1)
    gate = random_matrices(1, H, device, 1).flatten()
    return wd.Block(router, random_experts(device, format, **options), shared, gate)


def reference_experts(layer, x, ids, routing_weights):
    options = layer.options
    x, ids, routing_weights = x.cpu().double(), ids.cpu().long(), routing_weights.cpu().double()

    def project(projection, expert, inputs):
        matrix = wd.dequantize(projection, options.format, options.group_size)[expert].cpu().double()
        return inputs @ matrix.T + (0 if projection.bias is None else projection.bias[expert].cpu().double())

    y = torch.zeros_like(x)
    for expert in range(len(layer.up.weights)):
        tokens, slots = torch.where(ids == expert)
        weights = routing_weights[tokens, slots, None]
        inputs = x[tokens] * weights if options.weight_on_input else x[tokens]
        gate = None if layer.gate is None else project(layer.gate, expert, inputs)
        outputs = project(layer.down, expert, options.activation(gate, project(layer.up, expert, inputs)))
        y.index_add_(0, tokens, outputs if options.weight_on_input else outputs * weights)
    return y


def reference_block(block, x):
    weights, ids = (x.double() @ block.router.weights.double().T).softmax(-1).topk(K)
    gate = (x.double() @ block.shared_gate.double()).sigmoid()[:, None]
    routed = reference_experts(block.experts, x, ids, weights / weights.sum(-1, keepdim=True))
    return routed + reference_experts(block.shared, x, torch.zeros_like(gate), gate)


def row_errors(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).flatten()


def assert_close(actual, expected, tolerance=TOLERANCE):
    worst = row_errors(actual, expected).max()
    assert worst <= tolerance, worst
