"""The size of a checkpoint's routed experts in bf16-packed. Every weight is packed, unpacked and compared."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

import warpdecode

FORMAT = "bf16-packed"


@dataclass
class Total:
    weights: int = 0
    packed_bytes: int = 0
    exceptions: int = 0
    most_row_exceptions: int = 0

    def add(self, weights: torch.Tensor, packing: warpdecode.Packing) -> None:
        self.weights += weights.numel()
        self.packed_bytes += packing.packed_bytes
        self.exceptions += packing.exceptions
        self.most_row_exceptions = max(self.most_row_exceptions, packing.most_row_exceptions)

    def __str__(self) -> str:
        return (
            f"{2e-6 * self.weights:.1f} MB to {1e-6 * self.packed_bytes:.1f} MB, "
            f"{8 * self.packed_bytes / self.weights:.3f} bits a weight, "
            f"{1e6 * self.exceptions / self.weights:.0f} exceptions a million, "
            f"at most {self.most_row_exceptions} in a row"
        )


def matrices_of(checkpoint: warpdecode.Checkpoint, layer: int, device: str) -> Iterator[torch.Tensor]:
    experts = checkpoint.load_block(layer, device).experts
    if experts.options.format != "bf16":
        sys.exit(f"packed_size.py: layer {layer} is {experts.options.format}; it must be bf16")
    return (part.weights for part in (experts.gate, experts.up, experts.down) if part is not None)


def comes_back(weights: torch.Tensor) -> bool:
    unpacked = warpdecode.dequantize(warpdecode.quantize(weights, FORMAT), FORMAT)
    return torch.equal(unpacked.view(torch.int16), weights.view(torch.int16))


def random_rows(weights: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """About `count` weights, in whole rows."""
    rows = max(1, count // weights.shape[2])
    experts, places = (torch.randint(size, (rows,), generator=generator) for size in weights.shape[:2])
    return weights[experts, places].flatten().cpu()


def main(arguments: list[str] | None = None) -> Total:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a BF16 checkpoint")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, nargs="+", help="default: all")
    parser.add_argument("--sample", type=Path, help="write random rows here, for `warpdecode bench --weights`")
    parser.add_argument("--sample-weights", type=int, default=1 << 20, help="about how many")
    options = parser.parse_args(arguments)

    checkpoint = warpdecode.Checkpoint(options.folder)
    layers = options.layers or checkpoint.moe_layers
    whole, sample, generator = Total(), [], torch.Generator().manual_seed(0)
    for layer in layers:
        total, gains = Total(), True
        matrices = list(matrices_of(checkpoint, layer, options.device))
        for weights in matrices:
            if not comes_back(weights):
                sys.exit(f"packed_size.py: layer {layer} did not come back bit for bit")
            packing = warpdecode.measure_packing(weights)
            total.add(weights, packing)
            whole.add(weights, packing)
            gains &= packing.gains
            sample.append(random_rows(weights, options.sample_weights // (len(layers) * len(matrices)), generator))
        print(f"layer {layer}: {total}{'' if gains else '; it would stay in BF16'}", flush=True)
    print(f"all: {whole}")
    if options.sample:
        options.sample.write_bytes(torch.cat(sample).view(torch.int16).numpy().tobytes())
    return whole


if __name__ == "__main__":
    main()
