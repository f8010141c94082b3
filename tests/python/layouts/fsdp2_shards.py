"""Under torchrun: saves the shards that the real FSDP2 makes of each tiny model."""

import sys
from pathlib import Path

import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig


def save(model, folder):
    folder.mkdir(exist_ok=True)
    shards = {name: p.detach().to_local().contiguous() for name, p in model.named_parameters()}
    save_file(shards, folder / f"rank{dist.get_rank()}.safetensors")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    load = transformers.AutoModelForCausalLM.from_pretrained
    size = dist.get_world_size()
    for saved in map(Path, sys.argv[2:]):
        out = Path(sys.argv[1]) / saved.name
        model = fully_shard(load(saved), mesh=init_device_mesh("cpu", (size,)))
        save(model, out.with_suffix(".dp"))
        if model.config.model_type != "gpt2":
            both = DistributedConfig(tp_size=2, fsdp_size=size // 2)
            save(load(saved, distributed_config=both), out.with_suffix(".tp"))
    dist.destroy_process_group()
