"""Two real processes under torch.distributed. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from layers import assert_close, random_batch, random_experts, reference_experts
from tiny_models import assert_same_logits, generated_logits, tiny_model

import warpdecode as wd
from warpdecode import abi

WORLD_SIZE = 2
TP_PLAN = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def check_the_operators_shards(rank):
    torch.manual_seed(0)
    for format in ("bf16", "fp8", "int4-zp"):
        layer, batch = random_experts(format=format, bias=True), random_batch(5)
        for shard in (layer.tensor_shard, layer.expert_shard):
            y = shard(rank, WORLD_SIZE)(*batch, out_dtype=torch.float32)
            partial = y.clone()
            dist.all_reduce(y)
            assert not torch.equal(y, partial)
            assert_close(y, reference_experts(layer, *batch))


def check_the_shards_that_transformers_makes(folder):
    expected = generated_logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    shapes, forward = set(), abi.lib.wd_block_forward

    def record(context, block, batch):
        shapes.add((block.experts.contents.num_experts, block.experts.contents.intermediate))
        return forward(context, block, batch)

    abi.lib.wd_block_forward = record
    for options, local_shape in (({"tp_plan": TP_PLAN}, (8, 16)), ({"enable_expert_parallel": True}, (4, 32))):
        config = transformers.distributed.DistributedConfig(tp_size=WORLD_SIZE, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
        assert {entry.replaced for entry in wd.accelerate(model).entries} == {"experts"}
        shapes.clear()
        assert_same_logits(generated_logits(model), expected)
        assert shapes == {local_shape}


def test_tensor_and_expert_parallel_shards_in_two_processes(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path / "model")
    shared = {
        "WORLD_SIZE": str(WORLD_SIZE),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path], env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in map(str, range(WORLD_SIZE))
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0] * WORLD_SIZE
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    root, own_rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", (root / "store").as_uri(), rank=own_rank, world_size=WORLD_SIZE)
    check_the_operators_shards(own_rank)
    check_the_shards_that_transformers_makes(root / "model")
    dist.destroy_process_group()
